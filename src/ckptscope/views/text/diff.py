"""The view of `diff`: the verdict, its causes, then the evidence."""

from collections import Counter
from collections.abc import Iterator
from math import inf, log

from ckptscope.commands.diff.command import Comparison
from ckptscope.commands.diff.pairs import Pair
from ckptscope.commands.diff.summaries import (
    Folded,
    HeatGrid,
    folded,
    heat_grids,
    quantization_costs,
)
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import plural, shape_text, some_of
from ckptscope.semantics.folding import fold
from ckptscope.views.text.common import figure, times
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim, width_of
from ckptscope.views.text.table import Column, Row, number, print_table

_MOST_ROWS = 20
_COLOURS = {"identical": "bold green", "equivalent": "bold green", "different": "bold red"}
_SHADES = (Styled("░", "blue"), Styled("▒", "cyan"), Styled("▓", "yellow"), Styled("█", "red"))


def print_comparison(screen: Screen, comparison: Comparison) -> None:
    pairs = comparison.pairs
    _print_side(screen, "A", comparison.a)
    _print_side(screen, "B", comparison.b)
    screen.line()
    _print_answer(screen, comparison)
    _print_unpaired(screen, "Only in A", comparison.only_in_a, comparison.a)
    _print_unpaired(screen, "Only in B", comparison.only_in_b, comparison.b)
    _print_folded(screen, [pair for pair in pairs if pair.status == "shape"], reshaped=True)
    _print_folded(screen, [pair for pair in pairs if pair.status == "changed"], reshaped=False)
    _print_costs(screen, pairs)
    for grid in heat_grids(pairs)[:2]:
        screen.line()
        _print_grid(screen, grid)
    if transforms := Counter(name for pair in pairs for name in pair.transforms):
        applied = " · ".join(f"{name} ({count:,})" for name, count in transforms.items())
        screen.line()
        screen.paragraph(dim("Applied: "), dim(applied))


def _print_side(screen: Screen, letter: str, side: Manifest) -> None:
    label = f"{letter}  "
    rest = f" · {side.format}" + (f" · `{side.state_key}`" if side.state_key else "")
    room = (screen.width or 0) - len(label) - len(rest)
    screen.line(dim(label), screen.fit(side.path, room), dim(rest))


def _print_answer(screen: Screen, comparison: Comparison) -> None:
    verdict = Styled(f"{comparison.verdict}: ", _COLOURS[comparison.verdict])
    screen.paragraph(verdict, " · ".join(_tally(comparison)), 2)
    for cause in comparison.causes:
        screen.paragraph("  - ", cause)
    for glob, count, changed in comparison.expectations:
        label = Styled(f"expected the same, {glob}: ", "red" if changed else "green")
        failure = f"{len(changed):,} of {count:,} changed: {some_of(changed)}"
        screen.paragraph(label, failure if changed else f"{count:,} unchanged", 2)


def _print_costs(screen: Screen, pairs: list[Pair]) -> None:
    if costs := quantization_costs(pairs):
        columns = [Column("Quantization"), number("Tensors"), number("Rel. L2"), number("Worst")]
        rows = [
            (cost.dtype, f"{cost.tensors:,}", figure(cost.rel_l2), figure(cost.worst))
            for cost in costs
        ]
        screen.line()
        print_table(screen, columns, rows)


def _tally(comparison: Comparison) -> Iterator[str]:
    statuses = Counter(pair.status for pair in comparison.pairs)
    tolerated = (
        sum(pair.is_within(comparison.tolerance) for pair in comparison.pairs) - statuses["same"]
    )
    counts = {
        "changed": statuses["changed"] - tolerated,
        f"within {comparison.tolerance:g}": tolerated,
        "reshaped": statuses["shape"],
        "only in A": len(comparison.only_in_a),
        "only in B": len(comparison.only_in_b),
        "equal" if comparison.values_compared else "match in name and shape": statuses["same"],
        "unpaired buffers or graph constants ignored": len(comparison.ignored),
    }
    yield from (f"{count:,} {words}" for words, count in counts.items() if count)
    if not comparison.values_compared:
        yield "values were not compared"


def _print_rows(screen: Screen, columns: list[Column], rows: list[Row]) -> None:
    if rows:
        screen.line()
        print_table(screen, columns, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        screen.line(dim(f"{plural(len(rows) - _MOST_ROWS, 'more row')}; --json lists every tensor"))


def _print_unpaired(screen: Screen, title: str, names: list[str], side: Manifest) -> None:
    wanted = set(names)
    tensors = (
        [part for tensor in side.tensors for part in tensor.unwrapped() if part.name in wanted]
        if names
        else []
    )
    rows: list[Row] = []
    for found in fold(tensor.label for tensor in tensors):
        shapes = dict.fromkeys(shape_text(tensors[at].shape) for at in found.members)
        rows.append((found.label, times(len(found.members)), some_of(shapes, 2)))
    _print_rows(screen, [Column(title), number("Count"), Column("Shape")], rows)


def _print_folded(screen: Screen, pairs: list[Pair], reshaped: bool) -> None:
    def shapes(row: Folded) -> list[Span]:
        sides = zip(*((pair.match.a.shape, pair.match.b.shape) for pair in row.pairs), strict=True)
        return [some_of(dict.fromkeys(map(shape_text, side)), 2) for side in sides]

    def figures(row: Folded) -> list[Span]:
        worst = row.worst
        dtypes = dict.fromkeys(
            p.match.b.tensor.dtype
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
    _print_rows(
        screen, columns, [[row.label, times(len(row.pairs)), *cells(row)] for row in folded(pairs)]
    )


def _print_grid(screen: Screen, grid: HeatGrid) -> None:
    errors = [
        value for row in grid.cells.values() for value in row.values() if 0 < value < inf
    ] or [1.0]
    low, high = min(errors), max(errors)

    def cell(badness: float | None) -> Span:
        if badness is None or badness < 0:
            return " " if badness is None else dim("·")
        if badness == inf:
            return Styled("!", "bold red")
        level = (log(max(badness, low)) - log(low)) / (log(high) - log(low)) if high > low else 1
        return _SHADES[min(len(_SHADES) - 1, int(level * len(_SHADES)))]

    roles = dict(sorted(grid.cells.items(), key=lambda item: -max(item[1].values()))[:_MOST_ROWS])
    title = f"{grid.stack}{{layer}}"
    margin = min(max(map(width_of, (title, *roles))), screen.width // 2 if screen.width else 1000)
    room = max(8, (screen.width or 1000) - margin - 2)
    size = 3 if 3 * len(grid.layers) <= room else 2 if 2 * len(grid.layers) <= room else 1
    for start in range(0, len(grid.layers), room):
        layers = grid.layers[start : start + room]
        every = 1 if size == 3 and layers[-1] < 100 else 5
        ticks = "".join(str(layer).ljust(every * size) for layer in layers[::every])
        screen.line(bold(screen.fit(title, margin).ljust(margin + 2)), dim(ticks.rstrip()))
        for role, row in roles.items():
            cells = (
                span
                for layer in layers
                for span in (*[cell(row.get(layer))] * max(1, size - 1), " " * (size > 1))
            )
            screen.line(screen.fit(role, margin).ljust(margin + 2), *cells)
    scale = (
        f"░▒▓█ rel. L2 from {low:.3g} to {high:.3g}, in log steps"
        if high > low
        else f"█ rel. L2 {high:.3g}"
    )
    screen.text(dim(f"· equal   {scale}   ! not measurable"))
