"""The things that a diff pairs: whole tensors, parts of stacked ones, and dequantized weights."""

from collections.abc import Container
from functools import reduce
from typing import NamedTuple

from ckptscope.compare.transforms import Naming, Transform
from ckptscope.core.dtypes import DType
from ckptscope.core.recipes import Unknowable
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step
from ckptscope.core.tensors import Derived, Parameter, Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model import derive
from ckptscope.userfiles.renames import Link


class Origin(NamedTuple):
    """What a merged or folded weight was computed from."""

    values: Tensor
    roundings: int = 0  # of the factors that it was multiplied by


class Operand(NamedTuple):
    key: str  # the name to pair by: a recovered or a float one, else the stored one
    tensor: Tensor  # as it is listed
    steps: tuple[Step, ...] = ()
    derived: Tensor | None = None  # stands for the tensor's values, before the steps
    how: tuple[Transform, ...] = ()  # what made those
    scheme: str | None = None  # by which it is quantized, where that takes several tensors
    origin: Origin | None = None  # where the values were computed, and so may be rounded
    link: Link | None = None  # the line of a map that gives this operand

    @property
    def name(self) -> str:
        return self.tensor.name

    @property
    def dtype(self) -> DType:
        return (self.derived or self.tensor).dtype

    @property
    def values(self) -> Tensor:
        return reduce(derive.applied, self.steps, self.derived or self.tensor)

    @property
    def shape(self) -> Shape:
        shapes = [step.rearrangement.shape for step in self.steps if step.rearrangement]
        return shapes[-1] if shapes else (self.derived or self.tensor).value_shape

    @property
    def is_anonymous(self) -> bool:
        graph = self.tensor.graph
        return bool(graph and graph.anonymous and (self.key == self.name or not graph.recovered))

    @property
    def undecodable(self) -> str | None:
        """Why a quantized weight can't be decoded."""
        match self.derived and self.derived.assembly:
            case Derived(Unknowable(reason)):
                return reason
        return None

    def then(self, *steps: Step) -> "Operand":
        return self._replace(steps=(*self.steps, *steps))

    def becoming(self, values: Tensor, *how: Transform) -> "Operand":
        """With other values, which were derived from its own."""
        return self._replace(
            steps=(),
            derived=values,
            how=(*self.how, *(step.kind for step in self.steps), *how),
            origin=None,
        )

    def computed(self, values: Tensor, origin: Origin | None, how: Transform) -> "Operand":
        return self.becoming(values, how)._replace(origin=origin)


class Match(NamedTuple):
    a: Operand
    b: Operand
    how: tuple[Transform, ...] = ()  # what was done to the names

    @property
    def transforms(self) -> list[Transform]:
        """Steps that both sides take alike change nothing between them."""
        steps = () if self.a.steps == self.b.steps else (*self.a.steps, *self.b.steps)
        return [
            *dict.fromkeys((*self.how, *self.a.how, *self.b.how)),
            *(step.kind for step in steps),
        ]

    def flipped(self) -> "Match":
        return Match(self.b, self.a, self.how)


def operands_of(checkpoint: Checkpoint, as_stored: Container[str] = ()) -> dict[str, Operand]:
    """A quantized weight is one operand, unless `as_stored` has the name of its packed tensor."""
    prefix = checkpoint.prefix
    quantized = {
        name: weight
        for weight in checkpoint.quantized
        if (name := weight.packed.name.removeprefix(prefix)) not in as_stored
    }
    consumed = {part.name for weight in quantized.values() for part in weight.weight_companions}
    operands: dict[str, Operand] = {}
    for tensor in (part for whole in checkpoint.manifest.tensors for part in whole.unwrapped()):
        whole = Operand(tensor.name, tensor)
        if weight := quantized.get(tensor.name):
            decoded = weight.decoded()
            listed = tensor._replace(
                graph=decoded.graph or (tensor.graph and tensor.graph._replace(recovered=()))
            )
            whole = Operand(
                weight.name.removeprefix(prefix),
                listed,
                (),
                decoded,
                (Naming.DEQUANTIZE,),
                weight.label,
            )
        elif prefix + tensor.name in consumed:
            continue
        recovered = whole.tensor.graph.recovered if whole.tensor.graph else ()
        parameters = [parameter for item in recovered for parameter in item.parameters]
        for name, rearrangement in parameters or [Parameter(whole.key)]:
            key = tensor.name if name in operands else name
            operands[key] = whole._replace(key=key, steps=(rearrangement,) if rearrangement else ())
    return operands
