"""Defines `Weight`: a name, lazy values, the stored tensor behind them, and the steps between."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.recipes import Unknowable
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Derived, Role, Tensor, Wrapped
from ckptscope.model import derive
from ckptscope.model.quantization.records import Quantization, Quantized


@dataclass(frozen=True)
class Baseline:
    """The values that a merged or fused weight was computed from.

    A stored copy of such a weight can't be exact, and its baseline says how far off it may be.
    """

    values: Tensor
    roundings: int = 0  # of the factors that it was multiplied by


@dataclass(frozen=True, eq=False, slots=True)
class Weight:
    """One of a model's parameters or buffers. No value is read until it is asked for.

    Attributes:
        name: Its name in the model, which need not be the stored one.
        values: A stored tensor, or one that is computed from stored tensors.
        stored: The tensor that the manifest lists for it; the first, if it was made of several.
        role: As stored; but any part of a quantized weight that isn't decoded is QUANTIZATION.
        steps: What was done to it, in order.
        quantized: The scheme and the scales that it was decoded with.
        component: Its graph or its part of a pipeline, where the name lacks that.
        name_doubt: Why the name may be wrong.
        is_named_by_map: Whether a name map gave it its name.
        baseline: What it was computed from, if it was merged or fused.
        original_dtype: The float type that it had before that, and is written in.
        before_layout: The weight as it was before the last steps that `rearranged` added.
    """

    name: str
    values: Tensor
    stored: Tensor
    role: Role
    steps: tuple[Step, ...] = ()
    quantized: Quantized | None = None
    component: str = ""
    name_doubt: str = ""
    is_named_by_map: bool = False
    baseline: Baseline | None = None
    original_dtype: DType | None = None
    before_layout: "Weight | None" = None

    @classmethod
    def of(cls, tensor: Tensor) -> "Weight":
        """Return the weight that is this very tensor."""
        return cls(tensor.name, tensor, tensor, tensor.role)

    @property
    def shape(self) -> Shape:
        """The shape of its values."""
        return self.values.value_shape

    @property
    def dtype(self) -> DType:
        """The type of its values. One of ggml's block types stays that when it is rearranged."""
        return self.without_layout_steps().values.dtype

    @property
    def tensor(self) -> Tensor:
        """Its values, under its name."""
        if self.values.name == self.name:
            return self.values
        return self.values._replace(name=self.name)

    @property
    def scheme(self) -> str | None:
        """The quantization scheme that it was decoded from."""
        return self.quantized.label if self.quantized else None

    @property
    def undecodable(self) -> str | None:
        """Why a quantized weight can't be decoded, if it can't."""
        assembly = self.without_layout_steps().values.assembly
        if self.quantized is None or not isinstance(assembly, Derived):
            return None
        return assembly.recipe.reason if isinstance(assembly.recipe, Unknowable) else None

    @property
    def is_in_graph(self) -> bool:
        """Whether it is stored in a graph, whose exporter may have renamed or transposed it."""
        return self.stored.graph is not None

    @property
    def original_name(self) -> str:
        """The first stored name of its values, which all the weights that are tied to it share."""
        return self.stored.alias_of or self.stored.name

    @property
    def is_anonymous(self) -> bool:
        """Whether an exporter made its name up, and no better one was recovered."""
        if not self.stored.is_anonymous:
            return False
        return self.name == self.stored.name or self.stored.recovered_name is None

    @property
    def layout_steps(self) -> tuple[Step, ...]:
        """The steps at the end that `rearranged` added."""
        return self.steps[len(self.without_layout_steps().steps) :]

    @property
    def name_evidence(self) -> str:
        """What gave it its name; empty if it was never renamed."""
        renames = [step.detail for step in self.steps if step.kind is StepKind.RENAME]
        return renames[-1] if renames else ""

    def has_step(self, kind: StepKind) -> bool:
        """Return whether a step of this kind was taken."""
        return any(step.kind is kind for step in self.steps)

    def renamed(self, name: str, evidence: str = "", doubt: str = "") -> "Weight":
        """Return it under another name. With `evidence` for that name, this counts as a step."""
        if evidence:
            steps = (*self.steps, Step(StepKind.RENAME, evidence))
            return replace(self, name=name, steps=steps, name_doubt=doubt, before_layout=None)
        if self.before_layout is None:
            return replace(self, name=name)
        return replace(self, name=name, before_layout=self.before_layout.renamed(name))

    def renamed_by_map(self, name: str) -> "Weight":
        """Return it under the name that a name map gives it."""
        return replace(self.renamed(name, "the name map"), is_named_by_map=True)

    def rearranged(self, *steps: Step) -> "Weight":
        """Return it after an exporter's or a converter's steps, which can be taken back."""
        if not steps:
            return self
        values, baseline = self.values, self.baseline
        for step in steps:
            values = derive.applied(values, step)
            if baseline:
                baseline = replace(baseline, values=derive.applied(baseline.values, step))
        return replace(
            self,
            values=values,
            steps=(*self.steps, *steps),
            baseline=baseline,
            before_layout=self.without_layout_steps(),
        )

    def without_layout_steps(self) -> "Weight":
        """Return it as it was before its `layout_steps`."""
        return self.before_layout or self

    def with_values(self, values: Tensor, *steps: Step) -> "Weight":
        """Return it with the values that these steps made of its own."""
        steps = (*self.steps, *steps)
        return replace(self, values=values, steps=steps, baseline=None, before_layout=None)

    def recomputed(self, values: Tensor, step: Step, baseline: Baseline | None = None) -> "Weight":
        """Return it with values that were computed in float32, as by a merge or a fusion."""
        original_dtype = self.original_dtype
        if original_dtype is None and self.dtype.kind is Kind.FLOAT:
            original_dtype = self.dtype
        changed = self.with_values(values, step)
        return replace(changed, baseline=baseline, original_dtype=original_dtype)

    def unwrapped(self) -> "list[Weight]":
        """Return itself; or the parts of a tensor subclass, whose values only its class knows."""
        if not isinstance(self.values.assembly, Wrapped):
            return [self]
        parts = self.values.unwrapped()
        return [Weight(part.name, part, part, Role.QUANTIZATION) for part in parts]


def weights_among(
    tensors: Iterable[Tensor],
    prefix: str,
    quantization: Quantization,
    decoded: Collection[Quantized],
) -> list[Weight]:
    """Return the weights that some stored tensors make.

    Args:
        tensors: A selection of a checkpoint's.
        prefix: What turns their names into whole paths, by which `quantization` knows them.
        quantization: The checkpoint's.
        decoded: The quantized weights to give as floats. Each takes the place of its codes and
            scales. Any other is given as its parts, with the role QUANTIZATION.
    """
    by_codes = {quantized.packed.name: quantized for quantized in decoded}
    consumed = {part.name for quantized in decoded for part in quantized.weight_companions}
    parts = quantization.state.union(quantized.packed.name for quantized in quantization.weights)

    weights = []
    for tensor in tensors:
        path = prefix + tensor.name
        if path in by_codes:
            weights.append(_dequantized(tensor, by_codes[path], prefix))
        elif path not in consumed:
            role = Role.QUANTIZATION if path in parts else tensor.role
            weights.append(Weight(tensor.name, tensor, tensor, role))
    return weights


def float_weights(
    tensors: Iterable[Tensor], prefix: str, quantization: Quantization
) -> list[Weight]:
    """Return the weights of the model as if it had never been quantized, with no scale left."""
    weights = weights_among(tensors, prefix, quantization, quantization.weights)
    return [
        weight
        for weight in weights
        if weight.quantized or prefix + weight.name not in quantization.state
    ]


def dequantize_step(scheme: str) -> Step:
    """Return the step that decodes the values of a scheme, or of a quantized dtype."""
    return Step(StepKind.DEQUANTIZE, f"from {scheme}")


def _dequantized(codes: Tensor, quantized: Quantized, prefix: str) -> Weight:
    values = quantized.decoded()
    if codes.graph:  # the names that were recovered for the codes don't hold for the floats
        codes = codes._replace(graph=values.graph or codes.graph._replace(recovered=()))
    step = dequantize_step(quantized.label)
    name = quantized.name.removeprefix(prefix)
    return Weight(name, values, codes, Role.WEIGHT, (step,), quantized)
