"""Writes the zip archive that `torch.save` makes of a state dict, without torch."""

import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from math import prod
from typing import IO

from ckptscope.commands.convert.conversion import WrittenTensor
from ckptscope.core.shapes import row_major

_STORAGE_CLASSES = {
    "float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16",
    "int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte",
    "bool": "Bool", "complex64": "ComplexFloat", "complex128": "ComplexDouble",
}  # fmt: skip
# These came after torch stopped adding a class of storage for each dtype.
_UNTYPED = (
    "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu",
    "uint16", "uint32", "uint64",
)  # fmt: skip
TORCH_DTYPES = frozenset({*_STORAGE_CLASSES, *_UNTYPED})

_ROOT = "archive"
_ALIGNMENT = 64  # of each member's data, so that `mmap=True` gives aligned tensors
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_PADDING_FIELD = struct.Struct("<2sH")  # torch's own id, and the number of bytes that follow

# The few opcodes of pickle's protocol 2 that a state dict takes.
_PROTOCOL_2, _STOP = b"\x80\x02", b"."
_MARK, _TUPLE, _EMPTY_DICT, _SET_ITEM = b"(", b"t", b"}", b"s"
_GLOBAL, _CALL, _PERSISTENT_ID = b"c", b"R", b"Q"
_FALSE, _TEXT, _INT32, _LONG = b"\x89", b"X", b"J", b"\x8a"


class TorchArchive:
    """An archive whose storages are being written, in their order. `torch_archive` makes one."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, stack: ExitStack) -> None:
        self._file = file
        self._archive = archive
        self._open_member = stack
        self._storages = 0
        self._member = file

    def add(self, name: str) -> IO[bytes]:
        """End the member that is being written, and start another."""
        self._open_member.close()
        info = zipfile.ZipInfo(f"{_ROOT}/{name}")
        header_bytes = _LOCAL_HEADER_BYTES + len(info.filename) + _ZIP64_FIELD_BYTES
        padding = -(self._file.tell() + header_bytes + _PADDING_FIELD.size) % _ALIGNMENT
        info.extra = _PADDING_FIELD.pack(b"FB", padding) + bytes(padding)
        return self._open_member.enter_context(self._archive.open(info, "w", force_zip64=True))

    def storage(self, number: int) -> IO[bytes]:
        """Return the member for a storage. Any earlier one that was skipped is empty."""
        while self._storages <= number:
            self._member = self.add(f"data/{self._storages}")
            self._storages += 1
        return self._member


@contextmanager
def torch_archive(
    file: IO[bytes], tensors: Sequence[WrittenTensor], storages: Mapping[str, int]
) -> Iterator[TorchArchive]:
    """Write a state dict, whose storages the block fills.

    Args:
        file: An empty file.
        tensors: In the state dict's order.
        storages: The number of each tensor's storage, by name. Tied tensors have the same.
    """
    with zipfile.ZipFile(file, "w") as zipped, ExitStack() as open_member:
        archive = TorchArchive(file, zipped, open_member)
        archive.add("data.pkl").write(_pickled(tensors, storages))
        archive.add("byteorder").write(b"little")
        yield archive
        archive.storage(max(storages.values()))
        archive.add("version").write(b"3\n")


def _pickled(tensors: Sequence[WrittenTensor], storages: Mapping[str, int]) -> bytes:
    items = (
        _text(tensor.name) + _tensor(tensor, storages[tensor.name]) + _SET_ITEM
        for tensor in tensors
    )
    return _PROTOCOL_2 + _EMPTY_DICT + b"".join(items) + _STOP


def _tensor(tensor: WrittenTensor, number: int) -> bytes:
    """Return the call that rebuilds a tensor from the whole of a storage."""
    offset, requires_grad = _integer(0), _FALSE
    shape = _tuple(*map(_integer, tensor.shape))
    strides = _tuple(*map(_integer, row_major(tensor.shape)))
    hooks = _call(_global("collections", "OrderedDict"))
    view = (offset, shape, strides, requires_grad, hooks)

    if tensor.dtype in _STORAGE_CLASSES:
        kind = _global("torch", f"{_STORAGE_CLASSES[tensor.dtype]}Storage")
        storage = _storage(kind, number, prod(tensor.shape))
        return _call(_global("torch._utils", "_rebuild_tensor_v2"), storage, *view)
    storage = _storage(_global("torch.storage", "UntypedStorage"), number, tensor.bytes)
    dtype = _global("torch", tensor.dtype)
    return _call(_global("torch._utils", "_rebuild_tensor_v3"), storage, *view, dtype)


def _storage(kind: bytes, number: int, length: int) -> bytes:
    fields = (_text("storage"), kind, _text(str(number)), _text("cpu"), _integer(length))
    return _tuple(*fields) + _PERSISTENT_ID


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + _tuple(*arguments) + _CALL


def _global(module: str, name: str) -> bytes:
    return _GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return _MARK + b"".join(items) + _TUPLE


def _text(text: str) -> bytes:
    data = text.encode("utf-8", "surrogatepass")
    return _TEXT + struct.pack("<I", len(data)) + data


def _integer(number: int) -> bytes:
    if number < 1 << 31:
        return _INT32 + struct.pack("<i", number)
    length = number.bit_length() // 8 + 1  # with room for a sign
    return _LONG + bytes([length]) + number.to_bytes(length, "little")
