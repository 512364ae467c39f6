"""The view of `stats`."""

from math import sqrt

from ckptscope.commands.stats import Figures, Statistics
from ckptscope.core.tensors import Role
from ckptscope.views.text import common
from ckptscope.views.text.screen import Screen, Span, Styled, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_LEVELS = " ▁▂▃▄▅▆▇█"


def print_statistics(screen: Screen, statistics: Statistics, show_plumbing: bool) -> None:
    manifest = statistics.manifest
    if not manifest.unreadable:
        common.print_heading(screen, manifest)
        if statistics.groups is None:
            shown = (t for t in manifest.tensors if show_plumbing or t.role is not Role.PLUMBING)
            rows = [
                (common.tensor_name(tensor), statistics.tensors[tensor.name]) for tensor in shown
            ]
        else:
            rows = [
                (common.shared_name(g.label, g.members), figures)
                for g, figures in statistics.groups
            ]
        columns = [
            Column("Tensor"),
            *map(number, ("Min", "Max", "Mean", "Std", "Zeros", "NaN", "Inf")),
        ]
        if any(figures.histogram for _, figures in rows):
            _print_histograms(screen, rows)
        else:
            print_table(screen, columns, (_row(name, figures) for name, figures in rows))
        common.print_graph_legend(
            screen, manifest.tensors, statistics.groups is None and not show_plumbing
        )
        screen.text(_conclusion(statistics))
    common.print_findings(screen, manifest.findings)


def _row(name: Span, figures: Figures) -> Row:
    stats = figures.stats
    if stats is None:
        return name, dim("not read"), *[""] * 6
    faults = (Styled(f"{count:,}", "bold red") if count else "" for count in (stats.nan, stats.inf))
    spread = map(common.figure, (stats.min, stats.max, stats.mean, stats.std))
    return name, *spread, common.percent(stats.share_of_zeros), *faults


def _print_histograms(screen: Screen, rows: list[tuple[Span, Figures]]) -> None:
    def row(name: Span, figures: Figures) -> Row:
        _, low, high, *rest = _row(name, figures)
        # Square roots keep the tails visible beside the peak.
        counts = figures.histogram or []
        levels = (count and max(1, round(8 * sqrt(count / max(counts)))) for count in counts)
        return name, low, Styled("".join(_LEVELS[level] for level in levels), "blue"), high, *rest

    columns = [
        Column("Tensor"),
        number("Min"),
        Column("Distribution"),
        Column("Max"),
        number("Mean", 2),
        number("Std", 1),
        number("Zeros", 3),
        number("NaN"),
        number("Inf"),
    ]
    print_table(screen, columns, (row(*item) for item in rows))


def _conclusion(statistics: Statistics) -> Span:
    read, nan, inf = statistics.tally
    text = f"{nan:,} NaN and {inf:,} Inf · {read:,} of {len(statistics.tensors):,} tensors read"
    return Styled(text, "bold red" if nan or inf else "")
