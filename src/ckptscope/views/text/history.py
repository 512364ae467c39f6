"""The view of `history`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise, takewhile

from ckptscope.commands.history.run import History, Stage
from ckptscope.core.findings import Verdict
from ckptscope.core.formatting import plural, some_of
from ckptscope.model.collapsing import collapsed_names
from ckptscope.model.heat import HeatScale
from ckptscope.views.text import common
from ckptscope.views.text.check import VERDICT_COLOURS
from ckptscope.views.text.heat import print_grid
from ckptscope.views.text.screen import Screen, Span, Styled, dim
from ckptscope.views.text.table import Column, Row, number, print_table, table_width

_IN_WORDS = {"non-finite": "NaN or Inf"}
_COLUMNS = [
    Column("Checkpoint", has_layers=False),
    number("Step"),
    number("Epoch", 3),
    number("Loss"),
    number("LR", 2),
    number("Drift"),
    Column("Largest change", optional=1),
    Column("Verdict"),
]


def print_history(screen: Screen, history: History) -> None:
    stages, shown = history.checkpoints, history.abridged
    _print_stages(screen, stages, shown)
    if heat := {label: row for label, row in history.heat.items() if row}:
        columns = [at for at in shown if any(at in row for row in heat.values())]
        ticks = [
            common.figure(stages[at].step).replace(",", "")
            if stages[at].step is not None
            else f"#{at + 1}"
            for at in columns
        ]
        screen.line()
        print_grid(
            screen,
            "Drift by step",
            columns,
            heat,
            HeatScale.over(error for row in heat.values() for error in row.values()),
            ticks,
        )
    screen.line()
    if bad := history.first_bad:
        common.print_findings(screen, bad.faults[:3])
    screen.facts(list(_remarks(history)))
    screen.paragraph(
        Styled("last good: ", "bold green" if history.last_good else "bold red"),
        history.last_good or "none",
        2,
    )


def _print_stages(screen: Screen, stages: list[Stage], shown: list[int]) -> None:
    """Steps stand in for names where they tell the saves apart."""
    has_steps = len({stage.step for stage in stages} - {None}) == len(stages)
    has_epochs = (screen.width or 1000) >= 100 or not has_steps
    names = _without_shared_folder([stages[at].path for at in shown])

    def cells_of(name: str, stage: Stage) -> list[Span]:
        epoch = stage.epoch if has_epochs else None
        figures = map(_brief, (stage.step, epoch, stage.loss, stage.learning_rate, stage.drift))
        return [*([] if has_steps else [name]), *figures, "", _verdict(stage)]

    cells = [cells_of(name, stages[at]) for name, at in zip(names, shown, strict=True)]
    columns = _COLUMNS[has_steps:]
    room = max(20, (screen.width or 1000) - table_width(columns, cells) - 2)
    rows: list[Row] = []
    for (before, at), row in zip(pairwise([-1, *shown]), cells, strict=True):
        worst = stages[at].worst or ""
        row[-2] = worst if len(worst) <= room else f"…{worst[1 - room :]}"  # its layer and its role
        rows += [[dim(f"… {at - before - 1:,} more")]] * (at > before + 1) + [row]
    print_table(screen, columns, rows, cut=True)


def _brief(value: float | None) -> str:
    if value is None:
        return ""
    return (
        f"{value:,.0f}"
        if 1000 <= value < 1e9
        else f"{value:.3g}".replace("e-0", "e-").replace("nan", "NaN")
    )


def _verdict(stage: Stage) -> Styled:
    code = stage.faults[0].code if stage.faults else ""
    why = f": {_IN_WORDS.get(code) or code.replace('-', ' ')}" if code else ""
    return Styled(stage.verdict + why, VERDICT_COLOURS[stage.verdict].removeprefix("bold "))


def _without_shared_folder(paths: Sequence[str]) -> list[str]:
    levels = [re.split(r"[/\\]", path) for path in paths]
    shared = len(
        list(
            takewhile(
                lambda level: len(set(level)) == 1,
                zip(*(path[:-1] for path in levels), strict=False),
            )
        )
    )
    return ["/".join(path[shared:]) for path in levels]


def _remarks(history: History) -> Iterator[tuple[str, Span]]:
    stages = history.checkpoints
    names = dict(
        zip(
            (paths := [path for stage in stages for path in (stage.path, *stage.copies)]),
            _without_shared_folder(paths),
            strict=True,
        )
    )
    for stage in stages:
        yield from (("copy", f"{names[path]} repeats {names[stage.path]}") for path in stage.copies)
    if history.never_moved:
        yield (
            "never moved",
            f"{plural(len(history.never_moved), 'tensor')}: "
            f"{some_of(collapsed_names(history.never_moved))}",
        )
    by_reason: dict[str, list[str]] = defaultdict(list)
    for stage in (
        stage for stage in stages if stage.not_resumable and stage.verdict is not Verdict.FAIL
    ):
        by_reason["; ".join(stage.not_resumable)].append(names[stage.path])
    yield from (
        ("not resumable", f"{some_of(which)}: {reason}")
        for reason, which in islice(by_reason.items(), 5)
    )
    if not history.values_read:
        yield "not checked", "values and drift, since --quick reads headers only"
    if history.last_resumable not in (None, history.last_good):
        yield "resume from", str(history.last_resumable)
