"""Weights that ONNX Runtime's quantizer split into integers, a scale and a zero point."""

import re
from collections.abc import Iterator, Mapping

from ckptscope.commands.diff.operands import Operand
from ckptscope.model.tensors import Affine, Tensor

_SUFFIXES = ("_quantized", "_scale", "_zero_point")
_RECURRENT = re.compile(r"weight_(ih|hh)_l\d+$")  # these keep a layout of the quantizer's own


def dequantized(
    operands: Mapping[str, Operand], stored: Mapping[str, Tensor]
) -> Iterator[tuple[Operand, list[str]]]:
    """Each such weight as floats under its own name, and the keys of its parts."""
    for key, integers in operands.items():
        name = key.removesuffix(_SUFFIXES[0])
        if name == key or not integers.tensor.graph or _RECURRENT.search(name):
            continue
        keys = [name + suffix for suffix in _SUFFIXES]
        scale, zero_point = (
            operands[part].tensor if part in operands else None for part in keys[1:]
        )
        zero_point = stored.get(integers.tensor.graph.zero_point or "", zero_point)
        # Signed weights are symmetric, so they need no zero point.
        if scale is None or (zero_point is None and integers.tensor.dtype != "int8"):
            continue
        # Scales go by output channel: a MatMul's last axis, and a convolution's first.
        shape = integers.tensor.shape
        axis = 1 if len(shape) == 2 and shape[1:] == scale.shape else 0
        if scale.elements == 1 or scale.shape == shape[axis : axis + 1]:
            tensor = integers.tensor._replace(assembly=Affine(scale, zero_point or 0.0, axis))
            yield integers._replace(key=name, tensor=tensor), keys
