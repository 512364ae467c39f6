"""Reads what a pickle says of NumPy's arrays, dtypes and scalars, joblib's arrays included."""

import re
import struct
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, STRUCT_CODES, DType, is_numpy_text, numpy_dtype
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.pytorch.records import Blob, Global, Record, attributes_of, bytes_of, text_of
from ckptscope.sources.cursor import Cursor

# joblib pickles this in place of an array, whose bytes then follow between the opcodes.
JOBLIB_WRAPPER = "joblib.numpy_pickle.NumpyArrayWrapper"

_RECONSTRUCT = Global("numpy._core.multiarray", "_reconstruct")
_EXTENSION_MODULES = ("ml_dtypes", "jaxlib")  # bfloat16 and the float8 types were first jaxlib's

# Places in the state of a pickled dtype.
_BYTE_ORDER = 1
_FIELD_NAMES = 3
_ITEM_SIZE = 5
_FLAGS = 7
_HAS_OBJECTS = 1  # among the flags


class ArrayParts(NamedTuple):
    """What a pickle says of an array, not yet proven to make sense."""

    dimensions: Any
    dtype: Any
    is_fortran: bool
    data: Any
    axes: Any = None  # it is stored in its own order, to be transposed by these


def numpy_function(record: Record) -> str:
    """Return the name of the NumPy function that a record calls, such as `scalar`, or nothing.

    The module is left out, since NumPy has moved these between releases.
    """
    name = record.name
    if not name.startswith("numpy."):
        return ""
    return name.rpartition(".")[2]


def array_record(state: Any) -> Record:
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
    """Return whether a record is a NumPy array of a dtype that we decode."""
    try:
        parts = array_parts(record)
        return parts is not None and known_dtype(type_name(parts.dtype)) is not None
    except ValueError:
        return False


def type_name(dtype: Any) -> str:
    """Return NumPy's code for a pickled dtype, such as `f4`, or the class of an extension type."""
    if type(dtype) is not Record or not dtype.args:
        raise ValueError("an array without a dtype")
    named = dtype.args[0]
    if type(named) is Global:
        return named.qualified
    return text_of(named) or ""


def known_dtype(name: str) -> DType | None:
    """Return the dtype for a `type_name`; None for one that we don't decode."""
    if name.partition(".")[0] not in _EXTENSION_MODULES:
        return numpy_dtype(name)
    known = DTYPES.get(name.rpartition(".")[2])
    # NumPy pads the narrower types to a byte each, a layout that we don't decode.
    if known is None or known.bits < 8:
        return None
    return known


def is_big_endian(dtype: Any) -> bool:
    """Return whether a pickled dtype has its most significant byte first."""
    return text_of(_dtype_state(dtype, _BYTE_ORDER)) == ">"


def has_fields(dtype: Any) -> bool:
    """Return whether a pickled dtype is that of records."""
    return bool(_dtype_state(dtype, _FIELD_NAMES))


def _item_size(dtype: Any) -> int:
    """Return the bytes in one element of a pickled dtype."""
    stated = _dtype_state(dtype, _ITEM_SIZE)
    if type(stated) is int and stated >= 0:
        return stated
    return int(re.sub(r"\D", "", type_name(dtype)))  # fixed sizes are in the code, as in `f4`


def _dtype_state(dtype: Any, place: int) -> Any:
    """Return one value of a pickled dtype's state; None where it has no such value."""
    if type(dtype) is Record and type(dtype.state) is tuple and len(dtype.state) > place:
        return dtype.state[place]
    return None


def scalar_value(record: Record) -> Any:
    """Return the value of `numpy.core.multiarray.scalar(dtype, bytes)`; None unless a number."""
    try:
        pickled_dtype, pickled_data = record.args[:2]
        dtype = known_dtype(type_name(pickled_dtype))
        data = bytes_of(pickled_data)
        if dtype is None or not isinstance(data, bytes):
            return None
        byte_order = ">" if is_big_endian(pickled_dtype) else "<"
        return struct.unpack(byte_order + STRUCT_CODES[dtype], data)[0]
    except (ValueError, LookupError, struct.error):
        return None


def is_text_scalar(record: Record) -> bool:
    """Return whether a NumPy scalar is text or a date."""
    try:
        return is_numpy_text(type_name(record.args[0]))
    except (ValueError, LookupError):
        return False


def is_pickled_apart(joblib_wrapper: Record) -> bool:
    """Return whether a whole pickle follows the wrapper, as it does for an array of objects."""
    flags = _dtype_state(attributes_of(joblib_wrapper)["dtype"], _FLAGS)
    return type(flags) is int and bool(flags & _HAS_OBJECTS)


def take_joblib_array(wrapper: Record, cursor: Cursor) -> Record:
    """Return the array that follows a wrapper, as NumPy would pickle it, and move past it."""
    fields = attributes_of(wrapper)
    dtype = fields["dtype"]
    if fields.get("numpy_array_alignment_bytes") is not None:
        padding = cursor.take(1)[0]
        cursor.skip(padding)
    shape = checked_shape(fields["shape"], cursor.source)
    data = Blob(cursor.source, cursor.position, prod(shape) * _item_size(dtype), is_text=False)
    cursor.skip(data.size)
    is_fortran = text_of(fields["order"]) == "F"
    return array_record((shape, dtype, is_fortran, data))
