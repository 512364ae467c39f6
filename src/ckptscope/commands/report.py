"""`report`: all that the other commands say of one model, gathered for a page."""

from collections import defaultdict
from typing import NamedTuple

from ckptscope.commands.check.command import Check, check
from ckptscope.commands.diff.command import diff
from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.inspect import Overview, overview_of
from ckptscope.commands.meta import Metadata
from ckptscope.commands.stats import Statistics, stats
from ckptscope.core.documents import Json, document
from ckptscope.core.findings import Verdict
from ckptscope.core.showing import viewable
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.stores import real_names
from ckptscope.model.names import layer_of
from ckptscope.sources.session import Target


class Spread(NamedTuple):
    """The standard deviation of one role's tensors, layer by layer."""

    stack: str
    role: str
    by_layer: dict[int, float]


@viewable
class Report(NamedTuple):
    overview: Overview
    check: Check
    metadata: Metadata
    statistics: Statistics | None  # None where no values were read
    comparison: Comparison | None
    output: str | None = None

    @property
    def ok(self) -> bool:
        return self.check.ok

    @property
    def verdict(self) -> Verdict:
        return self.check.worst_first[0].verdict

    @property
    def spreads(self) -> list[Spread]:
        """Matrices first. Of a layer's experts, the widest spread stands for all."""
        found: dict[tuple[bool, str, str], dict[int, float]] = defaultdict(dict)
        for tensor in self.statistics.manifest.tensors if self.statistics else ():
            stats = self.statistics and self.statistics.tensors[tensor.name].stats
            if stats and stats.std and (layer := layer_of(tensor.label)):
                row = found[len(tensor.shape) < 2, layer.stack, layer.role]
                row[layer.number] = max(stats.std, row.get(layer.number, 0))
        return [
            Spread(stack, role, dict(sorted(row.items())))
            for (_, stack, role), row in sorted(found.items())
            if len(row) > 1
        ]

    def to_json(self) -> Json:
        return document(
            ok=self.ok,
            output=self.output,
            verdict=self.verdict,
            comparison=self.comparison and self.comparison.verdict,
        )


def gather(target: Target, against: Target | None, quick: bool, options: Options) -> Report:
    """Quantized weights are described as floats. `against` is the comparison's A."""
    session = session_of(options)
    with open_model(target, loading(options, dequantize=False, seek_companions=True)) as checkpoint:
        overview, manifest = overview_of(checkpoint), checkpoint.manifest
        place = checkpoint.location or target
        overview = overview._replace(name=real_names(checkpoint.files.locations).get(manifest.path))
        metadata = Metadata(manifest, None, None, checkpoint.model.config_if_readable)
        has_values = not quick and checkpoint.format.has_values and not manifest.unreadable
    # A folder's other files have a say in its verdict.
    checked = check(
        target, quick=quick, trust_config=options.get("trust_config", False), session=session
    )
    if checked.failures:  # a page without the whole verdict would mislead
        raise checked.failures[0]
    statistics = (
        stats(place, collapse=True, histogram=True, dequantize=True, **options)
        if has_values
        else None
    )
    comparison = diff(against, place, structure=quick, **options) if against else None
    return Report(overview, checked, metadata, statistics, comparison)
