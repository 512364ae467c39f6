"""Prints the result of `stats`: a table of each tensor's range, spread, zeros, NaN and Inf."""

from ckptscope.commands.stats import Figures, Statistics
from ckptscope.views.text import cells
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import Screen, Span, Styled, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_COLUMNS = [Column("Tensor"), *map(number, ("Min", "Max", "Mean", "Std", "Zeros", "NaN", "Inf"))]
_HISTOGRAM_COLUMNS = [
    Column("Tensor"),
    number("Min"),
    Column("Distribution"),
    Column("Max"),
    number("Mean", optional=2),
    number("Std", optional=1),
    number("Zeros", optional=3),
    number("NaN"),
    number("Inf"),
]


def print_statistics(screen: Screen, statistics: Statistics, show_plumbing: bool) -> None:
    """Print a row for each tensor or group, the totals, and the findings.

    With `show_plumbing`, a graph's small constants get rows too.
    """
    manifest = statistics.manifest
    if not manifest.unreadable:
        cells.print_heading(screen, manifest)
        entries = _named_figures(statistics, show_plumbing)
        if any(figures.histogram for _, figures in entries):
            print_table(screen, _HISTOGRAM_COLUMNS, (_histogram_row(*entry) for entry in entries))
        else:
            print_table(screen, _COLUMNS, (_row(*entry) for entry in entries))
        plumbing_hidden = statistics.groups is None and not show_plumbing
        cells.print_graph_legend(screen, manifest.tensors, plumbing_hidden)
        screen.text(_totals(statistics))
    print_findings(screen, manifest.findings)


def _named_figures(statistics: Statistics, show_plumbing: bool) -> list[tuple[Span, Figures]]:
    if statistics.groups is not None:
        return [
            (cells.shared_name(group.label, group.members), figures)
            for group, figures in statistics.groups
        ]
    return [
        (cells.tensor_name(tensor), statistics.tensors[tensor.name])
        for tensor in cells.listed_tensors(statistics.manifest, show_plumbing)
    ]


def _row(name: Span, figures: Figures) -> Row:
    stats = figures.stats
    if stats is None:
        blanks = [""] * (len(_COLUMNS) - 2)
        return [name, dim("not read"), *blanks]
    return [
        name,
        *map(cells.figure, (stats.min, stats.max, stats.mean, stats.std)),
        cells.percent(stats.share_of_zeros),
        _fault_count(stats.nan),
        _fault_count(stats.inf),
    ]


def _histogram_row(name: Span, figures: Figures) -> Row:
    """Return a row that has its histogram between its least and its greatest value."""
    _, least, greatest, *rest = _row(name, figures)
    heights = cells.bar_heights(figures.histogram or [], tallest=8)
    bars = "".join(cells.RISING_BLOCKS[height] for height in heights)
    return [name, least, Styled(bars, "blue"), greatest, *rest]


def _fault_count(count: int) -> Span:
    if count:
        return Styled(f"{count:,}", "bold red")
    return ""


def _totals(statistics: Statistics) -> Span:
    tally = statistics.tally
    faults = f"{tally.nan:,} NaN and {tally.inf:,} Inf"
    text = f"{faults} · {tally.tensors_read:,} of {len(statistics.tensors):,} tensors read"
    if tally.nan or tally.inf:
        return Styled(text, "bold red")
    return text
