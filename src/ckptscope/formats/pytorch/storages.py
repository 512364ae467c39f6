"""torch's names for dtypes, and its references to storages."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.tensors import Storage
from ckptscope.formats.pytorch.records import Global, text_of

_DTYPE_BY_STORAGE = {
    f"{prefix}Storage": DTYPES[name]
    for prefix, name in {
        "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32",
        "Long": "int64", "Half": "float16", "BFloat16": "bfloat16", "Float": "float32",
        "Double": "float64", "ComplexFloat": "complex64", "ComplexDouble": "complex128",
        "QInt8": "qint8", "QUInt8": "quint8", "QInt32": "qint32", "QUInt4x2": "quint4x2",
        "QUInt2x4": "quint2x4", "Untyped": "uint8", "_Untyped": "uint8",
    }.items()
}  # fmt: skip


class TypedStorage(NamedTuple):
    storage: Storage
    dtype: DType
    offset: int = 0  # in elements, where it is a view of a larger one


class StorageId(NamedTuple):
    key: str
    dtype: DType
    size: int  # in bytes
    offset: int


# Gives what a persistent id stands for: a storage, a tensor or a class.
Resolver = Callable[[Any], Any]


def storage_dtype(storage_class: object) -> DType:
    if type(storage_class) is not Global or storage_class.name not in _DTYPE_BY_STORAGE:
        raise ValueError("an unknown storage class")
    return _DTYPE_BY_STORAGE[storage_class.name]


def named_dtype(value: object) -> DType:
    if type(value) is not Global:
        raise ValueError("a dtype that is not a name")
    return DTYPES.get(value.name) or DType(value.name[:40])


def storage_bytes(dtype: DType, count: object) -> int:
    return natural(count) * dtype.block_bytes


def natural(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a count that is negative, huge or not a number")
    return value


def storage_key(value: object) -> str:
    key = text_of(value)
    return str(natural(value)) if key is None else key


def storage_id(reference: Any) -> StorageId | None:
    """Reads `("storage", class, key, device, count[, view])`; None for any other reference."""
    if type(reference) is StorageId:
        return reference
    if type(reference) is not tuple or len(reference) < 5 or text_of(reference[0]) != "storage":
        return None
    dtype = storage_dtype(reference[1])
    offset = natural(reference[5][1]) if len(reference) > 5 and reference[5] else 0
    return StorageId(storage_key(reference[2]), dtype, storage_bytes(dtype, reference[4]), offset)
