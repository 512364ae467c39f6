"""Reads torch's references to storages, and makes the tensors that are views of them."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.shapes import Shape, is_row_major, span
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.records import STRUCTURE_ERRORS, Global, Record, text_of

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


class StorageId(NamedTuple):
    """A storage as a pickle declares it."""

    key: str
    dtype: DType
    size: int  # in bytes
    offset: int  # in elements, where it is a view of a larger one


class TypedStorage(NamedTuple):
    """A storage that was found in the file, with the dtype that was declared for it."""

    storage: Storage
    dtype: DType
    offset: int = 0  # in elements, where it is a view of a larger one


# Gives what a persistent id stands for: a storage, a tensor, or None for anything else.
Resolver = Callable[[Any], Any]


def resolve_nothing(reference: Any) -> None:
    """Resolve no persistent id, as suits a pickle that has no storages beside it."""


def storage_id(reference: Any) -> StorageId | None:
    """Read `("storage", class, key, device, count[, view])`; None for any other reference."""
    if type(reference) is StorageId:
        return reference
    if type(reference) is not tuple or len(reference) < 5 or text_of(reference[0]) != "storage":
        return None
    dtype = storage_dtype(reference[1])
    offset = 0
    if len(reference) > 5 and reference[5]:
        offset = checked_count(reference[5][1])
    key = storage_key(reference[2])
    size = checked_count(reference[4]) * dtype.block_bytes
    return StorageId(key, dtype, size, offset)


def declared_storages(pickle: Pickle) -> dict[str, StorageId]:
    """Return the storages that a pickle refers to, by their keys."""
    declared: dict[str, StorageId] = {}
    for reference in pickle.persistent:
        with suppress(*STRUCTURE_ERRORS):  # the tensor that uses it reports it
            found = storage_id(reference.key)
            if found:
                declared.setdefault(found.key, found)
    return declared


def storage_key(value: object) -> str:
    """Return a storage's key as text. The oldest files have numbers."""
    key = text_of(value)
    if key is None:
        return str(checked_count(value))
    return key


def storage_dtype(storage_class: object) -> DType:
    """Return the dtype of a class such as `torch.FloatStorage`, or raise ValueError."""
    if type(storage_class) is not Global or storage_class.name not in _DTYPE_BY_STORAGE:
        raise ValueError("an unknown storage class")
    return _DTYPE_BY_STORAGE[storage_class.name]


def named_dtype(value: object) -> DType:
    """Return the dtype for a name such as `torch.float32`. An unknown one keeps its name."""
    if type(value) is not Global:
        raise ValueError("a dtype that is not a name")
    return DTYPES.get(value.name) or DType(value.name[:40])


def checked_count(value: object) -> int:
    """Return a count, an offset or a stride from a file, or raise ValueError if it can't be one."""
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError("a count that is negative, huge or not a number")
    return value


def dimensions_of(value: Any) -> Any:
    """Return the numbers of a `torch.Size`, and any other value as it is."""
    if type(value) is Record and value.name == "torch.Size":
        return value.args[0]
    return value


def checked_view(
    name: str, base: TypedStorage, offset: Any, size: Any, stride: Any, dtype: DType | None = None
) -> Tensor:
    """Return a tensor over a storage, proven to lie within it.

    `offset`, `size` and `stride` are torch's, as the file gives them. The dtype is the storage's,
    unless one is given.

    Raises:
        ValueError: They describe no view of this storage.
    """
    storage = base.storage
    dtype = dtype or base.dtype
    shape = checked_shape(dimensions_of(size), storage.address)
    steps = dimensions_of(stride)
    if len(steps) != len(shape):
        raise ValueError("strides that don't match the shape")
    strides, reach = _layout(shape, tuple(map(checked_count, steps)))
    offset = base.offset + checked_count(offset)
    if not reach:  # an empty tensor's offset means nothing
        offset = 0
    elif dtype.bytes_for(offset + reach) > storage.size:
        raise ValueError("a view that reaches past its storage")
    return Tensor(name, dtype, shape, storage, offset, strides)


@lru_cache(maxsize=1024)  # most tensors share a few layouts
def _layout(shape: Shape, strides: Shape) -> tuple[Shape | None, int]:
    """Return the strides unless they are row-major, and how many elements the view spans."""
    reach = span(shape, strides)
    if is_row_major(shape, strides):
        return None, reach
    return strides, reach
