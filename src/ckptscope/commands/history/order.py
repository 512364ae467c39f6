"""Puts a run's saves in the order that they were made, each copy right after its original."""

import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from math import inf

from ckptscope.commands.history.saves import OpenSave
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import Save
from ckptscope.model.training.progress import TrainingProgress

_NAME_OF_COPY = re.compile(r"last|best|latest|final", re.I)


@dataclass(frozen=True, eq=False)
class SaveSummary:
    """What it takes to find a save's place in its run.

    Attributes:
        save: Its files.
        progress: What it records of its step and epoch.
        sample: A few of its values, which are equal in a copy. It is empty if none was read.
        may_be_copy: Whether its name or place suggests that it repeats another save.
    """

    save: Save
    progress: TrainingProgress
    sample: tuple[float | None, ...]
    may_be_copy: bool


@dataclass(frozen=True, order=True)
class _Position:
    step_or_epoch: float
    rank_by_name: int
    is_copy: bool = False


_Clock = Callable[[SaveSummary], float | None]  # gives a save's step, or else its epoch


def in_order(saves: Sequence[Save], options: Loading, quick: bool) -> list[SaveSummary]:
    """Order saves by what they record. They come in the order of their names, which breaks ties."""
    summaries = _summaries(saves, options, quick)
    clock = _finest_clock(summaries)
    originals = [summary for summary in summaries if not summary.may_be_copy]
    copies = [summary for summary in summaries if summary.may_be_copy]

    positions = {}
    latest = -inf  # a save that records nothing stays behind its neighbour
    for rank, summary in enumerate(originals):
        if (time := clock(summary)) is not None:
            latest = time
        positions[summary] = _Position(latest, rank)

    for copy in copies:
        if original := _original_of(copy, originals, clock):
            positions[copy] = replace(positions[original], is_copy=True)
        elif (time := clock(copy)) is not None:
            positions[copy] = _Position(time, len(saves))
        else:
            positions[copy] = _Position(inf, len(saves))
    return sorted(summaries, key=positions.__getitem__)


def _summaries(saves: Sequence[Save], options: Loading, quick: bool) -> list[SaveSummary]:
    run_folders = {save.place.parent for save in saves}  # which may hold the final model
    has_numbered_saves = any(map(_is_numbered, saves))
    summaries = []
    for save in saves:
        with closing(OpenSave(save, options)) as opened:
            progress = opened.progress
            records_nothing = opened.is_readable and not opened.records_step_or_epoch
            sample: tuple[float | None, ...] = ()
            if not quick:
                sample = opened.sample()
        is_named_as_copy = bool(_NAME_OF_COPY.search(save.place.name))
        is_out_of_series = records_nothing and has_numbered_saves and not _is_numbered(save)
        may_be_copy = is_named_as_copy or is_out_of_series or save.place in run_folders
        summaries.append(SaveSummary(save, progress, sample, may_be_copy))
    return summaries


def _is_numbered(save: Save) -> bool:
    return re.search(r"\d", save.place.name) is not None


def _finest_clock(summaries: Sequence[SaveSummary]) -> _Clock:
    """Return whichever of the step and the epoch tells more of the saves apart."""
    steps = {summary.progress.step for summary in summaries} - {None}
    epochs = {summary.progress.epoch for summary in summaries} - {None}
    if len(steps) >= len(epochs):
        return lambda summary: summary.progress.step
    return lambda summary: summary.progress.epoch


def _original_of(
    copy: SaveSummary, originals: Sequence[SaveSummary], clock: _Clock
) -> SaveSummary | None:
    """Return the save that a copy repeats: by its values, or else by its step.

    The values come first, since a best model may be saved under the run's last step.
    """
    same_values = []
    if copy.sample:
        same_values = [summary for summary in originals if summary.sample == copy.sample]
    same_step = []
    if clock(copy) is not None:
        candidates = same_values or originals
        same_step = [summary for summary in candidates if clock(summary) == clock(copy)]
    if matches := same_step or same_values:
        return matches[-1]
    return None
