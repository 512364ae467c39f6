"""NumPy arrays, scalars and plain bytes inside a pickle."""

import struct
from functools import partial
from math import prod
from typing import Any

from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.formats.pytorch.records import Blob, Global, Record, text_of
from ckptscope.model.dtypes import DTYPES, STRUCT_CODES, DType, Kind, numpy_dtype
from ckptscope.model.layout import row_major
from ckptscope.model.tensors import Storage, Tensor
from ckptscope.sources.base import Memory, Slice, Source
from ckptscope.sources.decoded import Decoded, Latin1Decoder

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def numpy_function(record: Record) -> str:
    """`scalar`, `_reconstruct` and so on, under any of NumPy's module layouts."""
    return record.name.rpartition(".")[2] if record.name.startswith("numpy.") else ""


def payload(value: Any) -> bytes | Blob | None:
    """The bytes that a value spells. A text blob holds one byte in each character."""
    if type(value) is Record and value.name == "builtins.bytearray" and value.args:
        value = value.args[0]
    if type(value) is Record and value.name in ("builtins.bytes", "builtins.bytearray"):
        return None if value.args else b""
    if type(value) is Record and value.name == "_codecs.encode" and value.args:
        value = value.args[0]
    if type(value) is str:
        return value.encode("latin-1", "replace")
    return value if isinstance(value, bytes | Blob) else None


def _dtype(record: Any) -> tuple[DType | None, bool]:
    """The dtype if it is a plain number, and whether it is big-endian."""
    if type(record) is not Record or not record.args:
        raise ValueError("an array without a dtype")
    state = record.state
    big_endian = type(state) is tuple and len(state) > 1 and text_of(state[1]) == ">"
    named = record.args[0]
    if type(named) is Global and named.module.partition(".")[0] == "ml_dtypes":
        dtype = DTYPES.get(named.name)
        # NumPy pads the narrower types to a byte each, which is no layout that we decode.
        return dtype if dtype and dtype.bits >= 8 else DType(
            named.name[:40], Kind.OPAQUE, 1
        ), big_endian
    return numpy_dtype(text_of(named) or ""), big_endian


def scalar_value(record: Record) -> Any:
    """The value of `numpy.core.multiarray.scalar(dtype, bytes)`."""
    try:
        (dtype, big_endian), data = _dtype(record.args[0]), payload(record.args[1])
        if dtype is None or not isinstance(data, bytes):
            raise ValueError
        return struct.unpack("<>"[big_endian] + STRUCT_CODES[dtype], data)[0]
    except (ValueError, LookupError, struct.error):
        return "<numpy scalar>"


class Embedded:
    """Gives addresses to the data that lies within one file's pickles."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._known: dict[int, tuple[Record, Tensor | None]] = {}

    def open(
        self, data: bytes | Blob, within: Source, size: int | None = None
    ) -> tuple[Source, int]:
        """A source whose bytes from the given position to its end are the data.

        Knowing the `size` saves a pass over bytes that are kept as text.
        """
        if isinstance(data, Blob) and not data.is_text:
            return Slice(data.source, 0, data.offset + data.size), data.offset
        openers = self._contents.openers
        address = within.address._replace(embedded=len(openers))
        if isinstance(data, bytes):
            openers[address] = partial(Memory, address, data)
        else:
            text = data.open()
            if size is None or size > text.size:
                size = sum(len(part.translate(None, _CONTINUATION_BYTES)) for part in text.chunks())
            openers[address] = partial(Decoded, address, size, Latin1Decoder(text))
        return openers[address](), 0

    def array(self, record: Record, within: Source) -> Tensor | None:
        """A numeric array as a tensor; None for objects, text and structures."""
        if id(record) not in self._known:
            self._known[id(record)] = record, self._array(record, within)
        return self._known[id(record)][1]

    def _array(self, record: Record, within: Source) -> Tensor | None:
        axes = None
        if numpy_function(record) == "_frombuffer":
            axes = record.args[4] if len(record.args) > 4 else None
            given, dtype_record, dimensions, order = record.args[:4]
            fortran = text_of(order) == "F"
        elif type(record.state) is tuple and len(record.state) in (4, 5):
            dimensions, dtype_record, fortran, given = record.state[-4:]
        else:
            return None
        (dtype, big_endian), data = _dtype(dtype_record), payload(given)
        if dtype is None:
            return None
        if data is None:
            raise ValueError("an array without its data")
        shape = checked_shape(dimensions, within)
        strides = row_major(shape[::-1])[::-1] if fortran == 1 else None
        if axes is not None:  # stored in its own order, to be transposed by these
            if sorted(checked_shape(axes, within)) != list(range(len(shape))):
                raise ValueError("an array with impossible axes")
            strides = tuple(row_major(shape)[axis] for axis in axes)
            shape = tuple(shape[axis] for axis in axes)
        size = dtype.bytes_for(prod(shape))
        source, start = self.open(data, within, size)
        storage = Storage(source.address, start, size, big_endian=big_endian)
        if source.size - start != size:
            raise ValueError("an array whose shape disagrees with its data")
        return Tensor("", dtype, shape, storage, strides=strides)
