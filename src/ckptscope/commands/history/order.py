"""Puts a run's saves in the order that they were made, each copy right after its original."""

import re
from collections.abc import Hashable, Sequence
from contextlib import closing
from math import inf
from typing import NamedTuple

from ckptscope.commands.history.saves import OpenSave
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import Save
from ckptscope.semantics.progress import TrainingProgress
from ckptscope.sources.location import Location

_COPY = re.compile(r"(?i)last|best|latest|final")


class Placed(NamedTuple):
    save: Save
    progress: TrainingProgress
    sample: Hashable  # empty where no value was read
    may_be_copy: bool


def in_order(saves: Sequence[Save], options: Loading, quick: bool) -> list[Placed]:
    """`saves` come in the natural order of their names, which stands where they record nothing."""
    folders = {save.place.parent for save in saves}
    placed = []
    for save in saves:
        with closing(OpenSave(save, options)) as opened:
            may_be_copy = (
                bool(_COPY.search(save.place.name)) or save.place in folders
            )  # a run's final model
            placed.append(
                Placed(save, opened.progress, () if quick else opened.sample(), may_be_copy)
            )
    originals = [item for item in placed if not item.may_be_copy]
    counter = max(
        ("step", "epoch"),
        key=lambda name: len({getattr(item.progress, name) for item in placed} - {None}),
    )
    positions: dict[Location, tuple[float, int, int]] = {}
    position = -inf
    for at, item in enumerate(originals):  # one that states nothing stays behind its neighbour
        own = getattr(item.progress, counter)
        position = position if own is None else own
        positions[item.save.place] = position, at, 0
    for item in (item for item in placed if item.may_be_copy):
        own = getattr(item.progress, counter)
        twins = [
            other
            for other in originals
            if (
                item.sample and other.sample == item.sample
                if own is None
                else getattr(other.progress, counter) == own
            )
        ]
        positions[item.save.place] = (
            (*positions[twins[-1].save.place][:2], 1)
            if twins
            else (inf if own is None else own, len(placed), 0)
        )
    return sorted(placed, key=lambda item: positions[item.save.place])
