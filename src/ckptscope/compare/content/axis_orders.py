"""The permutations and squeezes, as steps of a name map, that could turn one shape into another."""

from collections.abc import Iterator, Sequence
from itertools import islice

from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.model.weights import Weight
from ckptscope.userfiles.map_steps import apply_step

_MOST_ORDERS = 720  # as for six axes of one length

Steps = tuple[Step, ...]


def extent_of(shape: Shape) -> Shape:
    """Return what no permutation and no squeeze changes: the sorted lengths other than 1."""
    return tuple(sorted(size for size in shape if size != 1))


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


def values_after(tensor: Tensor, steps: Steps) -> Tensor:
    """Return a tensor after steps that each give one tensor."""
    for step in steps:
        (tensor,) = apply_step(step, [tensor], 1)
    return tensor


def weight_after(weight: Weight, steps: Steps) -> Weight:
    """Return a weight after steps that each give one tensor."""
    if not steps:
        return weight
    return weight.with_values(values_after(weight.values, steps), *steps)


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
