"""The things that a diff pairs: whole tensors, or parts of stacked and fused ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.dtypes import FLOAT32
from ckptscope.model.layout import Rearrangement, Shape
from ckptscope.model.tensors import Parameter, Tensor
from ckptscope.values.decode import open_values
from ckptscope.values.lazy import Mapped, Values
from ckptscope.values.numbers import Array, to_numbers
from ckptscope.values.store import Store


class Arithmetic(NamedTuple):
    """A change that a converter makes to each value, in float32."""

    label: str
    apply: Callable[[Array], Array]
    slack: float = 0  # the relative error by which two libraries' results may differ


class Operand(NamedTuple):
    key: str  # the name to pair by: a recovered one, else the stored one
    tensor: Tensor
    store: Store
    steps: tuple[Rearrangement | Arithmetic, ...] = ()

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def shape(self) -> Shape:
        shapes = [step.shape for step in self.steps if isinstance(step, Rearrangement)]
        return shapes[-1] if shapes else self.tensor.value_shape

    @property
    def is_anonymous(self) -> bool:
        return bool(self.tensor.graph and self.tensor.graph.anonymous and self.key == self.name)

    def then(self, step: Rearrangement | Arithmetic) -> "Operand":
        return self._replace(steps=(*self.steps, step))

    def open(self) -> Values:
        values = open_values(self.tensor, self.store)
        for step in self.steps:
            values = (
                values.rearranged(step)
                if isinstance(step, Rearrangement)
                else _applied(values, step)
            )
        return values


def _applied(values: Values, step: Arithmetic) -> Values:
    def change(bits: Array, position: int) -> Array:
        with np.errstate(all="ignore"):
            return step.apply(to_numbers(bits, values.dtype).astype(np.float32))

    return Mapped(values, FLOAT32, change)


class Match(NamedTuple):
    a: Operand
    b: Operand
    how: tuple[str, ...] = ()  # what was done to the names

    @property
    def transforms(self) -> list[str]:
        return [*self.how, *(step.label for step in (*self.a.steps, *self.b.steps) if step.label)]

    def flipped(self) -> "Match":
        return Match(self.b, self.a, self.how)


def operands_of(checkpoint: Checkpoint) -> dict[str, Operand]:
    operands: dict[str, Operand] = {}
    for tensor in (part for whole in checkpoint.manifest.tensors for part in whole.unwrapped()):
        recovered = tensor.graph.recovered if tensor.graph else ()
        parameters = [parameter for item in recovered for parameter in item.parameters]
        for name, rearrangement in parameters or [Parameter(tensor.name)]:
            key = tensor.name if name in operands else name
            operands[key] = Operand(
                key, tensor, checkpoint.store, (rearrangement,) if rearrangement else ()
            )
    return operands
