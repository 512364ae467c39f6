"""Puts a run's saves in the order that they were made, each copy right after its original."""

import re
from collections.abc import Callable, Hashable, Sequence
from contextlib import closing
from math import inf
from operator import attrgetter
from typing import NamedTuple

from ckptscope.commands.history.saves import OpenSave
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import Save
from ckptscope.model.training.progress import TrainingProgress
from ckptscope.sources.location import Location

_COPY = re.compile(r"(?i)last|best|latest|final")


class Placed(NamedTuple):
    save: Save
    progress: TrainingProgress
    sample: Hashable  # empty where no value was read
    may_be_copy: bool


class Position(NamedTuple):
    step_or_epoch: float
    by_name: int
    is_copy: bool


def in_order(saves: Sequence[Save], options: Loading, quick: bool) -> list[Placed]:
    """`saves` come in the natural order of their names, which stands where they record nothing."""
    folders = {save.place.parent for save in saves}
    placed = []
    for save in saves:
        # A run's own folder may hold its final model.
        may_be_copy = bool(_COPY.search(save.place.name)) or save.place in folders
        with closing(OpenSave(save, options)) as opened:
            is_unnumbered = (
                opened.is_readable
                and opened.progress[:2] == (None, None)
                and not re.search(r"\d", save.place.name)
            )
            may_be_copy |= is_unnumbered and any(
                re.search(r"\d", other.place.name) for other in saves
            )
            placed.append(
                Placed(save, opened.progress, () if quick else opened.sample(), may_be_copy)
            )
    counter = max(
        (attrgetter("progress.step"), attrgetter("progress.epoch")),
        key=lambda read: len(set(map(read, placed)) - {None}),
    )
    originals = [item for item in placed if not item.may_be_copy]
    positions: dict[Location, Position] = {}
    count = -inf
    for at, item in enumerate(originals):  # one that states nothing stays behind its neighbour
        count = count if counter(item) is None else counter(item)
        positions[item.save.place] = Position(count, at, False)
    for item in (item for item in placed if item.may_be_copy):
        if original := _original_of(item, originals, counter):
            positions[item.save.place] = positions[original.save.place]._replace(is_copy=True)
        else:
            positions[item.save.place] = Position(
                inf if counter(item) is None else counter(item), len(placed), False
            )
    return sorted(placed, key=lambda item: positions[item.save.place])


def _original_of(
    copy: Placed, originals: Sequence[Placed], counter: Callable[[Placed], float | None]
) -> Placed | None:
    """By its values, or else by its step. A best model may be saved under the run's last step."""
    alike = [item for item in originals if item.sample == copy.sample != ()]
    same_step = [
        item
        for item in alike or originals
        if counter(copy) is not None and counter(item) == counter(copy)
    ]
    return next(reversed(same_step or alike), None)
