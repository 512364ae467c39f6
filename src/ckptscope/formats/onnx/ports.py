"""ValueInfoProto: a graph's inputs and outputs."""

from typing import Any

from ckptscope.formats.onnx.schema import TensorShapeProto, TypeProto, ValueInfoProto
from ckptscope.formats.onnx.tensors import dtype_of
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Field, Wire, signed

_TENSOR = (ValueInfoProto.TYPE, TypeProto.TENSOR_TYPE)
_SIZES = (TensorShapeProto.Dimension.DIM_VALUE, TensorShapeProto.Dimension.DIM_PARAM)


def read_port(wire: Wire, start: int, end: int) -> dict[str, Any]:
    """Only a tensor has a dtype and a shape."""
    port: dict[str, Any] = {"name": "", "dtype": None, "shape": None}
    for _, _, first, last in _nested(wire, start, end, ValueInfoProto.NAME):
        port["name"] = wire.text(first, last)
    for _, _, element_type, _ in _nested(wire, start, end, *_TENSOR, TypeProto.Tensor.ELEM_TYPE):
        port["dtype"] = dtype_of(element_type)
    for _, _, first, last in _nested(wire, start, end, *_TENSOR, TypeProto.Tensor.SHAPE):
        dimensions = _nested(wire, first, last, TensorShapeProto.DIM)
        port["shape"] = [_size(wire, *dimension[2:]) for dimension in dimensions]
    return port


def _size(wire: Wire, start: int, end: int) -> int | str | None:
    for number, kind, first, last in wire.fields(start, end) if end else ():
        if number in _SIZES:
            return signed(first) if kind == VARINT else wire.text(first, last)
    return None


def _nested(wire: Wire, start: int, end: int, *numbers: int) -> list[Field]:
    """The fields at the end of a path of field numbers."""
    found = [field for field in wire.fields(start, end) if field[0] == numbers[0]]
    if len(numbers) == 1:
        return found
    messages = [(first, last) for _, kind, first, last in found if kind == DELIMITED]
    return [field for message in messages for field in _nested(wire, *message, *numbers[1:])]
