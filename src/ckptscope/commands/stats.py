"""`stats`: the range and spread of each tensor's values."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, Unpack

from ckptscope.checks.unread import unread_findings
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document, tensor_json
from ckptscope.core.findings import worst_first
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import mention_quantized
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import StateDict
from ckptscope.model.groups import Group
from ckptscope.model.groups import collapse as collapsed
from ckptscope.model.quantization.floats import always_decoded
from ckptscope.model.quantization.records import Quantized
from ckptscope.scan import statistics
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Input, Measurement, Unreadable, scan
from ckptscope.scan.statistics import Histogram
from ckptscope.sources.session import Session, Target
from ckptscope.values.store import Store


class Figures(NamedTuple):
    """For a tensor or a group. `stats` is None where the values could not be read."""

    stats: Stats | None
    histogram: list[int] | None = None  # equal bins from min to max

    def to_json(self) -> Json:
        histogram = {"histogram": self.histogram} if self.histogram else {}
        return {"stats": self.stats and self.stats.to_json() | histogram}


class Tally(NamedTuple):
    tensors_read: int
    nan: int
    inf: int


@viewable
class Statistics(NamedTuple):
    manifest: Manifest
    tensors: dict[str, Figures]
    groups: list[tuple[Group, Figures]] | None

    @property
    def ok(self) -> bool:
        return self.manifest.ok

    @property
    def tally(self) -> Tally:
        read = [figures.stats for figures in self.tensors.values() if figures.stats]
        return Tally(len(read), sum(item.nan for item in read), sum(item.inf for item in read))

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


@checked_arguments
def stats(
    target: Target | StateDict = ".",
    *,
    collapse: bool = False,
    histogram: bool = False,
    dequantize: bool = False,
    **options: Unpack[Options],
) -> Statistics:
    """Reads every selected tensor once; twice for histograms.

    With `dequantize`, each quantized weight is described as floats, under its float name.
    """
    with open_model(target, loading(options, dequantize=dequantize)) as checkpoint:
        as_stored = [weight for weight in checkpoint.quantized if not weight.is_always_decoded]
        mention_quantized([] if dequantize else as_stored, session_of(options))
        manifest = checkpoint.manifest
        scaled = always_decoded(checkpoint.model.quantization)
        scanner = _Scanner(checkpoint.store, session_of(options), scaled)
        results = scanner.measure(manifest.tensors)
        measured = {t.name: _known(results[t.alias_of or t.name]) for t in manifest.tensors}
        groups = collapsed(manifest) if collapse else []
        rows = [group.members for group in groups] if collapse else [[t] for t in manifest.tensors]
        figures = [Figures(_merged([measured[tensor.name] for tensor in row])) for row in rows]
        if histogram:
            figures = scanner.with_histograms(rows, figures)
    findings = [*manifest.findings, *unread_findings(manifest.path, results)]
    manifest = manifest._replace(findings=worst_first(findings))
    if collapse:
        tensors = {name: Figures(found) for name, found in measured.items()}
        return Statistics(manifest, tensors, list(zip(groups, figures, strict=True)))
    return Statistics(manifest, dict(zip(measured, figures, strict=True)), None)


def _known(result: Stats | Unreadable) -> Stats | None:
    return result if isinstance(result, Stats) else None


def _merged(members: list[Stats | None]) -> Stats | None:
    known = [member for member in members if member is not None]
    return reduce(Stats.merged, known) if len(known) == len(members) else None


class _Scanner(NamedTuple):
    store: Store
    session: Session
    scaled: Mapping[str, Quantized]  # weights that are read with their scale applied

    def measure(self, tensors: Sequence[Tensor]) -> dict[str, Stats | Unreadable]:
        """A tied tensor is read once, under its first name."""
        distinct = [tensor for tensor in tensors if tensor.alias_of is None]
        measurements = [Measurement(statistics.measure, self._input(t), Stats()) for t in distinct]
        results = scan("reading values", measurements, self.session)
        return {tensor.name: result for tensor, result in zip(distinct, results, strict=True)}

    def with_histograms(self, rows: list[list[Tensor]], figures: list[Figures]) -> list[Figures]:
        """The tensors of a row share their bins, which span the row's range."""
        positions, measurements = [], []
        for position, (row, (found, _)) in enumerate(zip(rows, figures, strict=True)):
            if found and found.min is not None and found.max is not None:
                kernel = partial(statistics.histogram, low=found.min, high=found.max)
                measurements += [Measurement(kernel, self._input(t), Histogram()) for t in row]
                positions += [position] * len(row)
        histograms: dict[int, Histogram] = defaultdict(Histogram)
        results = scan("counting", measurements, self.session)
        for position, result in zip(positions, results, strict=True):
            if isinstance(result, Histogram):
                histograms[position] = histograms[position].merged(result)
        return [
            item._replace(histogram=list(histograms[at].counts)) if at in histograms else item
            for at, item in enumerate(figures)
        ]

    def _input(self, tensor: Tensor) -> tuple[Input]:
        if weight := self.scaled.get(tensor.name):
            tensor = weight.decoded()
        return (Input(tensor, self.store, in_order=False),)
