"""A model without its weights, for onnx's checker."""

from ckptscope.formats.onnx import tensors
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Wire, delimited, varint
from ckptscope.sources.base import Source

# For each message on the way to a tensor, the fields that hold further messages.
_INNER = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "graph", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor"},
    "tensor": {},
}
_LIGHT_BYTES = 256
_DATA_FIELDS = {*tensors.ENCODING_BY_FIELD, tensors.EXTERNAL_DATA, tensors.DATA_LOCATION}
# The checker looks for no file at a location that starts with "#".
_ELSEWHERE = (
    delimited(tensors.EXTERNAL_DATA, delimited(1, b"location") + delimited(2, b"#weights"))
    + varint(tensors.DATA_LOCATION << 3)
    + varint(1)
)


def skeleton(source: Source) -> bytes:
    return _copy(Wire(source), 0, source.size, "model")


def _is_light(wire: Wire, start: int, end: int) -> bool:
    """Small inline tensors stay as they are, and so do strings, which may not be external."""
    numbers = {field[0] for field in wire.fields(start, end)}
    is_inline = tensors.EXTERNAL_DATA not in numbers
    return tensors.STRING_DATA in numbers or (is_inline and end - start <= _LIGHT_BYTES)


def _copy(wire: Wire, start: int, end: int, message: str) -> bytes:
    if message == "tensor" and _is_light(wire, start, end):
        return wire.data(start, end)
    parts = []
    for number, kind, first, last in wire.fields(start, end):
        if message == "tensor" and number in _DATA_FIELDS:
            continue
        if kind != DELIMITED:
            value = varint(first) if kind == VARINT else wire.data(first, last)
            parts.append(varint(number << 3 | kind) + value)
        elif inner := _INNER[message].get(number):
            parts.append(delimited(number, _copy(wire, first, last, inner)))
        else:
            parts.append(delimited(number, wire.data(first, last)))
    return b"".join(parts) + (_ELSEWHERE if message == "tensor" else b"")
