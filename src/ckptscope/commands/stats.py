"""Measures the range and spread of each tensor's values, for the command `stats`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Unpack

from ckptscope.checks.unread import unread_findings
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, checkpoint_json, document, tensor_json
from ckptscope.core.findings import worst_first
from ckptscope.core.manifest import Manifest
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import Checkpoint, mention_quantized
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import StateDict
from ckptscope.model.groups import Group
from ckptscope.model.groups import collapse as collapse_layers
from ckptscope.scan import statistics
from ckptscope.scan.moments import Stats
from ckptscope.scan.passes import Input, Measurement, Unreadable, scan
from ckptscope.scan.statistics import Histogram
from ckptscope.sources.session import Session, Target

Row = Sequence[Tensor]  # the tensors that are measured as one: a group's, or a single one


@dataclass(frozen=True, slots=True)
class Figures:
    """What was measured of a tensor, or of a group of them.

    Attributes:
        stats: Its range, mean, spread and counts; None where the values could not be read.
        histogram: The counts in equal bins from its least value to its greatest, on request.
    """

    stats: Stats | None
    histogram: list[int] | None = None

    def to_json(self) -> Json:
        """Return the `stats` field of a tensor or a group."""
        if self.stats is None:
            return {"stats": None}
        fields = self.stats.to_json()
        if self.histogram:
            fields["histogram"] = self.histogram
        return {"stats": fields}


@dataclass(frozen=True)
class Tally:
    """The number of tensors that were read, and of the values in them that are not finite."""

    tensors_read: int
    nan: int
    inf: int


@viewable
@dataclass(frozen=True)
class Statistics:
    """The result of `stats`.

    Attributes:
        manifest: The tensors, with a finding for those that could not be read.
        tensors: Each one's figures, by its name.
        groups: With `collapse`, each group of repeated layers' tensors and its figures.
    """

    manifest: Manifest
    tensors: dict[str, Figures]
    groups: list[tuple[Group, Figures]] | None

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return self.manifest.ok

    @property
    def tally(self) -> Tally:
        """The totals over all tensors."""
        read = [figures.stats for figures in self.tensors.values() if figures.stats]
        return Tally(len(read), sum(item.nan for item in read), sum(item.inf for item in read))

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        fields = checkpoint_json(self.manifest)
        fields["tensors"] = [
            tensor_json(tensor, self.manifest) | self.tensors[tensor.name].to_json()
            for tensor in self.manifest.tensors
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
    """Measure each tensor's range, mean and spread, and count its zeros, NaNs and infinities.

    Args:
        target: A file, a folder or a URL that holds one model; or a state dict.
        collapse: Also measure each group of tensors that repeat in each layer as one.
        histogram: Add a histogram of each tensor, or with `collapse` of each group. The values are
            then read twice.
        dequantize: Measure each quantized weight as floats, under the name that it has unquantized.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        Each tensor's statistics. A tensor that can't be read has none, and a finding says why.

    Raises:
        AccessError: The target doesn't exist, or can't be read.
        UsageError: The folder holds several models, or the options select no tensor.
    """
    session = session_of(options)
    with open_model(target, loading(options, dequantize=dequantize)) as checkpoint:
        if not dequantize:
            mention_quantized(checkpoint.quantized, session)
        manifest = checkpoint.manifest
        groups: list[Group] = []
        rows: list[Row] = [[tensor] for tensor in manifest.tensors]
        if collapse:
            groups = collapse_layers(manifest)
            rows = [group.members for group in groups]

        results = _measure(checkpoint, session)
        measured = _stats_by_name(manifest.tensors, results)
        figures = [Figures(_merge(measured[tensor.name] for tensor in row)) for row in rows]
        if histogram:
            figures = _with_histograms(rows, figures, checkpoint, session)

    findings = [*manifest.findings, *unread_findings(manifest.path, results)]
    manifest = manifest._replace(findings=worst_first(findings))
    if not collapse:
        return Statistics(manifest, dict(zip(measured, figures, strict=True)), groups=None)
    tensors = {name: Figures(found) for name, found in measured.items()}
    return Statistics(manifest, tensors, list(zip(groups, figures, strict=True)))


def _measure(checkpoint: Checkpoint, session: Session) -> dict[str, Stats | Unreadable]:
    """Read the selected tensors. A tied one is read once, under its first name."""
    distinct = [tensor for tensor in checkpoint.manifest.tensors if tensor.alias_of is None]
    measurements = [
        Measurement(statistics.measure, _inputs_of(tensor, checkpoint), Stats())
        for tensor in distinct
    ]
    results = scan("reading values", measurements, session)
    return {tensor.name: result for tensor, result in zip(distinct, results, strict=True)}


def _stats_by_name(
    tensors: Sequence[Tensor], results: Mapping[str, Stats | Unreadable]
) -> dict[str, Stats | None]:
    """Return each tensor's stats, a tied one's too; None for one that could not be read."""
    known = {name: result for name, result in results.items() if isinstance(result, Stats)}
    return {tensor.name: known.get(tensor.alias_of or tensor.name) for tensor in tensors}


def _merge(members: Iterable[Stats | None]) -> Stats | None:
    """Return the stats of several tensors as one; None unless all of them were read."""
    known = []
    for member in members:
        if member is None:
            return None
        known.append(member)
    return reduce(Stats.merged, known)


def _with_histograms(
    rows: Sequence[Row], figures: Sequence[Figures], checkpoint: Checkpoint, session: Session
) -> list[Figures]:
    """Add a histogram to each row's figures. Its tensors share the bins, which span its range."""
    measurements = []
    positions = []  # the row of each measurement
    for position, row in enumerate(rows):
        found = figures[position].stats
        if found is None or found.min is None or found.max is None:
            continue
        kernel = partial(statistics.histogram, low=found.min, high=found.max)
        for tensor in row:
            measurements.append(Measurement(kernel, _inputs_of(tensor, checkpoint), Histogram()))
            positions.append(position)

    histograms: dict[int, Histogram] = {}
    results = scan("counting", measurements, session)
    for position, result in zip(positions, results, strict=True):
        if isinstance(result, Histogram):
            histograms[position] = histograms.get(position, Histogram()).merged(result)

    counted = list(figures)
    for position, histogram in histograms.items():
        counted[position] = Figures(figures[position].stats, list(histogram.counts))
    return counted


def _inputs_of(tensor: Tensor, checkpoint: Checkpoint) -> tuple[Input]:
    """Return what to read for a tensor: its values, scaled if its scheme is always decoded."""
    scaled = checkpoint.always_decoded.get(tensor.name)
    if scaled:
        tensor = scaled.decoded()
    return (Input(tensor, checkpoint.store, in_order=False),)
