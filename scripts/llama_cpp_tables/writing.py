"""Writes a header as a GGUF whose weights are zeros. Unlike gguf's writer, it writes any fault."""

import struct
from math import prod
from pathlib import Path
from typing import Any

from ckptscope.architectures.llama_cpp.header import Header
from ckptscope.formats.gguf.types import DEFAULT_ALIGNMENT, DTYPE_BY_ID

# By a type's name: its id, and its code for `struct`.
VALUE_TYPES = {
    "uint8": (0, "B"), "int8": (1, "b"), "uint16": (2, "H"), "int16": (3, "h"),
    "uint32": (4, "I"), "int32": (5, "i"), "float32": (6, "f"), "bool": (7, "?"),
    "string": (8, ""), "uint64": (10, "Q"), "int64": (11, "q"), "float64": (12, "d"),
}  # fmt: skip
_ARRAY = 9
_TENSOR_TYPES = {dtype.name: (type_id, dtype) for type_id, dtype in DTYPE_BY_ID.items()}


def write_gguf(path: Path, header: Header) -> Path:
    """Write a sparse file, and return its path."""
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(header.tensors), len(header.values))]
    for key, value in header.values.items():
        parts += [_string(key), _typed(value, header.types[key])]

    offset = 0
    for name, tensor in header.tensors.items():
        type_id, dtype = _TENSOR_TYPES[tensor.dtype]
        rank = len(tensor.shape)
        row = struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], type_id, offset)
        parts += [_string(name), row]
        offset += _padded(dtype.bytes_for(prod(tensor.shape)))

    data = b"".join(parts)
    path.unlink(missing_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.truncate(_padded(len(data)) + offset)
    return path


def _padded(size: int) -> int:
    return size + -size % DEFAULT_ALIGNMENT


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def _typed(value: Any, type_name: str) -> bytes:
    type_id, code = VALUE_TYPES[type_name.removesuffix("[]")]
    if type_name.endswith("[]"):
        items, start = value, struct.pack("<IIQ", _ARRAY, type_id, len(value))
    else:
        items, start = [value], struct.pack("<I", type_id)
    if not code:
        return start + b"".join(map(_string, items))
    return start + struct.pack(f"<{len(items)}{code}", *items)
