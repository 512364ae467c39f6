"""Copies a model without its weights, so that onnx can check a graph of any size."""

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
from ckptscope.formats.protobuf import (
    DELIMITED,
    VARINT,
    Field,
    Wire,
    delimited,
    encoded_tag,
    encoded_value,
    varint,
)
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
}
_LIGHT_BYTES = 4096  # shapes and indexes, which inference reads, are smaller
_DATA_FIELDS = {*ENCODING_BY_FIELD, TensorProto.EXTERNAL_DATA, TensorProto.DATA_LOCATION}
# The checker looks for no file at a location that starts with "#".
IN_ANOTHER_FILE = "#external"  # stands for the location of data that the model keeps outside
_LEFT_OUT = "#inline"  # stands for data that the model itself holds


def skeleton(source: Source) -> bytes:
    """Return the model in a file, with each large tensor's data said to be external."""
    return _copy_message(Wire(source), 0, source.size, ModelProto)


def _copy_message(wire: Wire, start: int, end: int, message: type) -> bytes:
    if message is TensorProto:
        return _copy_tensor(wire, start, end)
    parts = []
    for field in wire.fields(start, end):
        number, kind, first, last = field
        inner = _INNER[message].get(number)
        if inner and kind == DELIMITED:
            parts.append(delimited(number, _copy_message(wire, first, last, inner)))
        else:
            parts.append(_copy_field(wire, field))
    return b"".join(parts)


def _copy_tensor(wire: Wire, start: int, end: int) -> bytes:
    if _keeps_its_data(wire, start, end):
        return wire.data(start, end)
    parts = []
    location = _LEFT_OUT
    for field in wire.fields(start, end):
        number, _, value, _ = field
        if number not in _DATA_FIELDS:
            parts.append(_copy_field(wire, field))
        elif number == TensorProto.DATA_LOCATION and value == EXTERNAL:
            location = IN_ANOTHER_FILE
    parts.append(_external_at(location))
    return b"".join(parts)


def _keeps_its_data(wire: Wire, start: int, end: int) -> bool:
    """Return whether a tensor is small and inline, or is of strings, which can't be external."""
    numbers = {number for number, _, _, _ in wire.fields(start, end)}
    if TensorProto.STRING_DATA in numbers:
        return True
    return TensorProto.EXTERNAL_DATA not in numbers and end - start <= _LIGHT_BYTES


def _copy_field(wire: Wire, field: Field) -> bytes:
    number, kind, first, last = field
    if kind == DELIMITED:
        return delimited(number, wire.data(first, last))
    return encoded_tag(number, kind) + encoded_value(wire, field)


def _external_at(location: str) -> bytes:
    """Return the fields that put a tensor's data at this location."""
    entry = delimited(1, b"location") + delimited(2, location.encode())
    is_external = encoded_tag(TensorProto.DATA_LOCATION, VARINT) + varint(EXTERNAL)
    return delimited(TensorProto.EXTERNAL_DATA, entry) + is_external
