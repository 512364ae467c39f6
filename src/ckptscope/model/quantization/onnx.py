"""ONNX: integers that a node dequantizes, as in QDQ, and ONNX Runtime's MatMulNBits."""

import re
from collections.abc import Callable, Mapping
from functools import partial

from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, transpose_step
from ckptscope.core.tensors import Parameter, QuantizedInput, Recovered, Role, Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import (
    QuantContext,
    grouping_of,
    positive,
    refusing,
    scaled,
    scaled_by_index,
    wrong_shape,
)

_SUFFIX = re.compile(r"(_DQ)?(_quantized|_Q\d+|_Bnb4)$")
_WITH_OWN_LAYOUT = ("MatMulBnb4", "GatherBlockQuantized", "DynamicQuantizeLSTM")


def recognise(packed: Tensor, context: QuantContext) -> Quantized | None:
    graph = packed.graph
    if graph is None or (graph.anonymous and not graph.recovered and packed.role is Role.PLUMBING):
        return None
    name = _SUFFIX.sub("", packed.name)
    name = packed.name if name in context.tensors else name
    node = graph.quantization or QuantizedInput("", None, None, None, ())
    scale = _first(context, node.scale, f"{name}_scale", f"{packed.name}_scale")
    zero_point = _first(context, node.zero_point, f"{name}_zero_point", f"{packed.name}_zero_point")
    is_computed = node.zero_point is not None and node.zero_point not in context.tensors
    if (
        scale is None
        or is_computed
        or not (graph.quantization or packed.name.endswith("_quantized"))
    ):
        return None  # an activation's, or the graph computes it: then these are just its inputs
    attributes = {key: value for key, value in node.attributes if isinstance(value, int)}
    indexes = _first(context, node.group_index)
    bits, parameters = attributes.get("bits", int(packed.dtype.bits)), packed.elements
    decoder: Callable[[], Tensor]
    if node.op in ("MatMulNBits", "MatMulBnb4"):
        bits, parameters = (
            attributes.get("bits", 4),
            max(0, attributes.get("K", 0) * attributes.get("N", 0)),
        )
    if scheme := next((use.op for use in graph.uses if use.op in _WITH_OWN_LAYOUT), ""):
        grouping, decoder = None, refusing(f"ONNX Runtime's {scheme}")
        parameters *= (
            2 if node.op == "GatherBlockQuantized" and bits == 4 and packed.dtype == "uint8" else 1
        )
    elif node.op == "MatMulNBits":
        scheme, grouping = "MatMulNBits", f"group size {attributes.get('block_size')}"
        decoder = partial(_n_bits, packed, scale, zero_point, indexes, attributes)
    else:
        block = _block(packed.shape, scale, node.op, attributes)
        scheme, grouping = packed.dtype.name, grouping_of(block, packed.shape)
        decoder = partial(scaled, packed, scale, block, zero_point or 0)

    def with_names() -> Tensor:
        tensor = decoder()
        turned = transpose_step(tensor.shape) if node.op == "MatMulNBits" else None
        recovered = tuple(_as_floats(item, turned) for item in graph.recovered)
        return tensor._replace(graph=graph._replace(recovered=recovered, quantization=None))

    companions = tuple(filter(None, (scale, zero_point, indexes)))
    return Quantized(
        name, scheme, bits, grouping, packed, companions, (scale,), parameters or None, with_names
    )


def _first(context: QuantContext, *names: str | None) -> Tensor | None:
    return next((context.tensors[name] for name in names if name and name in context.tensors), None)


def _as_floats(item: Recovered, turned: Step | None) -> Recovered:
    parameters = tuple(
        Parameter(_SUFFIX.sub("", name), turned or step) for name, step in item.parameters
    )
    return item._replace(name=_SUFFIX.sub("", item.name), parameters=parameters)


def _block(shape: Shape, scale: Tensor, op: str, attributes: Mapping[str, int]) -> Shape:
    """Unless stated, scales go by output: a product's last axis, a convolution's first."""
    if scale.elements == 1 or not shape:
        return shape
    if op == "DequantizeLinear":
        axis = attributes.get("axis", 1) % len(shape)
    elif op == "QGemm":
        axis = 0 if attributes.get("transB") else 1
    else:
        axis = (
            len(shape) - 1
            if "MatMul" in op or (len(shape) == 2 and shape[1:] == scale.shape)
            else 0
        )
    if size := positive(attributes.get("block_size")):
        return tuple(size if at == axis else 1 for at in range(len(shape)))
    return tuple(1 if at == axis else size for at, size in enumerate(shape))


def _n_bits(
    packed: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    indexes: Tensor | None,
    attributes: Mapping[str, int],
) -> Tensor:
    """In the layout that the MatMul had, inputs × outputs, though it is stored the other way."""
    inputs, outputs, size = (attributes.get(key, 0) for key in ("K", "N", "block_size"))
    bits = attributes.get("bits", 4)
    if (
        min(inputs, outputs, size) < 1
        or bits not in (2, 4, 8)
        or packed.dtype != "uint8"
        or attributes.get("weight_prepacked")
    ):
        return refusing("this form of MatMulNBits")()
    groups = -(-inputs // size)

    def by_output(part: Tensor, columns: int) -> Tensor:
        if part.elements != outputs * columns:
            raise wrong_shape(part, shape_text((outputs, columns)))
        return derive.reshaped(part, outputs, columns)

    zero_point: Tensor | float = 1 << bits - 1
    if zeros and zeros.dtype == "uint8":
        zero_point = derive.unpacked(by_output(zeros, -(-groups * bits // 8)), bits, groups)
    elif zeros:
        zero_point = by_output(zeros, groups)
    codes = derive.unpacked(by_output(packed, -(-groups * size * bits // 8)), bits, inputs)
    if indexes:
        return derive.transposed(
            scaled_by_index(codes, by_output(scale, groups), indexes, size, zero_point)
        )
    return derive.transposed(scaled(codes, by_output(scale, groups), (1, size), zero_point))
