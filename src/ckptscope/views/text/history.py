"""Prints the result of `history`: a run's saves, a heat map of their drift, and the last good."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from ckptscope.commands.history.run import History, Stage
from ckptscope.core.findings import Verdict, collapsed
from ckptscope.core.formatting import plural, some_of
from ckptscope.model.name_lists import names_text
from ckptscope.views.text.check import VERDICT_COLOURS
from ckptscope.views.text.drift import print_drift
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import PIPE_WIDTH, Fact, Screen, Span, Styled, dim
from ckptscope.views.text.shortening import layer_and_end
from ckptscope.views.text.table import Column, Row, number, print_table, table_width

_CODE_IN_WORDS = {"non-finite": "NaN or Inf"}
_MOST_DAMAGED = 3
_MOST_FAULTS = 3
_MOST_REASONS = 5
_WIDTH_FOR_EPOCHS = 100  # on a narrower terminal, steps alone will do
_NAME_COLUMN = Column("Checkpoint", has_layers=False)
_FIRST_COLUMNS = [number("Step"), number("Epoch", optional=3), number("Loss")]
_LAST_COLUMNS = [
    number("LR", optional=2),
    number("Drift"),
    Column("Largest change", optional=1),
    Column("Verdict"),
]


def print_history(screen: Screen, history: History) -> None:
    """Print a run's saves, what went wrong first, and the last good save."""
    _print_headline(screen, history)
    _print_saves(screen, history.checkpoints, history.abridged)
    print_drift(screen, history)
    screen.line()
    for save in _saves_to_explain(history):
        print_findings(screen, collapsed(save.faults)[:_MOST_FAULTS])
    screen.facts(list(_remarks(history)))
    label = "last good: " if history.values_read else "last intact: "  # which may still hold NaN
    if history.last_good:
        screen.paragraph(Styled(label, "bold green"), history.last_good, 2)
    else:
        screen.paragraph(Styled(label, "bold red"), "none", 2)


def _saves_to_explain(history: History) -> list[Stage]:
    """Return the saves whose faults are news. Divergence is inherited, and damage is not."""
    saves = history.checkpoints
    damaged = [save for save in saves if any(fault.is_damage for fault in save.faults)]
    chosen = (history.first_bad, history.first_diverged, *damaged[:_MOST_DAMAGED])
    paths = {save.path for save in chosen if save}
    return [save for save in saves if save.path in paths]


def _print_headline(screen: Screen, history: History) -> None:
    """Print the worst verdict, how many saves have it, and the first of them with its fault."""
    saves = history.checkpoints
    worst = max((save.verdict for save in saves), key=Verdict.gravity, default=Verdict.PASS)
    affected = [save for save in saves if save.verdict is worst]
    text = plural(len(saves), "save")
    if worst is not Verdict.PASS:
        first = affected[0]
        where = first.path if first.step is None else f"step {_figure(first.step)}"
        text = f"{len(affected):,} of {text}, first at {where}{_fault_text(first)}"
    screen.paragraph(Styled(f"{worst.upper()}  ", VERDICT_COLOURS[worst]), text)
    screen.line()


def _print_saves(screen: Screen, saves: list[Stage], shown: list[int]) -> None:
    """Print a table of the saves at these positions. Steps replace names if they are distinct."""
    width = screen.width or PIPE_WIDTH
    steps = {save.step for save in saves if save.step is not None}
    needs_names = len(steps) < len(saves)
    with_epochs = needs_names or width >= _WIDTH_FOR_EPOCHS
    names = _without_shared_folder([saves[position].path for position in shown])
    name_by_position = dict(zip(shown, names, strict=True))
    score_name = next((save.score.name for save in saves if save.score), "")
    columns = [*_FIRST_COLUMNS, number(score_name), *_LAST_COLUMNS]
    if needs_names:
        columns.insert(0, _NAME_COLUMN)

    def row(position: int, largest_change: str) -> Row:
        save = saves[position]
        epoch = save.epoch if with_epochs else None
        score = save.score.value if save.score and save.score.name == score_name else None
        figures = (save.step, epoch, save.loss, score, save.learning_rate, save.drift)
        values: list[Span] = [*map(_figure, figures), largest_change, _verdict(save)]
        if needs_names:
            values.insert(0, name_by_position[position])
        return values

    # The largest change gets the room that the other columns leave.
    others_width = table_width(columns, [row(position, "") for position in shown])
    room = max(20, width - others_width - 2)
    rows: list[Row] = []
    previous = -1
    for position in shown:
        skipped = position - previous - 1
        if skipped:
            rows.append([dim(f"… {skipped:,} more")])
        rows.append(row(position, layer_and_end(saves[position].worst or "", room)))
        previous = position
    print_table(screen, columns, rows, cut=True)


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if 1000 <= value < 1e9:
        return f"{value:,.0f}"
    return f"{value:.3g}".replace("e-0", "e-").replace("nan", "NaN")


def _verdict(save: Stage) -> Styled:
    colour = VERDICT_COLOURS[save.verdict].removeprefix("bold ")
    return Styled(f"{save.verdict}{_fault_text(save)}", colour)


def _fault_text(save: Stage) -> str:
    """Return a colon and the kind of a save's first fault, or nothing if it has none."""
    if not save.faults:
        return ""
    code = save.faults[0].code
    return ": " + _CODE_IN_WORDS.get(code, code.replace("-", " "))


def _without_shared_folder(paths: Sequence[str]) -> list[str]:
    split_paths = [re.split(r"[/\\]", path) for path in paths]
    folders = [parts[:-1] for parts in split_paths]
    shared = 0
    for level in zip(*folders, strict=False):
        if len(set(level)) > 1:
            break
        shared += 1
    return ["/".join(parts[shared:]) for parts in split_paths]


def _remarks(history: History) -> Iterator[Fact]:
    saves = history.checkpoints
    paths = []
    for save in saves:
        paths += [save.path, *save.copies]
    names = dict(zip(paths, _without_shared_folder(paths), strict=True))

    for save in saves:
        for copy in save.copies:
            yield "copy", f"{names[copy]} repeats {names[save.path]}"
    if history.never_moved:
        count = plural(len(history.never_moved), "tensor")
        yield "never moved", f"{count}: {names_text(history.never_moved)}"
    for stop in history.stopped_moving[:_MOST_REASONS]:
        when = names[stop.path] if stop.step is None else f"step {_figure(stop.step)}"
        yield "stopped moving", f"after {when}: {names_text(stop.tensors)}"

    names_by_reason = defaultdict(list)
    for save in saves:
        if save.not_resumable and save.verdict in (Verdict.PASS, Verdict.WARN):
            label = "may resume" if save.resumable is None else "not resumable"
            names_by_reason[label, "; ".join(save.not_resumable)].append(names[save.path])
    for (label, reason), affected in islice(names_by_reason.items(), _MOST_REASONS):
        yield label, f"{some_of(affected)}: {reason}"

    if not history.values_read:
        yield "not checked", "values and drift, since --quick reads headers only"
    if history.last_resumable not in (None, history.last_good):
        yield "resume from", str(history.last_resumable)
