"""The permutations and reshapes, as steps of a name map, that could turn one shape into another."""

from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from math import prod

from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.model.weights import Weight
from ckptscope.userfiles.map_steps import apply_step, rearrangement_of

_MOST_ORDERS = 720  # as for six axes of one length

Steps = tuple[Step, ...]


def extent_of(shape: Shape) -> Shape:
    """Return what no permutation and no squeeze changes: the sorted lengths other than 1."""
    return tuple(sorted(squeezed(shape)))


def squeezed(shape: Shape) -> Shape:
    """Return a shape without its axes of length 1."""
    return tuple(size for size in shape if size != 1)


def ways_to_reshape(source: Shape, target: Shape) -> Iterator[Steps]:
    """Yield each way from one shape to the other, the one that keeps the values' order first."""
    if extent_of(source) != extent_of(target):
        return
    dropped = _last_ones(source, len(source) - len(target))
    added = _last_ones(target, len(target) - len(source))

    if len(dropped) > 1 and 1 not in target:
        squeezes = [Step(StepKind.SQUEEZE)]  # which drops them all
    else:
        squeezes = [Step(StepKind.SQUEEZE, numbers=(axis,)) for axis in reversed(dropped)]
    unsqueezes = [Step(StepKind.UNSQUEEZE, numbers=(axis,)) for axis in added]

    orders = _axis_orders(_without(source, dropped), _without(target, added))
    for axes in islice(orders, _MOST_ORDERS):
        yield (*squeezes, *_permuting(axes), *unsqueezes)


def ways_to_join_or_split(source: Shape, target: Shape) -> Iterator[Steps]:
    """Yield each way from one shape to the other that permutes axes, and joins or splits them."""
    if prod(source) != prod(target) or not (source and target):
        return
    for axes in islice(permutations(range(len(source))), _MOST_ORDERS):
        yield steps_for(source, axes, target)
    for axes in islice(permutations(range(len(target))), 1, _MOST_ORDERS):
        yield undone(steps_for(target, axes, source), target)


def values_after(tensor: Tensor, steps: Steps) -> Tensor:
    """Return a tensor after steps that give one tensor in the end."""
    tensors = [tensor]
    for step in steps:
        tensors = apply_step(step, tensors)
    (tensor,) = tensors
    return tensor


def weight_after(weight: Weight, steps: Steps) -> Weight:
    """Return a weight after steps that give one tensor in the end."""
    if not steps:
        return weight
    return weight.with_values(values_after(weight.values, steps), *steps)


def weight_laid_out(weight: Weight, steps: Steps) -> Weight:
    """Return a weight after steps that each only move its elements, and can be taken back."""
    for step in steps:
        moves = rearrangement_of(step, weight.shape)
        weight = weight.rearranged(step._replace(rearrangement=moves))
    return weight


def steps_for(source: Shape, axes: Shape, target: Shape) -> Steps:
    """Return the steps that permute a shape's axes, and then join or split them into a target."""
    if tuple(source[axis] for axis in axes) == target:
        return _permuting(axes)
    return (*_permuting(axes), Step(StepKind.RESHAPE, numbers=target))


def undone(steps: Steps, source: Shape) -> Steps:
    """Return the way back from what `steps_for` gave for a source."""
    axes = tuple(range(len(source)))
    for step in steps:
        if step.kind is not StepKind.RESHAPE:
            axes = step.numbers or (1, 0)
    back = _permuting(tuple(map(axes.index, range(len(axes)))))
    if steps and steps[-1].kind is StepKind.RESHAPE:
        return (Step(StepKind.RESHAPE, numbers=tuple(source[axis] for axis in axes)), *back)
    return back


def steps_of_parts(steps_by_part: Sequence[Steps]) -> Steps:
    """Return the steps of several parts, as those of one line of a map."""
    if len(set(steps_by_part)) == 1:
        return steps_by_part[0]
    numbered = enumerate(steps_by_part)
    return tuple(step._replace(part=part) for part, steps in numbered for step in steps)


def _last_ones(shape: Shape, count: int) -> list[int]:
    """Return the last `count` axes of length 1."""
    if count <= 0:
        return []
    return [axis for axis, size in enumerate(shape) if size == 1][-count:]


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _permuting(axes: Shape) -> Steps:
    if axes == tuple(sorted(axes)):
        return ()
    if axes == (1, 0):
        return (Step(StepKind.TRANSPOSE),)
    return (Step(StepKind.PERMUTE, numbers=axes),)


def _axis_orders(source: Shape, target: Shape, taken: Shape = ()) -> Iterator[Shape]:
    """Yield each order of the source's axes that starts with `taken` and gives the target."""
    if len(taken) == len(target):
        yield taken
        return
    size = target[len(taken)]
    free = [axis for axis, length in enumerate(source) if length == size and axis not in taken]
    if size == 1:  # any other order of these gives the same values
        free = free[:1]
    for axis in free:
        yield from _axis_orders(source, target, (*taken, axis))
