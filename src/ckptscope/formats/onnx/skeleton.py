"""A model without its weights, for onnx's checker."""

from ckptscope.formats.onnx.schema import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
)
from ckptscope.formats.onnx.tensors import ENCODING_BY_FIELD, EXTERNAL
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Wire, delimited, varint
from ckptscope.sources.base import Source

# For each message on the way to a tensor, the fields that hold further messages.
_INNER: dict[type, dict[int, type]] = {
    ModelProto: {ModelProto.GRAPH: GraphProto, ModelProto.FUNCTIONS: FunctionProto},
    GraphProto: {
        GraphProto.NODE: NodeProto,
        GraphProto.INITIALIZER: TensorProto,
        GraphProto.SPARSE_INITIALIZER: SparseTensorProto,
    },
    FunctionProto: {FunctionProto.NODE: NodeProto, FunctionProto.ATTRIBUTE_PROTO: AttributeProto},
    NodeProto: {NodeProto.ATTRIBUTE: AttributeProto},
    AttributeProto: {
        AttributeProto.T: TensorProto,
        AttributeProto.TENSORS: TensorProto,
        AttributeProto.G: GraphProto,
        AttributeProto.GRAPHS: GraphProto,
        AttributeProto.SPARSE_TENSOR: SparseTensorProto,
        AttributeProto.SPARSE_TENSORS: SparseTensorProto,
    },
    SparseTensorProto: {SparseTensorProto.VALUES: TensorProto},
    TensorProto: {},
}
_LIGHT_BYTES = 4096  # shapes and indexes, which inference reads, are smaller
_DATA_FIELDS = {*ENCODING_BY_FIELD, TensorProto.EXTERNAL_DATA, TensorProto.DATA_LOCATION}
# The checker looks for no file at a location that starts with "#".
IN_ANOTHER_FILE = "#external"  # stands for the location of data that the model keeps outside
_LEFT_OUT = "#inline"


def skeleton(source: Source) -> bytes:
    return _copy(Wire(source), 0, source.size, ModelProto)


def _is_light(wire: Wire, start: int, end: int) -> bool:
    """Small inline tensors stay as they are, and so do strings, which may not be external."""
    numbers = {field[0] for field in wire.fields(start, end)}
    is_inline = TensorProto.EXTERNAL_DATA not in numbers
    return TensorProto.STRING_DATA in numbers or (is_inline and end - start <= _LIGHT_BYTES)


def _copy(wire: Wire, start: int, end: int, message: type) -> bytes:
    if message is TensorProto and _is_light(wire, start, end):
        return wire.data(start, end)
    parts = []
    location = _LEFT_OUT
    for number, kind, first, last in wire.fields(start, end):
        if message is TensorProto and number in _DATA_FIELDS:
            if number == TensorProto.DATA_LOCATION and first == EXTERNAL:
                location = IN_ANOTHER_FILE
            continue
        if kind != DELIMITED:
            value = varint(first) if kind == VARINT else wire.data(first, last)
            parts.append(varint(number << 3 | kind) + value)
        elif inner := _INNER[message].get(number):
            parts.append(delimited(number, _copy(wire, first, last, inner)))
        else:
            parts.append(delimited(number, wire.data(first, last)))
    if message is TensorProto:
        parts.append(_external_at(location))
    return b"".join(parts)


def _external_at(location: str) -> bytes:
    """Return the fields that put a tensor's data at this location."""
    entry = delimited(1, b"location") + delimited(2, location.encode())
    is_external = varint(TensorProto.DATA_LOCATION << 3) + varint(EXTERNAL)
    return delimited(TensorProto.EXTERNAL_DATA, entry) + is_external
