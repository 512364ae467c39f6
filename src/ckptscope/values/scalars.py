"""A few numbers from a small tensor, mostly without the cost of importing NumPy."""

import struct

from ckptscope.core.dtypes import STRUCT_CODES
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.tensors import Encoding, Tensor
from ckptscope.values.store import Store, stored

_MOST_ELEMENTS = 1 << 16


def read_scalars(tensor: Tensor, store: Store) -> list[float] | None:
    """The values in row-major order; None where they are many, or can't be read."""
    if tensor.elements > _MOST_ELEMENTS:
        return None
    if tensor.elements == 0:
        return []
    try:
        storage, code = None if tensor.assembly else stored(tensor), STRUCT_CODES.get(tensor.dtype)
        if (
            code
            and storage
            and storage.encoding is Encoding.RAW
            and not (tensor.strides or tensor.neg)
        ):
            data = store.bytes_of(storage).read_at(tensor.byte_range[0], tensor.bytes)
            return list(struct.unpack(f"{'<>'[storage.big_endian]}{tensor.elements}{code}", data))

        from ckptscope.values.decode import open_values
        from ckptscope.values.numbers import to_numbers

        values = open_values(tensor, store)
        numbers = to_numbers(values.read(0, values.size), values.dtype)
        return list(numbers.tolist()) if numbers.dtype.kind in "biuf" else None
    except (DamageError, UndecodableError):
        return None
