"""Prints the result of `diff`: the verdict, its causes, then the evidence."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from ckptscope.commands.diff.comparison import Comparison
from ckptscope.commands.diff.pairs import PairRow, QuantizationCost, UnpairedRow
from ckptscope.compare.content.matcher import Ambiguity
from ckptscope.compare.pairs import Status
from ckptscope.compare.settings.difference import SettingDifference
from ckptscope.compare.verdicts import DiffVerdict, Expectation
from ckptscope.core.documents import plain
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.manifest import Manifest
from ckptscope.core.shapes import Shape
from ckptscope.model.name_lists import condensed_names, joined_names, names_text
from ckptscope.views.text.cells import figure, times
from ckptscope.views.text.heat import print_grid
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_MOST_ROWS = 20
_MOST_GRIDS = 2
_LONGEST_SETTING = 24
_LINE_COLOURS = {"-": "red", "+": "green"}


def print_comparison(screen: Screen, comparison: Comparison) -> None:
    """Print the two sides, the answer, and a table for each kind of difference."""
    _print_side(screen, "A", comparison.a)
    _print_side(screen, "B", comparison.b)
    screen.line()
    _print_answer(screen, comparison)
    _print_settings(screen, comparison)
    _print_ambiguous(screen, comparison.ambiguous)
    for title, rows in comparison.unpaired_rows.items():
        _print_unpaired(screen, title, rows)
    _print_reshaped(screen, comparison.rows(Status.SHAPE))
    _print_costs(screen, comparison.by_quantization)
    _print_changed(screen, comparison.rows(Status.CHANGED))
    varied_grids = [grid for grid in comparison.heat_grids if grid.varies_by_layer]
    for grid in varied_grids[:_MOST_GRIDS]:
        screen.line()
        rows_shown = dict(islice(grid.changed_roles.items(), _MOST_ROWS))
        print_grid(screen, f"{grid.stack}{{layer}}", grid.layers, rows_shown, grid.scale)
    if footnotes := list(_footnotes(comparison)):
        screen.line()
    for label, text in footnotes:
        screen.paragraph(dim(f"{label}: "), dim(text), 2)


def _footnotes(comparison: Comparison) -> Iterator[tuple[str, str]]:
    if counters := comparison.changed_counters:
        yield "Counters that differ", condensed_names(counters)
    if ignored := comparison.ignored_labels:
        yield "Ignored, since they need no partner", _examples(ignored)
    if transforms := comparison.transforms:
        yield "Applied", " · ".join(f"{name} ({count:,})" for name, count in transforms.items())


def _examples(names: Sequence[str]) -> str:
    """Return the first of some names, with no count of the rest: the headline has that."""
    first, *others = joined_names(names)
    if len(others) > 1:
        return f"{first}, {others[0]} and others"
    return ", ".join([first, *others])


def tally_words(comparison: Comparison) -> Iterator[str]:
    """Yield each count of the headline that isn't zero, such as `14 changed`."""
    tally = comparison.tally
    same = "equal" if comparison.values_compared else "match in name and shape"
    counts = {
        "changed": tally.changed,
        _tolerated_text(comparison): tally.tolerated,
        "reshaped": tally.reshaped,
        "not checked": tally.not_checked,
        "only in A": len(comparison.only_in_a),
        "only in B": len(comparison.only_in_b),
        same: tally.same,
        "equal but ambiguous": sum(len(group.links) for group in comparison.ambiguous),
        "unpaired and ignored": len(comparison.ignored),
    }
    yield from (f"{count:,} {words}" for words, count in counts.items() if count)
    if not comparison.values_compared:
        yield "values were not compared"
    if comparison.settings:
        yield plural(len(comparison.settings), "setting differs", "settings differ")


def _tolerated_text(comparison: Comparison) -> str:
    tolerance = comparison.tolerance
    within = f"within {tolerance:g}"
    if all(pair.sort_error <= tolerance for pair in comparison.pairs if pair.is_tolerated):
        return within
    if tolerance:
        return f"{within} or quantized as expected"
    return "quantized as expected"


def _print_side(screen: Screen, letter: str, side: Manifest) -> None:
    label = f"{letter}  "
    facts = f" · {side.format}"
    if side.state_key:
        facts += f" · `{side.state_key}`"
    room = (screen.width or 0) - len(label) - len(facts)
    screen.line(dim(label), screen.fit(side.path, room), dim(facts))


def _print_answer(screen: Screen, comparison: Comparison) -> None:
    verdict = Styled(f"{comparison.verdict}: ", _verdict_style(comparison))
    tally = " · ".join(tally_words(comparison))
    if comparison.adapter:
        screen.paragraph(verdict, comparison.adapter.answer, 2)
        screen.paragraph("  ", tally)
    else:
        screen.paragraph(verdict, tally, 2)
    if judgement := _quantization_text(comparison):
        screen.paragraph("  - ", judgement)
    for cause in comparison.causes:
        screen.paragraph("  - ", cause)
    for expectation in comparison.expectations:
        _print_expectation(screen, expectation)


def _quantization_text(comparison: Comparison) -> str:
    """Return how many quantized tensors have the expected error, unless they were allowed it."""
    expected = [pair for pair in comparison.pairs if pair.is_as_expected]
    if all(pair.is_tolerated for pair in expected):
        return ""
    quantized = sum(cost.tensors for cost in comparison.by_quantization)
    share = f"{len(expected):,} of {quantized:,}"
    if len(expected) == quantized:
        share = f"all {quantized:,}"
    text = f"the error is as expected of the scheme in {share} quantized tensors"
    if quantized == 1:
        text = "the error of the quantized tensor is as expected of its scheme"
    return f"{text}; `--allow quantization` accepts that"


def _verdict_style(comparison: Comparison) -> str:
    if comparison.settings and comparison.ok:
        return "bold yellow"
    if comparison.verdict is DiffVerdict.DIFFERENT:
        return "bold red"
    return "bold green"


def _print_expectation(screen: Screen, expectation: Expectation) -> None:
    label = f"expected the same, {expectation.glob}: "
    changed = expectation.changed
    if changed:
        outcome = f"{len(changed):,} of {expectation.tensors:,} changed: {some_of(changed)}"
        screen.paragraph(Styled(label, "red"), outcome, 2)
    else:
        screen.paragraph(Styled(label, "green"), f"{expectation.tensors:,} unchanged", 2)


def _print_settings(screen: Screen, comparison: Comparison) -> None:
    def brief(name: str, value: object) -> str:
        if value is None:
            return "-"
        value = screen.shown(name, value)
        if not isinstance(value, str):
            value = json.dumps(plain(value), ensure_ascii=False)
        return clip(value, _LONGEST_SETTING)

    def remark(setting: SettingDifference) -> str:
        if setting.is_allowed:
            return "allowed"
        if setting.why_unproved:
            return "not compared"
        return "lost" if setting.b is None else ""

    settings = comparison.settings
    rows: list[Row] = [
        (
            setting.name,
            brief(setting.name, setting.a),
            brief(setting.name, setting.b),
            remark(setting),
        )
        for setting in settings
    ]
    _print_rows(screen, [Column("Setting"), Column("In A"), Column("In B"), Column("Note")], rows)
    for setting in settings:
        if setting.lines:
            screen.line(dim(f"{setting.name}:"))
        for line in screen.shown(setting.name, setting.lines):
            screen.paragraph("  ", Styled(line, _LINE_COLOURS.get(line[0], "")), 4)
    if one_sided := ", ".join(comparison.settings_not_compared):
        screen.text(dim(f"Stated by one side only, and not compared: {one_sided}"))


def _print_ambiguous(screen: Screen, groups: list[Ambiguity]) -> None:
    if groups:
        screen.line()
        screen.text(bold("Ambiguous: equal values, and nothing says which is which"))
    for group in groups[:_MOST_ROWS]:
        in_a, in_b = names_text(group.a), names_text(group.b)
        screen.facts([("A", in_a), ("B", in_b)], "  ")


def _print_unpaired(screen: Screen, title: str, rows: list[UnpairedRow]) -> None:
    cells: list[Row] = [(row.label, times(row.tensors), _shapes(row.shapes)) for row in rows]
    _print_rows(screen, [Column(title), number("Count"), Column("Shape")], cells)


def _print_reshaped(screen: Screen, rows: list[PairRow]) -> None:
    cells: list[Row] = []
    for row in rows:
        in_a = _shapes(pair.shape_a for pair in row.pairs)
        in_b = _shapes(pair.shape_b for pair in row.pairs)
        cells.append((row.label, times(len(row.pairs)), in_a, in_b))
    columns = [Column("Reshaped"), number("Count"), Column("In A"), Column("In B")]
    _print_rows(screen, columns, cells)


def _print_changed(screen: Screen, rows: list[PairRow]) -> None:
    columns = [
        Column("Changed (the worst of each row)"),
        number("Count"),
        number("Rel. L2"),
        number("Cosine", 1),
        number("Max abs", 2),
        Column("B's dtype"),
    ]
    _print_rows(screen, columns, [_changed_cells(row) for row in rows])


def _changed_cells(row: PairRow) -> Row:
    worst = row.worst
    error: Span = figure(worst.rel_l2)
    if worst.is_broken:
        error = Styled("NaN/Inf", "bold red")
    elif worst.rel_l2 is None and worst.max_abs:
        error = "A is 0"
    cosine = "-" if worst.cosine is None else f"{worst.cosine:.6f}"
    recast = (pair for pair in row.pairs if pair.dtype_b != pair.dtype_a)
    dtypes = "/".join(dict.fromkeys(pair.scheme_b or pair.dtype_b for pair in recast))
    return row.label, times(len(row.pairs)), error, cosine, figure(worst.max_abs), dtypes


def _print_costs(screen: Screen, costs: list[QuantizationCost]) -> None:
    if not costs:
        return
    columns = [
        Column("Quantization"),
        number("Tensors"),
        number("Rel. L2"),
        number("Worst"),
        number("Expected"),
        number("Too far"),
    ]
    screen.line()
    print_table(screen, columns, list(map(_cost_cells, costs)))


def _cost_cells(cost: QuantizationCost) -> Row:
    expected = f"{cost.expected:.2g}" if cost.expected else "not known"
    too_far = Styled(f"{len(cost.unexpected):,}", "bold red") if cost.unexpected else ""
    return (
        cost.dtype,
        f"{cost.tensors:,}",
        figure(cost.rel_l2),
        figure(cost.worst),
        expected,
        too_far,
    )


def _print_rows(screen: Screen, columns: list[Column], rows: list[Row]) -> None:
    if rows:
        screen.line()
        print_table(screen, columns, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        screen.line(dim(f"{plural(len(rows) - _MOST_ROWS, 'more row')}; --json lists every tensor"))


def _shapes(shapes: Iterable[Shape]) -> str:
    return some_of(dict.fromkeys(map(shape_text, shapes)), 2)
