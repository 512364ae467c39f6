"""Finds weight norms, which store a weight as a length and a direction, and fuses the two."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.model import derive
from ckptscope.model.weights import Baseline, Weight

_ENDINGS_OF_LENGTHS = ("_g", "original0")
_ENDINGS_OF_DIRECTIONS = ("_v", "original1")
# torch's two spellings: a direction's name, and from that the length's and the fused weight's.
_SPELLINGS = (
    (re.compile(r"(.*(?:weight|bias)\w*)_v", re.S), r"\1_g", r"\1"),
    (
        re.compile(r"(|.*\.)parametrizations\.(\w+)\.original1", re.S),
        r"\1parametrizations.\2.original0",
        r"\1\2",
    ),
)
_ROUNDINGS = 4  # how often another program may have rounded the factor that it fused in


@dataclass(frozen=True)
class WeightNorm:
    """A weight that is stored as `length * direction / |direction|`, which torch calls g and v."""

    name: str
    length: Weight
    direction: Weight

    def fused(self) -> Weight:
        """Return the weight that the two stand for."""
        length, direction = self.length.values, self.direction.values
        # The length's one long axis is the norm's dimension. A norm of the whole has none.
        axes = _long_axes(self.length.shape)
        if axes:
            axis, slices = axes[0], direction
        else:
            axis, slices = 0, derive.reshaped(direction, 1, direction.elements)

        lengths = derive.reshaped(length, length.elements)
        factors = derive.combined(lengths, Operation.DIVIDE, derive.norms(slices, axis))
        scaled = derive.along(slices, Operation.MULTIPLY, factors, axis)
        values = derive.reshaped(scaled, *self.direction.shape)

        step = Step(StepKind.FUSE_WEIGHT_NORM, "weight norm")
        fused = self.direction.recomputed(values, step, Baseline(direction, _ROUNDINGS))
        return fused.renamed(self.name)


def is_part_of_weight_norm(name: str) -> bool:
    """Return whether a name ends as that of a length or a direction does."""
    return name.endswith(_ENDINGS_OF_LENGTHS + _ENDINGS_OF_DIRECTIONS)


def find_weight_norms(weights: Mapping[str, Weight]) -> Iterator[WeightNorm]:
    """Yield the weight norms among some weights, except any whose fused name is taken."""
    for name, direction in weights.items():
        if not (name.endswith(_ENDINGS_OF_DIRECTIONS) and direction.dtype.holds_reals):
            continue
        for pattern, length_template, fused_template in _SPELLINGS:
            found = pattern.fullmatch(name)
            if found is None:
                continue
            length = weights.get(found.expand(length_template))
            fused_name = found.expand(fused_template)
            if length and _fits(length.shape, direction.shape) and fused_name not in weights:
                yield WeightNorm(fused_name, length, direction)


def _fits(length: Shape, direction: Shape) -> bool:
    """Return whether a length has one value in all, or one for each slice along one axis."""
    axes = _long_axes(length)
    if len(axes) != 1:
        return not axes
    axis = axes[0]
    return axis < len(direction) and direction[axis] == length[axis]


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]
