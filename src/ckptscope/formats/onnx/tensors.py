"""Reads a stored tensor's dtype and shape, and where its data lies: inline or in another file."""

import json
from functools import partial
from math import prod

from ckptscope.core.dtypes import DTYPES, DType, Kind
from ckptscope.core.errors import DamageError, malformed
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Encoding, Sparse, Storage, Tensor
from ckptscope.formats.contents import Contents, checked_shape, raw_range
from ckptscope.formats.onnx.external import ExternalData
from ckptscope.formats.onnx.schema import SparseTensorProto, TensorProto
from ckptscope.formats.protobuf import DELIMITED, Field, Wire, encoded_value
from ckptscope.sources.base import Memory

# In the order of their type numbers, which start at 1.
_DTYPE_NAMES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn
"""
_DTYPE_BY_ID = {number: DTYPES[name] for number, name in enumerate(_DTYPE_NAMES.split(), 1)}
_LONGEST_DIMS = 10 * MAX_RANK  # bytes; a varint has at most 10

EXTERNAL = 1  # as a data location
ENCODING_BY_FIELD = {
    TensorProto.RAW_DATA: Encoding.RAW,
    TensorProto.FLOAT_DATA: Encoding.RAW,
    TensorProto.DOUBLE_DATA: Encoding.RAW,
    TensorProto.INT32_DATA: Encoding.VARINTS,
    TensorProto.INT64_DATA: Encoding.VARINTS,
    TensorProto.UINT64_DATA: Encoding.VARINTS,
    TensorProto.STRING_DATA: Encoding.STRINGS,
}


def dtype_of(number: int) -> DType:
    """Return the dtype that has this number in ONNX, or a placeholder for an unknown one."""
    return _DTYPE_BY_ID.get(number) or DType(f"unknown type {number}")


class TensorReader:
    """Makes a `Tensor` of each message that stores one, without reading its values.

    Attributes:
        external: The data files that those tensors refer to.
    """

    def __init__(self, wire: Wire, contents: Contents) -> None:
        self._wire = wire
        self._contents = contents
        self.external = ExternalData(contents)

    def dense(self, start: int, end: int, name: str = "") -> Tensor:
        """Return the tensor in a TensorProto, under its own name unless one is given."""
        wire = self._wire
        dims: list[int] = []
        data_fields: list[Field] = []
        external_keys: dict[str, str] = {}
        type_id = 0
        location = 0
        try:
            for field in wire.fields(start, end):
                number, kind, first, last = field
                if number in ENCODING_BY_FIELD:
                    data_fields.append(field)
                elif number == TensorProto.DIMS and len(dims) <= MAX_RANK:
                    dims += wire.integers(kind, first, min(last, first + _LONGEST_DIMS))
                elif number == TensorProto.DATA_TYPE:
                    type_id = first
                elif number == TensorProto.NAME:
                    name = name or wire.text(first, last)
                elif number == TensorProto.EXTERNAL_DATA and kind == DELIMITED:
                    key, value = wire.pair(first, last)
                    external_keys[key] = value
                elif number == TensorProto.DATA_LOCATION:
                    location = first
        except DamageError as error:
            # The tensor that a cut falls in is still listed; the enclosing message raises again.
            if error.finding.code != "truncated" or not data_fields:
                raise

        shape = checked_shape(dims, wire.source)
        dtype = dtype_of(type_id)
        if type_id not in _DTYPE_BY_ID:
            self._contents.flag("unknown-dtype", str(dtype), name)
        if location == EXTERNAL:
            storage = self.external.locate(name, external_keys, dtype, shape)
            return Tensor(name, dtype, shape, storage)
        data_fields, encoding = _data_that_counts(data_fields)
        return self.from_fields(name, dtype, shape, data_fields, encoding)

    def sparse(self, start: int, end: int, name: str = "") -> Tensor:
        """Return the tensor in a SparseTensorProto, under its own name unless one is given."""
        values = None
        indexes = None
        dims: list[int] = []
        for number, kind, first, last in self._wire.fields(start, end):
            if number == SparseTensorProto.VALUES and kind == DELIMITED:
                values = self.dense(first, last)
            elif number == SparseTensorProto.INDICES and kind == DELIMITED:
                indexes = self.dense(first, last)
            elif number == SparseTensorProto.DIMS:
                dims += self._wire.integers(kind, first, last)
        if values is None:
            raise malformed(self._wire.source, "a sparse tensor has no values")
        if indexes is None:
            indexes = self.from_fields("", DTYPES["int64"], (0,), [], Encoding.RAW)
        parts = (indexes._replace(name="indices"), values._replace(name="values"))
        shape = checked_shape(dims, self._wire.source)
        return Tensor(name or values.name, values.dtype, shape, assembly=Sparse("rows", parts))

    def from_fields(
        self, name: str, dtype: DType, shape: Shape, fields: list[Field], encoding: Encoding
    ) -> Tensor:
        """Return a tensor whose data is in these fields, and flag it if they don't fit it."""
        storage = self._encoded_storage(fields, encoding)
        encoded_size = storage.size
        size = dtype.bytes_for(prod(shape))
        if encoding is Encoding.VARINTS:
            # A varint takes at least one byte, and holds at most eight.
            fits = size <= 8 * encoded_size and dtype.block_bytes > 0
            storage = storage._replace(size=size, encoding=encoding, encoded_size=encoded_size)
            if storage.missing:  # cut varints are not decoded in part
                storage = storage._replace(missing=size)
        elif encoding is Encoding.STRINGS:
            fits = len(fields) == prod(shape) and dtype.kind is Kind.STRING
            size = sum(last - first for _, _, first, last in fields)
            storage = storage._replace(size=size, encoding=encoding, encoded_size=encoded_size)
        else:
            fits = size == encoded_size or not dtype.block_bytes
        if not fits and dtype.kind is not Kind.OPAQUE:
            self._contents.flag("malformed", "a shape that disagrees with the data's size", name)
        return Tensor(name, dtype, shape, storage)

    def _encoded_storage(self, fields: list[Field], encoding: Encoding) -> Storage:
        """Return the bytes in these fields: a range of the file, where they are in one piece."""
        wire = self._wire
        if encoding is Encoding.STRINGS:
            texts = [wire.text(first, last) for _, _, first, last in fields]
            return self._in_memory(json.dumps(texts).encode())
        if len(fields) == 1:
            _, kind, first, last = fields[0]
            if kind == DELIMITED:
                return raw_range(wire.source, first, last - first)
        return self._in_memory(b"".join(encoded_value(wire, field) for field in fields))

    def _in_memory(self, data: bytes) -> Storage:
        openers = self._contents.openers
        address = self._wire.source.address._replace(embedded=len(openers))
        openers[address] = partial(Memory, address, data)
        return Storage(address, 0, len(data))


def _data_that_counts(fields: list[Field]) -> tuple[list[Field], Encoding]:
    """Return the fields that hold a tensor's data, and how. The last `raw_data` outranks all."""
    for field in reversed(fields):
        if field[0] == TensorProto.RAW_DATA:
            return [field], Encoding.RAW
    if not fields:
        return [], Encoding.RAW
    number, _, _, _ = fields[0]
    return fields, ENCODING_BY_FIELD[number]
