"""Reads a few numbers from a small tensor, mostly without the cost of importing NumPy."""

import struct

from ckptscope.core.dtypes import STRUCT_CODES
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.tensors import Encoding, Tensor
from ckptscope.values.store import Store, stored

_MOST_ELEMENTS = 1 << 16


def read_scalars(tensor: Tensor, store: Store) -> list[float] | None:
    """Read a tensor's values in row-major order. Return None if they are many, or unreadable."""
    if tensor.elements > _MOST_ELEMENTS:
        return None
    if tensor.elements == 0:
        return []
    try:
        if _can_unpack(tensor):
            return _unpack(tensor, store)
        return _decode(tensor, store)
    except (DamageError, UndecodableError):
        return None


def _can_unpack(tensor: Tensor) -> bool:
    """Return whether the values are stored as `struct` reads them."""
    if tensor.assembly or tensor.strides or tensor.neg:
        return False
    return tensor.dtype in STRUCT_CODES and stored(tensor).encoding is Encoding.RAW


def _unpack(tensor: Tensor, store: Store) -> list[float]:
    storage = stored(tensor)
    start, _ = tensor.byte_range
    data = store.bytes_of(storage).read_at(start, tensor.bytes)
    byte_order = ">" if storage.big_endian else "<"
    return list(struct.unpack(f"{byte_order}{tensor.elements}{STRUCT_CODES[tensor.dtype]}", data))


def _decode(tensor: Tensor, store: Store) -> list[float] | None:
    """Read the values with NumPy. Return None unless they are real numbers or booleans."""
    from ckptscope.values.decode import open_values
    from ckptscope.values.numbers import to_numbers

    values = open_values(tensor, store)
    numbers = to_numbers(values.read(0, values.size), values.dtype)
    if numbers.dtype.kind not in "biuf":
        return None
    return list(numbers.tolist())
