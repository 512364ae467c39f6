"""Weight norms and batch norms, and the weights that folding them away gives."""

import re
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

from ckptscope.core.recipes import Function, Operation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive

USUAL_EPSILON = 1e-5  # torch's default
OTHER_USUAL_EPSILON = 1e-3  # TensorFlow's, which the models that were ported from it keep
# A weight norm's direction, and from that the names of its length and of the folded weight.
_WEIGHT_NORMS = (
    (re.compile(r"(.*(?:weight|bias)\w*)_v", re.S), r"\1_g", r"\1"),
    (
        re.compile(r"(|.*\.)parametrizations\.(\w+)\.original1", re.S),
        r"\1parametrizations.\2.original0",
        r"\1\2",
    ),
)
_NORM_WORD = re.compile(r"batch_?norm(?:alization)?|normalization|norm|bn", re.I)
_CONVOLUTION_WORDS = ("conv", "convolution", "Conv", "c", "linear", "fc")
_TRANSPOSED = re.compile(r"deconv|conv_?t|transpose|upconv|upsampl", re.I)
_STATE = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")

Tensors = Mapping[str, Tensor]


class WeightNorm(NamedTuple):
    name: str  # of the folded weight
    length: str  # g
    direction: str  # v

    def folded(self, tensors: Tensors) -> Tensor:
        """The length's one long axis is the norm's dimension. A whole norm has none."""
        length, direction = tensors[self.length], tensors[self.direction]
        axis = next((at for at, size in enumerate(length.value_shape) if size > 1), None)
        rows = derive.reshaped(direction, 1, direction.elements) if axis is None else direction
        factor = derive.combined(
            derive.reshaped(length, length.elements),
            Operation.DIVIDE,
            derive.norms(rows, axis or 0),
        )
        return derive.reshaped(
            derive.along(rows, Operation.MULTIPLY, factor, axis or 0), *direction.value_shape
        )


class BatchNorm(NamedTuple):
    module: str
    channels: int

    def names(self, tensors: Container[str]) -> list[str]:
        return [name for leaf in _STATE if (name := f"{self.module}.{leaf}") in tensors]

    def folded_weight(
        self, weight: Tensor, tensors: Tensors, epsilon: float, axis: int = 0
    ) -> Tensor:
        return derive.along(weight, Operation.MULTIPLY, self._factor(tensors, epsilon), axis)

    def folded_bias(self, bias: Tensor | None, tensors: Tensors, epsilon: float) -> Tensor:
        centred = derive.mapped(tensors[f"{self.module}.running_mean"], Function.NEGATIVE)
        centred = derive.combined(centred, Operation.ADD, bias) if bias else centred
        scaled = derive.combined(centred, Operation.MULTIPLY, self._factor(tensors, epsilon))
        shift = tensors.get(f"{self.module}.bias")
        return derive.combined(scaled, Operation.ADD, shift) if shift else scaled

    def _factor(self, tensors: Tensors, epsilon: float) -> Tensor:
        variance = derive.combined(tensors[f"{self.module}.running_var"], Operation.ADD, epsilon)
        gain = tensors.get(f"{self.module}.weight") or derive.constant(*[1.0] * self.channels)
        return derive.combined(gain, Operation.DIVIDE, derive.mapped(variance, Function.SQRT))


def weight_norms(tensors: Tensors) -> Iterator[WeightNorm]:
    for name, direction in tensors.items():
        for pattern, length_name, folded_name in (
            _WEIGHT_NORMS if name.endswith(("_v", "original1")) else ()
        ):
            if (found := pattern.fullmatch(name)) and (
                length := tensors.get(found.expand(length_name))
            ):
                long_axes = [(at, size) for at, size in enumerate(length.value_shape) if size != 1]
                fits = len(long_axes) <= 1 and all(
                    direction.value_shape[at : at + 1] == (size,) for at, size in long_axes
                )
                if (
                    fits
                    and direction.dtype.holds_reals
                    and found.expand(folded_name) not in tensors
                ):
                    yield WeightNorm(found.expand(folded_name), found.expand(length_name), name)


def batch_norms(tensors: Tensors) -> Iterator[BatchNorm]:
    for name, variance in tensors.items():
        if name.endswith(".running_var") and len(variance.shape) == 1:
            norm = BatchNorm(name.removesuffix(".running_var"), variance.elements)
            vectors = [name for name in norm.names(tensors) if not name.endswith("tracked")]
            if f"{norm.module}.running_mean" in vectors and all(
                tensors[name].shape == variance.shape for name in vectors
            ):
                yield norm


def namesakes(norm: BatchNorm, tensors: Tensors) -> list[str]:
    """The layers that its name suggests it follows: `conv1` for `bn1`, and `0` for `1`."""
    parent, dot, leaf = norm.module.rpartition(".")
    if leaf.isdecimal():  # of a Sequential, or of one of two lists such as `convs` and `bns`
        lists = (f"{name}.{leaf}" for name in _respelled(parent))
        modules = [f"{parent}{dot}{int(leaf[:9]) - 1}", *lists]
    else:
        modules = [*_respelled(norm.module), parent + dot + _NORM_WORD.sub("", leaf).strip("_")]
    return [
        module
        for module in dict.fromkeys(modules)
        if (weight := tensors.get(f"{module}.weight")) and len(weight.shape) > 1
    ]


def _respelled(module: str) -> list[str]:
    parent, dot, leaf = module.rpartition(".")
    return [parent + dot + _NORM_WORD.sub(word, leaf) for word in _CONVOLUTION_WORDS]


def foldable(tensors: Tensors, is_in_order: bool) -> dict[BatchNorm, str | None]:
    """Each batch norm, and the layer that it follows. None where names and shapes leave doubt.

    A pre-activation network has `bn1` before `conv1`. That shows where the channels differ, or in
    the order of a file that keeps it, and then none of its norms is trusted.
    """
    positions = {name: at for at, name in enumerate(tensors)}
    found = {norm: namesakes(norm, tensors) for norm in batch_norms(tensors)}

    def follows(norm: BatchNorm, layer: str) -> bool:
        is_later = positions[f"{norm.module}.running_var"] > positions[f"{layer}.weight"]
        return tensors[f"{layer}.weight"].shape[0] == norm.channels and (
            is_later or not is_in_order
        )

    transposed = {norm for norm, layers in found.items() if any(map(is_named_transposed, layers))}
    misfits = {
        norm
        for norm, layers in found.items()
        if norm not in transposed and layers and not follows(norm, layers[0])
    }
    doubted = {_family(norm) for norm in misfits}
    return {
        norm: layers[0]
        if len(layers) == 1 and norm not in transposed and _family(norm) not in doubted
        else None
        for norm, layers in found.items()
    }


def is_named_transposed(layer: str) -> bool:
    return _TRANSPOSED.search(layer) is not None


def _family(norm: BatchNorm) -> str:
    return re.sub(r"\d+", "", norm.module)
