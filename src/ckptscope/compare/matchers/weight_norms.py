"""Recognises weight norms that one side has multiplied into its weights."""

from collections.abc import Container, Iterator
from contextlib import contextmanager

from ckptscope.compare.matches import Origin
from ckptscope.compare.norms import WeightNorm, weight_norms
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.transforms import Naming

NORM_ROUNDINGS = 4  # a square root, a division and products


@contextmanager
def weight_norms_folded(pairing: Pairing) -> Iterator[None]:
    """While names are paired, a weight norm that the other side lacks stands as its weight."""
    sides = (pairing.left_a, pairing.left_b)
    tensors = [
        {
            key: operand.values
            for key, operand in side.items()
            if key.endswith(("_g", "_v", "original0", "original1"))
        }
        for side in sides
    ]
    unfolded = []
    for side, own, other in zip(sides, tensors, reversed(tensors), strict=True):
        theirs = {tuple(key.split(".")[-levels:]) for key in other for levels in range(1, 5)}
        for norm in weight_norms(own):
            if (
                tuple(norm.direction.split(".")[-4:]) not in theirs
                and norm.name not in side
                and not _ends_alike(norm, other)
            ):
                length, direction = side.pop(norm.length), side.pop(norm.direction)
                origin = Origin(direction.values, NORM_ROUNDINGS)
                side[norm.name] = direction.computed(
                    norm.folded(own), origin, Naming.WEIGHT_NORM
                )._replace(key=norm.name)
                unfolded.append((side, norm.name, length, direction))
    yield
    for side, name, *parts in unfolded:
        if side.pop(name, None):
            side.update({part.key: part for part in parts})


def _ends_alike(norm: WeightNorm, other: Container[str]) -> bool:
    """Whether the other side has it under a shorter prefix."""
    levels = norm.direction.split(".")
    return any(".".join(levels[start:]) in other for start in range(len(levels)))
