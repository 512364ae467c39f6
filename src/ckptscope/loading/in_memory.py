"""A state dict in memory as a target: any mapping of names to arrays or torch tensors."""

import sys
from collections.abc import Mapping
from functools import partial
from itertools import count
from math import prod
from typing import Any

import numpy as np

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.errors import over_limit
from ckptscope.core.limits import MAX_DEPTH
from ckptscope.core.tensors import Address, Storage, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import IN_MEMORY
from ckptscope.sources.base import Source

_LABEL = "<in memory>"
_numbers = count()  # two mappings may meet in one store, and need addresses of their own


class _ArrayBytes(Source):
    """An array's elements in row-major order. One on a GPU is copied over a chunk at a time."""

    def __init__(self, address: Address, array: Any, itemsize: int) -> None:
        super().__init__(address, prod(array.shape) * itemsize)
        self._flat, self._itemsize = array.reshape(-1), itemsize

    def _read(self, offset: int, length: int) -> bytes:
        size = self._itemsize
        part = self._flat[offset // size : -(-(offset + length) // size)]
        if not isinstance(part, np.ndarray):
            torch = sys.modules["torch"]
            part = torch.empty(part.shape, dtype=part.dtype).copy_(part).view(torch.uint8).numpy()
        return bytes(part.tobytes()[offset % size :][:length])


def read_mapping(mapping: Mapping[Any, Any]) -> Contents:
    contents = Contents(_LABEL)
    contents.format = IN_MEMORY.name
    _add_entries(mapping, "", contents, f"{_LABEL} {next(_numbers)}", {})
    return contents


def _add_entries(
    mapping: Mapping[Any, Any],
    prefix: str,
    contents: Contents,
    file: str,
    storages: dict[object, Storage],
) -> None:
    if prefix.count(".") > MAX_DEPTH:
        raise over_limit(_LABEL, f"entries nested more than {MAX_DEPTH} deep")
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if isinstance(value, list | tuple) and not all(
            isinstance(item, str | int | float) for item in value
        ):
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            contents.entries.add(name)
            _add_entries(value, name + ".", contents, file, storages)
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            contents.add(_tensor(name, value, contents, file, storages))
        elif value is None or isinstance(value, str | int | float):
            contents.metadata[name] = value


def _tensor(
    name: str, value: Any, contents: Contents, file: str, storages: dict[object, Storage]
) -> Tensor:
    if hasattr(value, "data_ptr"):  # torch's
        value = value.dequantize() if value.is_quantized else value.detach()
        value = value.to_dense() if str(value.layout) != "torch.strided" else value
        identity: object = (
            value.data_ptr(),
            value.stride(),
            value.shape,
            value.dtype,
            value.device,
            value.is_conj(),
            value.is_neg(),
        )
    else:
        identity, value = id(value), np.asarray(value)
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
    dtype_name = str(value.dtype).removeprefix("torch.")
    dtype, shape = DTYPES.get(dtype_name), tuple(value.shape)
    if dtype is None or dtype.block_elements > 1 or getattr(value, "is_meta", False):
        return Tensor(name, dtype or DType(dtype_name), shape)
    if identity not in storages:
        address = Address(file, embedded=len(storages))
        contents.openers[address] = partial(_ArrayBytes, address, value, dtype.block_bytes)
        storages[identity] = Storage(address, 0, dtype.bytes_for(prod(shape)))
    return Tensor(name, dtype, shape, storages[identity])
