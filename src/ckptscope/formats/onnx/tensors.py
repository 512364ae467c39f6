"""TensorProto: where a tensor's data lies, inline or in another file."""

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
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Field, Wire, varint
from ckptscope.sources.base import Memory

_DTYPE_NAMES = """
    float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    uint4 int4 float4_e2m1fn float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn
"""
_DTYPE_BY_ID = {number: DTYPES[name] for number, name in enumerate(_DTYPE_NAMES.split(), 1)}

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
    return _DTYPE_BY_ID.get(number) or DType(f"unknown type {number}")


class TensorReader:
    def __init__(self, wire: Wire, contents: Contents) -> None:
        self._wire = wire
        self._contents = contents
        self.external = ExternalData(contents)

    def dense(self, start: int, end: int, name: str = "") -> Tensor:
        wire = self._wire
        dims: list[int] = []
        runs: list[Field] = []
        external: dict[str, str] = {}
        type_id = location = 0
        try:
            for field in wire.fields(start, end):
                number, kind, first, last = field
                if number in ENCODING_BY_FIELD:
                    runs.append(field)
                elif number == TensorProto.DIMS and len(dims) <= MAX_RANK:
                    dims += wire.integers(kind, first, min(last, first + 10 * MAX_RANK))
                elif number == TensorProto.DATA_TYPE:
                    type_id = first
                elif number == TensorProto.NAME:
                    name = name or wire.text(first, last)
                elif number == TensorProto.EXTERNAL_DATA and kind == DELIMITED:
                    external.update([wire.pair(first, last)])
                elif number == TensorProto.DATA_LOCATION:
                    location = first
        except DamageError as error:
            # The tensor that a cut falls in is still listed; the enclosing message raises again.
            if error.finding.code != "truncated" or not runs:
                raise
        shape, dtype = checked_shape(dims, wire.source), dtype_of(type_id)
        if type_id not in _DTYPE_BY_ID:
            self._contents.flag("unknown-dtype", str(dtype), name)
        if location == EXTERNAL:
            return Tensor(name, dtype, shape, self.external.storage(name, external, dtype, shape))
        if raw := [run for run in runs if run[0] == TensorProto.RAW_DATA]:
            runs = raw[-1:]
        encoding = ENCODING_BY_FIELD[runs[0][0]] if runs else Encoding.RAW
        return self.from_runs(name, dtype, shape, runs, encoding)

    def sparse(self, start: int, end: int, name: str = "") -> Tensor:
        parts: dict[int, Tensor] = {}
        dims: list[int] = []
        for number, kind, first, last in self._wire.fields(start, end):
            if (
                number in (SparseTensorProto.VALUES, SparseTensorProto.INDICES)
                and kind == DELIMITED
            ):
                parts[number] = self.dense(first, last)
            elif number == SparseTensorProto.DIMS:
                dims += self._wire.integers(kind, first, last)
        values, indexes = parts.get(SparseTensorProto.VALUES), parts.get(SparseTensorProto.INDICES)
        if values is None:
            raise malformed(self._wire.source, "a sparse tensor has no values")
        indexes = indexes or self.from_runs("", DTYPES["int64"], (0,), [], Encoding.RAW)
        assembly = Sparse(
            "rows", (indexes._replace(name="indices"), values._replace(name="values"))
        )
        shape = checked_shape(dims, self._wire.source)
        return Tensor(name or values.name, values.dtype, shape, assembly=assembly)

    def from_runs(
        self, name: str, dtype: DType, shape: Shape, runs: list[Field], encoding: Encoding
    ) -> Tensor:
        """A tensor whose data is in these repeated fields."""
        wire, contents = self._wire, self._contents
        if encoding is not Encoding.STRINGS and len(runs) == 1 and runs[0][1] == DELIMITED:
            storage = raw_range(wire.source, runs[0][2], runs[0][3] - runs[0][2])
        else:
            storage = self._gathered(runs, encoding)
        size = dtype.bytes_for(prod(shape))
        if encoding is Encoding.VARINTS:
            wrong = storage.size * 8 < size or not dtype.block_bytes
            missing = size if storage.missing else 0
            storage = Storage(
                storage.address, storage.offset, size, missing, False, encoding, storage.size
            )
        elif encoding is Encoding.STRINGS:
            wrong = len(runs) != prod(shape) or dtype.kind is not Kind.STRING
            text_bytes = sum(last - first for _, _, first, last in runs)
            storage = storage._replace(
                size=text_bytes, encoding=encoding, encoded_size=storage.size
            )
        else:
            wrong = size != storage.size and dtype.block_bytes > 0
        if wrong and dtype.kind is not Kind.OPAQUE:
            contents.flag("malformed", "a shape that disagrees with the data's size", name)
        return Tensor(name, dtype, shape, storage)

    def _gathered(self, runs: list[Field], encoding: Encoding) -> Storage:
        """Data that is spread over many fields has no range, so it is held in memory."""
        wire, openers = self._wire, self._contents.openers
        if encoding is Encoding.STRINGS:
            data = json.dumps([wire.text(first, last) for _, _, first, last in runs]).encode()
        else:
            data = b"".join(
                varint(first) if kind == VARINT else wire.data(first, last)
                for _, kind, first, last in runs
            )
        address = wire.source.address._replace(embedded=len(openers))
        openers[address] = partial(Memory, address, data)
        return Storage(address, 0, len(data))
