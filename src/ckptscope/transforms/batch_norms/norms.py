"""Finds batch norms and the layers that their names point to, and computes a fusion of the two."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ckptscope.core.recipes import Function, Operation
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.weights import Baseline, Weight

_NORM_WORD = re.compile(r"batch_?norm(?:alization)?|normalization|norm|bn", re.I)
_LAYER_WORDS = ("conv", "convolution", "Conv", "c", "linear", "fc")
_LONGEST_INDEX = 9  # digits
_ROUNDINGS = 4  # how often another program may have rounded the factor that it fused in

Weights = Mapping[str, Weight]


@dataclass(frozen=True, eq=False)
class BatchNorm:
    """A batch norm's state. A norm that isn't affine has no gain and no shift."""

    module: str
    mean: Weight
    variance: Weight
    gain: Weight | None
    shift: Weight | None

    @property
    def channels(self) -> int:
        """The number of channels that it normalizes."""
        return self.variance.shape[0]

    @property
    def names(self) -> list[str]:
        """The names of all the state that such a module may have."""
        leaves = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
        return [f"{self.module}.{leaf}" for leaf in leaves]

    @property
    def family(self) -> str:
        """What its name shares with those of the same norm in other blocks."""
        return re.sub(r"\d+", "", self.module)

    @property
    def shift_or_mean(self) -> Weight:
        """The vector that a layer without a bias chiefly gets one from."""
        return self.shift or self.mean

    def fused_weight(self, weight: Weight, epsilon: float, axis: int = 0) -> Weight:
        """Return a layer's weight, whose outputs lie along `axis`, with the norm multiplied in."""
        values = derive.along(weight.values, Operation.MULTIPLY, self.factors(epsilon), axis)
        return weight.recomputed(values, _step(epsilon), Baseline(weight.values, _ROUNDINGS))

    def fused_bias(self, bias: Weight | None, epsilon: float, holder: Weight) -> Weight:
        """Return a layer's bias with the norm fused in.

        Args:
            bias: The layer's, if it has one.
            epsilon: The norm's.
            holder: The weight whose name, origin and dtype the result takes.
        """
        centred = derive.mapped(self.mean.values, Function.NEGATIVE)
        if bias:
            centred = derive.combined(centred, Operation.ADD, bias.values)
        values = derive.combined(centred, Operation.MULTIPLY, self.factors(epsilon))
        if self.shift:
            values = derive.combined(values, Operation.ADD, self.shift.values)
        baseline = Baseline(self.shift_or_mean.values, _ROUNDINGS)
        return holder.recomputed(values, _step(epsilon), baseline)

    def factors(self, epsilon: float) -> Tensor:
        """Return what the norm multiplies each channel by."""
        variance = derive.combined(self.variance.values, Operation.ADD, epsilon)
        deviation = derive.mapped(variance, Function.SQRT)
        gain = self.gain.values if self.gain else derive.constant(*[1.0] * self.channels)
        return derive.combined(gain, Operation.DIVIDE, deviation)


def find_batch_norms(weights: Weights) -> list[BatchNorm]:
    """Return the batch norms among some weights: the modules with running means and variances."""
    norms = []
    for name, variance in weights.items():
        if not name.endswith(".running_var") or len(variance.shape) != 1:
            continue
        module = name.removesuffix(".running_var")
        mean = weights.get(f"{module}.running_mean")
        gain = weights.get(f"{module}.weight")
        shift = weights.get(f"{module}.bias")
        shapes = {vector.shape for vector in (mean, gain, shift) if vector}
        if mean and shapes == {variance.shape}:
            norms.append(BatchNorm(module, mean, variance, gain, shift))
    return norms


def find_layers(weights: Weights, prefix: str = "") -> Iterator[str]:
    """Yield the modules under a prefix whose weight is a matrix or a kernel."""
    for name in weights:
        module = name.removesuffix(".weight")
        if module != name and name.startswith(prefix) and _is_layer(module, weights):
            yield module


def namesakes(norm: BatchNorm, weights: Weights) -> list[str]:
    """Return the layers that a norm's name says it follows: `conv1` for `bn1`, and `0` for `1`."""
    parent, dot, leaf = norm.module.rpartition(".")
    if leaf.isdecimal():  # it is in a Sequential, or in one of two lists such as `convs` and `bns`
        previous = int(leaf[:_LONGEST_INDEX]) - 1
        modules = [f"{parent}{dot}{previous}"]
        modules += [f"{other_list}.{leaf}" for other_list in _respelled(parent)]
    else:
        without_norm = _NORM_WORD.sub("", leaf).strip("_")  # `proj` for `proj_bn`
        modules = [*_respelled(norm.module), parent + dot + without_norm]
    return [module for module in dict.fromkeys(modules) if _is_layer(module, weights)]


def siblings(norm: BatchNorm, weights: Weights) -> Iterator[str]:
    """Yield the layers anywhere in the module that holds a norm."""
    parent, dot, _ = norm.module.rpartition(".")
    return find_layers(weights, parent + dot)


def _is_layer(module: str, weights: Weights) -> bool:
    weight = weights.get(f"{module}.weight")
    return weight is not None and len(weight.shape) > 1


def _respelled(module: str) -> list[str]:
    """Return a module's name with each word for a layer in place of its word for a norm."""
    parent, dot, leaf = module.rpartition(".")
    return [parent + dot + _NORM_WORD.sub(word, leaf) for word in _LAYER_WORDS]


def _step(epsilon: float) -> Step:
    return Step(StepKind.FUSE_BATCH_NORM, "batch norm", epsilon=epsilon)
