"""Names a Keras 3 layer's variables, which a file only numbers, by the layer's class."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from ckptscope.core.tensors import Role, Tensor


class LayerClass(NamedTuple):
    """The variables of some of Keras's layers, in the order in which they are saved.

    Attributes:
        names: A pattern for the classes' names in snake case.
        variables: Each one's name, and its number of axes where that is fixed.
        options: For each optional variable, the setting that turns it on.
    """

    names: str
    variables: Mapping[str, int | None]
    options: Mapping[str, str] = {}


_BIAS = {"bias": "use_bias"}
_AFFINE = {"gamma": "scale", "beta": "center"}
_CLASSES = (
    LayerClass(r"dense", {"kernel": None, "bias": None}, _BIAS),
    LayerClass(r"embedding", {"embeddings": 2}),
    LayerClass(
        r"separable_conv\dd", {"depthwise_kernel": None, "pointwise_kernel": None, "bias": 1}, _BIAS
    ),
    LayerClass(r"conv(\dd)?(_transpose)?", {"kernel": None, "bias": 1}, _BIAS),
    LayerClass(r"cell", {"kernel": None, "recurrent_kernel": None, "bias": None}, _BIAS),
    LayerClass(
        r"batch_?norm(alization)?|bn",
        {"gamma": 1, "beta": 1, "moving_mean": 1, "moving_variance": 1},
        _AFFINE,
    ),
    LayerClass(r"(layer|group)_?norm(alization)?", {"gamma": None, "beta": None}, _AFFINE),
    LayerClass(r"rms_?norm(alization)?", {"scale": None}),
    LayerClass(r"^normalization", {"mean": None, "variance": None, "count": 0}),
    LayerClass(r"p_re_lu", {"alpha": None}),
    LayerClass(r"^(additive_)?attention", {"scale": None}),
)
BUFFERS = frozenset({"moving_mean", "moving_variance", "mean", "variance", "count"})
# What follows a quantized layer's own variables: the first alone, or for int4 in groups all.
_QUANTIZATION = {
    "kernel": ["kernel_scale", "zero_point", "g_idx"],
    "embeddings": ["embeddings_scale", "embeddings_zero", "g_idx"],
}
_FLOAT8_STATE = (
    "inputs_scale", "inputs_amax_history", "kernel_scale", "kernel_amax_history",
    "outputs_grad_scale", "outputs_grad_amax_history",
)  # fmt: skip


def named_variables(
    variables: Sequence[Tensor], labels: Iterable[str], settings: Mapping[str, Any]
) -> list[Tensor] | None:
    """Return a layer's variables with their names and roles; None if its class isn't known.

    Args:
        variables: In the order of their numbers.
        labels: Strings that may end in its class's name, the most reliable first.
        settings: Its part of the config, if there is one.
    """
    for label in labels:
        for layer_class in _CLASSES:
            if re.search(rf"(^|_)({layer_class.names})(_?\d+)?$", label):
                if named := _named_as(layer_class, variables, settings):
                    return named
                break
    return None


def _named_as(
    layer_class: LayerClass, variables: Sequence[Tensor], settings: Mapping[str, Any]
) -> list[Tensor] | None:
    state = _quantization_state(layer_class, variables)
    own = variables[: len(variables) - len(state)]
    names = _own_names(layer_class, own, settings)
    if not names or not (state or own[0].dtype.holds_reals):
        return None
    roles = [Role.BUFFER if name in BUFFERS else Role.WEIGHT for name in names]
    roles += [Role.QUANTIZATION] * len(state)
    return [
        variable._replace(name=name, role=role)
        for variable, name, role in zip(variables, [*names, *state], roles, strict=True)
    ]


def _quantization_state(layer_class: LayerClass, variables: Sequence[Tensor]) -> Sequence[str]:
    """Return the names of the variables that follow a layer's own."""
    weight, *_ = layer_class.variables
    if weight in _QUANTIZATION and variables[0].dtype == "int8":
        state = _QUANTIZATION[weight]
        has_zero_point = len(variables) > len(state) and variables[-2].dtype == "int8"
        return state if has_zero_point else state[:1]
    if weight == "kernel" and len(variables) > len(_FLOAT8_STATE):
        return _FLOAT8_STATE
    return ()


def _own_names(
    layer_class: LayerClass, variables: Sequence[Tensor], settings: Mapping[str, Any]
) -> list[str] | None:
    """Return the names of a layer's variables. One whose name is ambiguous keeps its number."""
    fitting = [
        names
        for names in combinations(layer_class.variables, len(variables))
        if _may_have(layer_class, names, settings) and _have_axes(layer_class, names, variables)
    ]
    if not fitting:
        return None
    choices = map(set, zip(*fitting, strict=True))
    return [own.pop() if len(own) == 1 else str(number) for number, own in enumerate(choices)]


def _may_have(layer_class: LayerClass, names: Sequence[str], settings: Mapping[str, Any]) -> bool:
    """Return whether a layer with these settings may have just these variables."""
    if settings.get("rms_scaling") is True:  # which overrides a layer norm's other settings
        settings = {"scale": True, "center": False}
    for name in layer_class.variables:
        is_present = True
        if name in layer_class.options:
            is_present = settings.get(layer_class.options[name], name in names)
        if is_present != (name in names):
            return False
    return True


def _have_axes(layer_class: LayerClass, names: Sequence[str], variables: Sequence[Tensor]) -> bool:
    for name, variable in zip(names, variables, strict=True):
        axes = len(variable.shape)
        if layer_class.variables[name] not in (None, axes):
            return False
        if name.endswith("kernel") and axes < 2:
            return False
        if name == "bias" and axes and variable.shape[-1] not in _output_sizes(variables):
            return False
    return True


def _output_sizes(variables: Sequence[Tensor]) -> set[int]:
    """Return the sizes that a bias may end in, given the kernels before it."""
    sizes = set()
    for kernel in variables[:-1]:
        *_, inputs, outputs = (1, 1, *kernel.shape)
        # A transposed convolution's, a depthwise one's, and those of int4 in pairs.
        sizes |= {outputs, inputs, inputs * outputs, 2 * outputs, 2 * outputs - 1}
    return sizes
