"""The view of `diff`: the verdict, its causes, then the evidence."""

import json
from collections.abc import Iterator
from itertools import islice

from ckptscope.commands.diff.comparison import Comparison, Likeness
from ckptscope.commands.diff.summaries import Folded, QuantizationCost
from ckptscope.compare.content.matcher import Ambiguity
from ckptscope.compare.pairs import Status
from ckptscope.compare.settings import SettingsComparison
from ckptscope.core.documents import plain
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.manifest import Manifest
from ckptscope.model.collapsing import collapsed_names
from ckptscope.views.text.common import figure, times
from ckptscope.views.text.heat import print_grid
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_MOST_ROWS = 20
_COLOURS = {
    Likeness.IDENTICAL: "bold green",
    Likeness.EQUIVALENT: "bold green",
    Likeness.DIFFERENT: "bold red",
}


def print_comparison(screen: Screen, comparison: Comparison) -> None:
    _print_side(screen, "A", comparison.a)
    _print_side(screen, "B", comparison.b)
    screen.line()
    _print_answer(screen, comparison)
    _print_settings(screen, comparison.stated)
    _print_ambiguous(screen, comparison.ambiguous)
    for title, rows in comparison.unpaired_rows.items():
        cells: list[Row] = [
            (row.label, times(row.tensors), some_of(list(map(shape_text, row.shapes)), 2))
            for row in rows
        ]
        _print_rows(screen, [Column(title), number("Count"), Column("Shape")], cells)
    _print_folded(screen, comparison.rows(Status.SHAPE), reshaped=True)
    _print_folded(screen, comparison.rows(Status.CHANGED), reshaped=False)
    _print_costs(screen, comparison.by_quantization)
    for grid in comparison.heat_grids[:2]:
        screen.line()
        rows_shown = dict(islice(grid.cells.items(), _MOST_ROWS))
        print_grid(screen, f"{grid.stack}{{layer}}", grid.layers, rows_shown, grid.scale)
    if transforms := comparison.transforms:
        applied = " · ".join(f"{name} ({count:,})" for name, count in transforms.items())
        screen.line()
        screen.paragraph(dim("Applied: "), dim(applied))


def _print_side(screen: Screen, letter: str, side: Manifest) -> None:
    label = f"{letter}  "
    rest = f" · {side.format}" + (f" · `{side.state_key}`" if side.state_key else "")
    room = (screen.width or 0) - len(label) - len(rest)
    screen.line(dim(label), screen.fit(side.path, room), dim(rest))


def _print_answer(screen: Screen, comparison: Comparison) -> None:
    verdict = Styled(
        f"{comparison.verdict}: ",
        "bold yellow" if comparison.settings and comparison.ok else _COLOURS[comparison.verdict],
    )
    tally = " · ".join(tally_words(comparison))
    screen.paragraph(verdict, comparison.adapter.answer if comparison.adapter else tally, 2)
    if comparison.adapter:
        screen.paragraph("  ", tally)
    for cause in comparison.causes:
        screen.paragraph("  - ", cause)
    for glob, count, changed in comparison.expectations:
        label = Styled(f"expected the same, {glob}: ", "red" if changed else "green")
        failure = f"{len(changed):,} of {count:,} changed: {some_of(changed)}"
        screen.paragraph(label, failure if changed else f"{count:,} unchanged", 2)


def _print_settings(screen: Screen, settings: SettingsComparison) -> None:
    def brief(name: str, value: object) -> str:
        value = screen.shown(name, value)
        text = value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)
        return clip(text, 24)

    rows: list[Row] = [
        (name, brief(name, a), brief(name, b)) for name, a, b, _ in settings.differences
    ]
    _print_rows(screen, [Column("Setting"), Column("In A"), Column("In B")], rows)
    for row in settings.differences:
        if row.lines:
            screen.line(dim(f"{row.name}:"))
        for line in screen.shown("", row.lines):
            screen.paragraph("  ", Styled(line, {"-": "red", "+": "green"}.get(line[0], "")), 4)
    if settings.one_sided:
        screen.text(
            dim(f"Stated by one side only, and not compared: {', '.join(settings.one_sided)}")
        )


def _print_ambiguous(screen: Screen, groups: list[Ambiguity]) -> None:
    if groups:
        screen.line()
        screen.text(bold("Ambiguous: equal values, and nothing says which is which"))
    for group in groups[:_MOST_ROWS]:
        screen.facts(
            [("A", some_of(collapsed_names(group.a))), ("B", some_of(collapsed_names(group.b)))],
            "  ",
        )


def _print_costs(screen: Screen, costs: list[QuantizationCost]) -> None:
    if costs:
        columns = [Column("Quantization"), number("Tensors"), number("Rel. L2"), number("Worst")]
        rows = [
            (cost.dtype, f"{cost.tensors:,}", figure(cost.rel_l2), figure(cost.worst))
            for cost in costs
        ]
        screen.line()
        print_table(screen, columns, rows)


def tally_words(comparison: Comparison) -> Iterator[str]:
    tally = comparison.tally
    counts = {
        "changed": tally.changed,
        f"within {comparison.tolerance:g}": tally.tolerated,
        "reshaped": tally.reshaped,
        "not checked": tally.not_checked,
        "only in A": len(comparison.only_in_a),
        "only in B": len(comparison.only_in_b),
        "equal" if comparison.values_compared else "match in name and shape": tally.same,
        "equal but ambiguous": sum(len(group.links) for group in comparison.ambiguous),
        "unpaired and ignored": len(comparison.ignored),
    }
    yield from (f"{count:,} {words}" for words, count in counts.items() if count)
    if not comparison.values_compared:
        yield "values were not compared"
    if comparison.settings:
        yield plural(len(comparison.settings), "setting differs", "settings differ")


def _print_rows(screen: Screen, columns: list[Column], rows: list[Row]) -> None:
    if rows:
        screen.line()
        print_table(screen, columns, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        screen.line(dim(f"{plural(len(rows) - _MOST_ROWS, 'more row')}; --json lists every tensor"))


def _print_folded(screen: Screen, rows: list[Folded], reshaped: bool) -> None:
    def shapes(row: Folded) -> list[Span]:
        sides = zip(*((pair.match.a.shape, pair.match.b.shape) for pair in row.pairs), strict=True)
        return [some_of(dict.fromkeys(map(shape_text, side)), 2) for side in sides]

    def figures(row: Folded) -> list[Span]:
        worst = row.worst
        dtypes = dict.fromkeys(
            p.match.b.scheme or p.match.b.tensor.dtype
            for p in row.pairs
            if p.match.b.tensor.dtype != p.match.a.tensor.dtype
        )
        broken = worst.distance and worst.distance.incomparable and any(worst.distance.non_finite)
        error = Styled("NaN/Inf", "bold red") if broken else figure(worst.rel_l2)
        cosine = "-" if worst.cosine is None else f"{worst.cosine:.6f}"
        return [error, cosine, figure(worst.max_abs), "/".join(dtypes)]

    measures = [number("Rel. L2"), number("Cosine", 1), number("Max abs", 2), Column("B's dtype")]
    columns = [
        Column("Reshaped" if reshaped else "Changed (the worst of each row)"),
        number("Count"),
    ]
    columns += [Column("In A"), Column("In B")] if reshaped else measures
    cells = shapes if reshaped else figures
    _print_rows(screen, columns, [[row.label, times(len(row.pairs)), *cells(row)] for row in rows])
