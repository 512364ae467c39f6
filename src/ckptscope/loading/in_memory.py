"""Reads a state dict in memory as a checkpoint: any mapping of names to arrays or torch tensors."""

import sys
from collections.abc import Hashable, Mapping
from functools import partial
from itertools import count
from math import prod
from typing import Any

import numpy as np

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.errors import nested_too_deep
from ckptscope.core.limits import MAX_DEPTH
from ckptscope.core.tensors import Address, Storage, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import IN_MEMORY
from ckptscope.sources.base import Source

_LABEL = "<in memory>"
_PLAIN_VALUE = str | int | float
_serial_numbers = count()  # two mappings may meet in one store, and need addresses of their own


def read_mapping(mapping: Mapping[Any, Any]) -> Contents:
    """List a mapping's arrays under dotted names, and keep its plain values as metadata.

    Raises:
        DamageError: It is nested too deeply, as one that holds itself is.
    """
    reader = _MappingReader()
    reader.add_entries(mapping, prefix="")
    return reader.contents


class _MappingReader:
    """Fills one `Contents`. Arrays that are the same in memory get one storage, as tied ones do."""

    def __init__(self) -> None:
        self.contents = Contents(_LABEL)
        self.contents.format = IN_MEMORY.name
        self._file = f"{_LABEL} {next(_serial_numbers)}"
        self._storages: dict[Hashable, Storage] = {}
        self._originals: list[Any] = []  # kept alive, so that no later array gets one's id

    def add_entries(self, mapping: Mapping[Any, Any], prefix: str) -> None:
        if prefix.count(".") > MAX_DEPTH:
            raise nested_too_deep(_LABEL, "entries")
        for key, value in mapping.items():
            self._add_entry(f"{prefix}{key}", value)

    def _add_entry(self, name: str, value: Any) -> None:
        if _is_nested_sequence(value):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            self.contents.entries.add(name)
            self.add_entries(value, prefix=f"{name}.")
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            self.contents.add(self._tensor_of(name, value))
        elif value is None or isinstance(value, _PLAIN_VALUE):
            self.contents.metadata[name] = value

    def _tensor_of(self, name: str, value: Any) -> Tensor:
        identity: Hashable
        if hasattr(value, "data_ptr"):
            array = _as_dense_torch(value)
            identity = _identity_in_torch(array)
        else:
            array = _as_native_numpy(value)
            identity = id(value)
            self._originals.append(value)

        dtype_name = str(array.dtype).removeprefix("torch.")
        dtype = DTYPES.get(dtype_name)
        shape = tuple(array.shape)
        if dtype is None or dtype.block_elements > 1 or getattr(array, "is_meta", False):
            return Tensor(name, dtype or DType(dtype_name), shape)  # its values can't be read

        if identity not in self._storages:
            address = Address(self._file, embedded=len(self._storages))
            self.contents.openers[address] = partial(_ArrayBytes, address, array, dtype.block_bytes)
            self._storages[identity] = Storage(address, 0, dtype.bytes_for(prod(shape)))
        return Tensor(name, dtype, shape, self._storages[identity])


class _ArrayBytes(Source):
    """An array's elements in row-major order. One on a GPU is copied over a chunk at a time."""

    def __init__(self, address: Address, array: Any, item_bytes: int) -> None:
        super().__init__(address, prod(array.shape) * item_bytes)
        self._elements = array.reshape(-1)
        self._item_bytes = item_bytes

    def _read(self, offset: int, length: int) -> bytes:
        first, skipped_bytes = divmod(offset, self._item_bytes)
        last = (offset + length - 1) // self._item_bytes
        data = _bytes_of(self._elements[first : last + 1])
        return data[skipped_bytes : skipped_bytes + length]


def _bytes_of(elements: Any) -> bytes:
    if isinstance(elements, np.ndarray):
        return elements.tobytes()
    torch = sys.modules["torch"]
    on_cpu = torch.empty(elements.shape, dtype=elements.dtype).copy_(elements)
    return bytes(on_cpu.view(torch.uint8).numpy().tobytes())  # NumPy lacks some of torch's types


def _is_nested_sequence(value: Any) -> bool:
    """Return whether a value is a list or a tuple that holds more than plain values."""
    if not isinstance(value, list | tuple):
        return False
    return not all(isinstance(item, _PLAIN_VALUE) for item in value)


def _as_dense_torch(tensor: Any) -> Any:
    if tensor.is_quantized:
        return tensor.dequantize()
    if str(tensor.layout) != "torch.strided":
        return tensor.detach().to_dense()
    return tensor.detach()


def _identity_in_torch(tensor: Any) -> Hashable:
    """Return what two of torch's tensors have in common only if they are the same values."""
    place = (tensor.device, tensor.data_ptr())
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return place, view


def _as_native_numpy(value: Any) -> Any:
    """Return an array in this machine's byte order."""
    array = np.asarray(value)
    return array.astype(array.dtype.newbyteorder("="), copy=False)
