"""Lets a weight norm pair with the weight that the other side has fused it into."""

from collections.abc import Iterator
from contextlib import contextmanager

from ckptscope.compare.pairing import Direction, Pairing, Side
from ckptscope.model.weights import Weight
from ckptscope.transforms.weight_norms import WeightNorm, find_weight_norms, is_part_of_weight_norm

_LEVELS_COMPARED = 4  # at the end of a name, which a prefix leaves as they are


@contextmanager
def weight_norms_fused(pairing: Pairing) -> Iterator[None]:
    """Replace each weight norm that the other side lacks with its fused weight, within the block.

    One that is still unpaired afterwards goes back to its two parts.
    """
    found = [(way.own, norm) for way in pairing.directions() for norm in _lacked_by_other(way)]
    for side, norm in found:
        del side.unpaired[norm.length.name], side.unpaired[norm.direction.name]
        side.unpaired[norm.name] = norm.fused()
    yield
    for side, norm in found:
        if side.unpaired.pop(norm.name, None):
            side.unpaired[norm.length.name] = norm.length
            side.unpaired[norm.direction.name] = norm.direction


def _lacked_by_other(direction: Direction) -> list[WeightNorm]:
    theirs = _parts_of_norms(direction.other)
    their_endings = {
        tuple(name.split(".")[-count:])
        for name in theirs
        for count in range(1, _LEVELS_COMPARED + 1)
    }
    lacked = []
    for norm in find_weight_norms(_parts_of_norms(direction.own)):
        levels = norm.direction.name.split(".")
        ends_alike = tuple(levels[-_LEVELS_COMPARED:]) in their_endings
        has_shorter_name = any(".".join(levels[start:]) in theirs for start in range(len(levels)))
        if not (ends_alike or has_shorter_name or norm.name in direction.own.unpaired):
            lacked.append(norm)
    return lacked


def _parts_of_norms(side: Side) -> dict[str, Weight]:
    return {name: weight for name, weight in side.unpaired.items() if is_part_of_weight_norm(name)}
