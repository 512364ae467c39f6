"""NumPy arrays, scalars and plain bytes inside a pickle."""

import re
import struct
from functools import partial
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, STRUCT_CODES, DType, is_numpy_text, numpy_dtype
from ckptscope.core.shapes import Shape, row_major
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.formats.pytorch.records import Blob, Global, Record, text_of
from ckptscope.formats.unread import unknown_array, unread_data
from ckptscope.sources.base import Memory, Slice, Source
from ckptscope.sources.decoded import Decoded, Latin1Decoder

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_RECONSTRUCT = Global("numpy._core.multiarray", "_reconstruct")
_EXTENSION_MODULES = ("ml_dtypes", "jaxlib")  # bfloat16 and the float8 types were first jaxlib's
# Places in the state of a pickled dtype.
_BYTE_ORDER, _FIELD_NAMES, _ITEM_SIZE, _FLAGS = 1, 3, 5, 7
_HAS_OBJECTS = 1  # among the flags


class ArrayParts(NamedTuple):
    """What a pickle says of an array, not yet proven to make sense."""

    dimensions: Any
    dtype: Any
    is_fortran: bool
    data: Any
    axes: Any = None  # it is stored in its own order, to be transposed by these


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


def array_call(state: Any) -> Record:
    """Return NumPy's own record of an array, for a state that another library kept."""
    record = Record(_RECONSTRUCT)
    record.state = state
    return record


def array_parts(record: Record) -> ArrayParts | None:
    """Return the parts of a NumPy array; None for any other record."""
    function = numpy_function(record)
    if function == "_frombuffer":
        data, dtype, dimensions, order = record.args[:4]
        axes = record.args[4] if len(record.args) > 4 else None
        return ArrayParts(dimensions, dtype, text_of(order) == "F", data, axes)
    if function == "_reconstruct" and type(record.state) is tuple and len(record.state) in (4, 5):
        dimensions, dtype, fortran, data = record.state[-4:]
        return ArrayParts(dimensions, dtype, fortran == 1, data)
    return None


def is_numeric_array(record: Record) -> bool:
    try:
        parts = array_parts(record)
        return parts is not None and _known_dtype(parts.dtype) is not None
    except ValueError:
        return False


def holds_objects(dtype: Any) -> bool:
    """Return whether a pickled dtype's elements are, or have fields that are, Python objects."""
    flags = _dtype_state(dtype, _FLAGS)
    return type(flags) is int and bool(flags & _HAS_OBJECTS)


def item_size(dtype: Any) -> int:
    """Return the bytes in one element of a pickled dtype."""
    stated = _dtype_state(dtype, _ITEM_SIZE)
    if type(stated) is int and stated >= 0:
        return stated
    return int(re.sub(r"\D", "", _type_name(dtype)))  # fixed sizes are in the code, as in `f4`


def _dtype_state(dtype: Any, place: int) -> Any:
    state = dtype.state if type(dtype) is Record else None
    return state[place] if type(state) is tuple and len(state) > place else None


def _is_big_endian(dtype: Any) -> bool:
    return text_of(_dtype_state(dtype, _BYTE_ORDER)) == ">"


def _type_name(dtype: Any) -> str:
    """Return NumPy's code, such as `f4`, or the class of a type that extends NumPy."""
    if type(dtype) is not Record or not dtype.args:
        raise ValueError("an array without a dtype")
    named = dtype.args[0]
    return named.qualified if type(named) is Global else text_of(named) or ""


def _known_dtype(dtype: Any) -> DType | None:
    name = _type_name(dtype)
    if name.partition(".")[0] not in _EXTENSION_MODULES:
        return numpy_dtype(name)
    known = DTYPES.get(name.rpartition(".")[2])
    # NumPy pads the narrower types to a byte each, which is no layout that we decode.
    return known if known and known.bits >= 8 else None


def scalar_value(record: Record) -> Any:
    """The value of `numpy.core.multiarray.scalar(dtype, bytes)`; None unless it is a number."""
    try:
        dtype, data = _known_dtype(record.args[0]), payload(record.args[1])
        if dtype is None or not isinstance(data, bytes):
            raise ValueError
        order = "<>"[_is_big_endian(record.args[0])]
        return struct.unpack(order + STRUCT_CODES[dtype], data)[0]
    except (ValueError, LookupError, struct.error):
        return None


def is_text_scalar(record: Record) -> bool:
    """Return whether a NumPy scalar is text or a date."""
    try:
        return is_numpy_text(_type_name(record.args[0]))
    except (ValueError, LookupError):
        return False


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

    def stored_bytes(self, data: bytes | Blob, within: Source) -> Storage:
        """Return where data lies, as it was written, without reading it."""
        if isinstance(data, Blob):
            return Storage(data.source.address, data.offset, data.size)
        source, start = self.open(data, within)
        return Storage(source.address, start, len(data))

    def array(self, record: Record, within: Source, owner: Record | None = None) -> Tensor | None:
        """Return an array as a tensor, or as a stand-in; None for objects, text and dates.

        `owner` is the record in the pickle, where `record` was only made from it.
        """
        owner = owner or record
        if id(owner) not in self._known:
            parts = array_parts(record)
            self._known[id(owner)] = owner, parts and self._array(parts, within)
        return self._known[id(owner)][1]

    def _array(self, parts: ArrayParts, within: Source) -> Tensor | None:
        dtype, type_name = _known_dtype(parts.dtype), _type_name(parts.dtype)
        if dtype is None and _are_python_floats(parts.data):
            shape = checked_shape(parts.dimensions, within)
            return unread_data("floats kept as Python objects", shape=shape)
        if dtype is None and (type(parts.data) is list or is_numpy_text(type_name)):
            return None
        data = payload(parts.data)
        if data is None:
            raise ValueError("an array without its data")
        shape, strides = _layout(parts, within)
        if dtype is None:
            storage = self.stored_bytes(data, within)
            if _dtype_state(parts.dtype, _FIELD_NAMES):
                return unread_data("records", storage, shape)
            return unknown_array(type_name, storage, shape)
        size = dtype.bytes_for(prod(shape))
        source, start = self.open(data, within, size)
        storage = Storage(source.address, start, size, big_endian=_is_big_endian(parts.dtype))
        if source.size - start != size:
            raise ValueError("an array whose shape disagrees with its data")
        return Tensor("", dtype, shape, storage, strides=strides)


def _are_python_floats(data: Any) -> bool:
    return type(data) is list and len(data) > 1 and all(type(item) is float for item in data)


def _layout(parts: ArrayParts, within: Source) -> tuple[Shape, Shape | None]:
    """Return an array's shape, and its strides unless they are row-major."""
    shape = checked_shape(parts.dimensions, within)
    if parts.axes is not None:
        axes = checked_shape(parts.axes, within)
        if sorted(axes) != list(range(len(shape))):
            raise ValueError("an array with impossible axes")
        return tuple(shape[axis] for axis in axes), tuple(row_major(shape)[axis] for axis in axes)
    if parts.is_fortran:
        return shape, row_major(shape[::-1])[::-1]
    return shape, None
