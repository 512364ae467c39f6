"""Decodes an ONNX graph's integer weights: those of QDQ, the integer operators and MatMulNBits."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from ckptscope.core.dtypes import Kind
from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.core.steps import Step, transpose_step
from ckptscope.core.tensors import GraphFacts, Parameter, QuantizedInput, Recovered, Role, Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.context import QuantContext, positive
from ckptscope.model.quantization.decoding import (
    block_text,
    ceil_div,
    group_text,
    middle_code,
    refusal,
    refusing,
    scaled,
    scaled_by_index,
    wrong_shape,
)
from ckptscope.model.quantization.records import Quantized, present

# What quantizers add to the name of a weight.
_SUFFIX = re.compile(r"(_DQ)?(_quantized|_Q\d+|_Bnb4)$")
_OPS_WITH_OWN_LAYOUT = ("MatMulBnb4", "GatherBlockQuantized", "DynamicQuantizeLSTM")
_NO_NODE = QuantizedInput("", None, None, None, ())


def find_weights(context: QuantContext) -> Iterator[Quantized]:
    """Yield each of a graph's tensors that holds codes and has a stored scale."""
    for tensor in context.tensors.values():
        graph = tensor.graph
        if graph and _may_be_weight(tensor, graph):
            weight = _recognise(tensor, graph, context)
            if weight:
                yield weight


def _may_be_weight(tensor: Tensor, graph: GraphFacts) -> bool:
    holds_codes = tensor.dtype.bits <= 8 or tensor.dtype.kind in (Kind.INT, Kind.UINT)
    if not holds_codes or tensor.role is Role.QUANTIZATION:
        return False
    if graph.anonymous and not graph.recovered and tensor.role is Role.PLUMBING:
        return False
    return graph.quantization is not None or tensor.name.endswith("_quantized")


def _recognise(packed: Tensor, graph: GraphFacts, context: QuantContext) -> Quantized | None:
    name = _SUFFIX.sub("", packed.name)
    if name in context.tensors:
        name = packed.name
    node = graph.quantization or _NO_NODE
    scale = _first(context, node.scale, f"{name}_scale", f"{packed.name}_scale")
    zero_point = _first(context, node.zero_point, f"{name}_zero_point", f"{packed.name}_zero_point")
    indexes = _first(context, node.group_index)
    is_zero_point_computed = node.zero_point is not None and node.zero_point not in context.tensors
    if scale is None or is_zero_point_computed:
        return None  # then these tensors are just inputs of what the graph computes

    attributes = {key: value for key, value in node.attributes if isinstance(value, int)}
    own_layout = next((use.op for use in graph.uses if use.op in _OPS_WITH_OWN_LAYOUT), None)
    decoder: Callable[[], Tensor]
    if own_layout:
        scheme = own_layout
        grouping = None
        decoder = refusing(f"ONNX Runtime's {own_layout}")
    elif node.op == "MatMulNBits":
        scheme = node.op
        grouping = group_text(attributes.get("block_size"))
        decoder = partial(_decode_n_bits, packed, scale, zero_point, indexes, attributes)
    else:
        block = _block(packed.shape, scale, node.op, attributes)
        scheme = packed.dtype.name
        grouping = block_text(block, packed.shape)
        decoder = partial(scaled, packed, scale, block, zero_point or 0)

    bits, parameters = _bits_and_count(packed, node.op, attributes)
    return Quantized(
        name=name,
        scheme=scheme,
        bits=bits,
        grouping=grouping,
        packed=packed,
        companions=present(scale, zero_point, indexes),
        scales=(scale,),
        parameters=parameters or None,
        decoder=partial(_decode_with_names, decoder, graph, node.op),
    )


def _first(context: QuantContext, *names: str | None) -> Tensor | None:
    for name in names:
        if name and name in context.tensors:
            return context.tensors[name]
    return None


def _bits_and_count(packed: Tensor, op: str, attributes: Mapping[str, int]) -> tuple[int, int]:
    if op in ("MatMulNBits", "MatMulBnb4"):
        count = attributes.get("K", 0) * attributes.get("N", 0)
        return attributes.get("bits", 4), max(0, count)
    bits = attributes.get("bits", int(packed.dtype.bits))
    if op == "GatherBlockQuantized" and bits == 4 and packed.dtype == "uint8":
        return bits, 2 * packed.elements
    return bits, packed.elements


def _decode_with_names(decoder: Callable[[], Tensor], graph: GraphFacts, op: str) -> Tensor:
    """Decode a weight, and give the floats the names that were recovered for its codes."""
    tensor = decoder()
    transpose = None
    if op == "MatMulNBits":
        transpose = transpose_step(tensor.shape)
    recovered = tuple(_for_floats(item, transpose) for item in graph.recovered)
    return tensor._replace(graph=graph._replace(recovered=recovered, quantization=None))


def _for_floats(recovered: Recovered, transpose: Step | None) -> Recovered:
    parameters = tuple(
        Parameter(_SUFFIX.sub("", name), transpose or step) for name, step in recovered.parameters
    )
    return recovered._replace(name=_SUFFIX.sub("", recovered.name), parameters=parameters)


def _block(shape: Shape, scale: Tensor, op: str, attributes: Mapping[str, int]) -> Shape:
    """Return the block that each scale covers: the tensor, a channel, or a run along one axis."""
    if scale.elements == 1 or not shape:
        return shape
    axis = _scale_axis(shape, scale, op, attributes)
    if block_size := positive(attributes.get("block_size")):
        block = [1] * len(shape)
        block[axis] = block_size
    else:
        block = list(shape)
        block[axis] = 1
    return tuple(block)


def _scale_axis(shape: Shape, scale: Tensor, op: str, attributes: Mapping[str, int]) -> int:
    """Return the stated axis, or else the outputs': a product's last, a convolution's first."""
    if op == "DequantizeLinear":
        return attributes.get("axis", 1) % len(shape)
    if op == "QGemm":
        has_outputs_last = not attributes.get("transB")
    else:
        has_outputs_last = "MatMul" in op or (len(shape) == 2 and shape[1:] == scale.shape)
    if has_outputs_last:
        return len(shape) - 1
    return 0


def _decode_n_bits(
    packed: Tensor,
    scale: Tensor,
    zeros: Tensor | None,
    indexes: Tensor | None,
    attributes: Mapping[str, int],
) -> Tensor:
    """Return the weight as the MatMul had it, inputs × outputs. It is stored the other way."""
    inputs = attributes.get("K", 0)
    outputs = attributes.get("N", 0)
    group_size = attributes.get("block_size", 0)
    bits = attributes.get("bits", 4)
    has_known_sizes = min(inputs, outputs, group_size) > 0 and bits in (2, 4, 8)
    if not has_known_sizes or packed.dtype != "uint8" or attributes.get("weight_prepacked"):
        raise refusal("this form of MatMulNBits")
    groups = ceil_div(inputs, group_size)

    zero_point: Tensor | float = middle_code(bits)
    if zeros and zeros.dtype == "uint8":
        zero_bytes = _as_matrix(zeros, outputs, ceil_div(groups * bits, 8))
        zero_point = derive.unpacked(zero_bytes, bits, groups)
    elif zeros:
        zero_point = _as_matrix(zeros, outputs, groups)
    code_bytes = _as_matrix(packed, outputs, ceil_div(groups * group_size * bits, 8))
    codes = derive.unpacked(code_bytes, bits, inputs)
    scale = _as_matrix(scale, outputs, groups)

    if indexes:
        weight = scaled_by_index(codes, scale, indexes, group_size, zero_point)
    else:
        weight = scaled(codes, scale, (1, group_size), zero_point)
    return derive.transposed(weight)


def _as_matrix(part: Tensor, rows: int, columns: int) -> Tensor:
    if part.elements != rows * columns:
        raise wrong_shape(part, shape_text((rows, columns)))
    return derive.reshaped(part, rows, columns)
