"""The steps of a name map that could turn one shape into another."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import islice

from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.userfiles.map_steps import apply_step

_MOST_ORDERS = 720  # as for six axes of one length

Steps = tuple[Step, ...]


def extent_of(shape: Shape) -> Shape:
    """What no permutation and no squeeze changes."""
    return tuple(sorted(size for size in shape if size != 1))


def layouts(source: Shape, target: Shape) -> Iterator[Steps]:
    """Each way once, and the one that keeps the values' order first."""
    if extent_of(source) != extent_of(target):
        return
    dropped, added = (
        _last_ones(source, len(source) - len(target)),
        _last_ones(target, len(target) - len(source)),
    )
    before, after = (
        [size for at, size in enumerate(shape) if at not in ones]
        for shape, ones in ((source, dropped), (target, added))
    )
    squeezes = [Step(StepKind.SQUEEZE, numbers=(at,)) for at in reversed(dropped)]
    squeezes = [Step(StepKind.SQUEEZE)] if len(dropped) > 1 and 1 not in target else squeezes
    for axes in islice(_orders(before, after), _MOST_ORDERS):
        turn = Step(StepKind.TRANSPOSE) if axes == (1, 0) else Step(StepKind.PERMUTE, numbers=axes)
        yield (
            *squeezes,
            *([] if axes == tuple(sorted(axes)) else [turn]),
            *(Step(StepKind.UNSQUEEZE, numbers=(at,)) for at in added),
        )


def stepped(tensor: Tensor, steps: Steps) -> Tensor:
    return reduce(lambda tensor, step: apply_step(step, [tensor], 1)[0], steps, tensor)


def for_parts(each: Sequence[Steps]) -> Steps:
    """The steps of several parts, as those of one line."""
    if len(set(each)) == 1:
        return each[0]
    return tuple(step._replace(part=part) for part, steps in enumerate(each) for step in steps)


def _last_ones(shape: Shape, count: int) -> list[int]:
    return [at for at, size in enumerate(shape) if size == 1][-count:] if count > 0 else []


def _orders(source: Sequence[int], target: Sequence[int], taken: Shape = ()) -> Iterator[Shape]:
    """Axes of length 1 keep their order, since any other gives the same values."""
    if len(taken) == len(target):
        yield taken
        return
    size = target[len(taken)]
    free = [at for at in range(len(source)) if source[at] == size and at not in taken]
    for at in free[:1] if size == 1 else free:
        yield from _orders(source, target, (*taken, at))
