"""`stats`: the range and spread of each tensor's values."""

from functools import reduce
from typing import NamedTuple, Unpack

from ckptscope.loading.options import Options, session_of
from ckptscope.loading.targets import open_main
from ckptscope.model.documents import Json, checkpoint_json, document, tensor_json
from ckptscope.model.findings import worst_first
from ckptscope.model.manifest import Manifest
from ckptscope.model.tensors import Tensor
from ckptscope.scan import statistics
from ckptscope.scan.moments import Stats
from ckptscope.scan.sweep import Sweep
from ckptscope.semantics.groups import Group
from ckptscope.semantics.groups import collapse as collapsed
from ckptscope.sources.session import Target
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array


class Figures(NamedTuple):
    """For a tensor or a group. `stats` is None where the values could not be read."""

    stats: Stats | None
    histogram: list[int] | None = None  # equal bins from min to max

    def to_json(self) -> Json:
        histogram = {"histogram": self.histogram} if self.histogram else {}
        return {"stats": self.stats and self.stats.to_json() | histogram}


class Statistics(NamedTuple):
    manifest: Manifest
    tensors: dict[str, Figures]
    groups: list[tuple[Group, Figures]] | None

    @property
    def ok(self) -> bool:
        return self.manifest.ok

    def to_json(self) -> Json:
        manifest = self.manifest
        fields = checkpoint_json(manifest)
        fields["tensors"] = [
            tensor_json(t, manifest) | self.tensors[t.name].to_json() for t in manifest.tensors
        ]
        if self.groups is not None:
            fields["groups"] = [
                group.to_json() | figures.to_json() for group, figures in self.groups
            ]
        return document(checkpoints=[fields])


def stats(
    target: Target = ".",
    *,
    collapse: bool = False,
    histogram: bool = False,
    **options: Unpack[Options],
) -> Statistics:
    """Reads every selected tensor once; twice for histograms."""
    with open_main(target, options) as checkpoint:
        manifest = checkpoint.manifest
        sweep = Sweep(checkpoint.store, session_of(options))
        measured = _measure(manifest.tensors, sweep)
        tensors = {name: Figures(found) for name, found in measured.items()}
        groups = collapsed(manifest) if collapse else []
        rows = [group.members for group in groups] if collapse else [[t] for t in manifest.tensors]
        figures = [Figures(_merged([measured[tensor.name] for tensor in row])) for row in rows]
        if histogram:
            figures = _with_histograms(rows, figures, sweep)
    if not collapse:
        tensors = dict(zip(tensors, figures, strict=True))
    manifest = manifest._replace(
        findings=worst_first([*manifest.findings, *sweep.findings(manifest.path)])
    )
    return Statistics(
        manifest, tensors, list(zip(groups, figures, strict=True)) if collapse else None
    )


def _measure(tensors: tuple[Tensor, ...], sweep: Sweep) -> dict[str, Stats | None]:
    distinct = {tensor.name: Stats() for tensor in tensors if tensor.alias_of is None}
    wanted = [tensor for tensor in tensors if tensor.name in distinct]
    for tensor, piece in sweep.run(
        "reading values", wanted, lambda _, *part: statistics.measure(*part)
    ):
        distinct[tensor.name] = distinct[tensor.name].merged(piece)
    sources = {
        tensor.name: tensor.name if tensor.alias_of is None else tensor.alias_of
        for tensor in tensors
    }
    return {
        name: None if source in sweep.failures else distinct[source]
        for name, source in sources.items()
    }


def _merged(members: list[Stats | None]) -> Stats | None:
    known = [member for member in members if member is not None]
    return reduce(Stats.merged, known) if len(known) == len(members) else None


def _with_histograms(
    rows: list[list[Tensor]], figures: list[Figures], sweep: Sweep
) -> list[Figures]:
    bounds = {
        tensor.name: (at, found.min, found.max)
        for at, (row, (found, _)) in enumerate(zip(rows, figures, strict=True))
        if found and found.min is not None and found.max is not None
        for tensor in row
    }

    def count(tensor: Tensor, values: Values, piece: range) -> Array:
        _, low, high = bounds[tensor.name]
        return statistics.histogram(values, piece, low, high)

    counts: dict[int, Array] = {}
    for tensor, bins in sweep.run(
        "counting", [t for row in rows for t in row if t.name in bounds], count
    ):
        at = bounds[tensor.name][0]
        counts[at] = counts.get(at, 0) + bins
    return [
        item._replace(histogram=counts[at].tolist()) if at in counts else item
        for at, item in enumerate(figures)
    ]
