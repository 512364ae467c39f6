"""Walks an HDF5 file with h5py, in a worker. It asks for the file's bytes, and is given no path.

HDF5 has three ways to read other files: links, external storage and virtual datasets. Each is
reported here, before h5py could follow it.
"""

import io
import json
import sys
from collections.abc import Iterator
from functools import lru_cache
from math import prod
from typing import Any

import h5py

_BLOCK_BYTES = 16 << 10  # h5py reads a few hundred at a time, here and there
_BLOCKS_HELD = 512

Facts = dict[str, Any]


class Walking:
    """The tasks of h5py."""

    def start(self, size: int, stated_size: int) -> None:
        """Begin with a file. One that is cut seems whole to h5py, until it is read there."""
        self._groups = _groups_in(_ParentsFile(size, max(size, stated_size)))

    def next_group(self) -> Facts | None:
        """Describe the next group. Each comes before those inside it, and the root first."""
        return next(self._groups, None)


def _groups_in(file: io.RawIOBase) -> Iterator[Facts]:
    with h5py.File(file, "r") as root:
        yield from _groups_from(root, [])


def _groups_from(group: Any, path: list[str]) -> Iterator[Facts]:
    datasets, subgroups = {}, {}
    for key in group.id:
        if group.id.links.get_info(key).type != h5py.h5l.TYPE_HARD or b"/" in key:
            datasets[_text(key)] = {"leads_elsewhere": "is a link"}
        elif isinstance(member := group[key], h5py.Group):
            subgroups[_text(key)] = member
        elif isinstance(member, h5py.Dataset):
            datasets[_text(key)] = _facts_of(member)
    yield {
        "path": path,
        "address": h5py.h5o.get_info(group.id).addr,
        "attributes": _text_attributes(group),
        "datasets": datasets,
        "subgroups": list(subgroups),
    }
    for name, subgroup in subgroups.items():
        yield from _groups_from(subgroup, [*path, name])


def _facts_of(dataset: Any) -> Facts:
    creation = dataset.id.get_create_plist()
    if creation.get_layout() == h5py.h5d.VIRTUAL:
        return {"leads_elsewhere": "is a virtual dataset"}
    if creation.get_external_count():
        return {"leads_elsewhere": "has external storage"}
    if h5py.check_string_dtype(dataset.dtype) or dataset.shape is None:
        return {"is_text": True}

    is_written = dataset.id.get_storage_size() > 0 or dataset.size == 0
    if is_written and dataset.chunks:  # h5py would fill an absent one with zeros
        sides = zip(dataset.shape, dataset.chunks, strict=True)
        is_written = dataset.id.get_num_chunks() >= prod(-(-size // side) for size, side in sides)
    return {
        "shape": dataset.shape,
        "code": dataset.dtype.str,
        "type_name": _text_attributes(dataset).get("dtype"),
        "offset": dataset.id.get_offset(),
        "stored_size": dataset.id.get_storage_size(),
        "is_written": is_written,
    }


def _text_attributes(item: Any) -> dict[str, str | list[str]]:
    attributes: dict[str, str | list[str]] = {}
    for key, value in item.attrs.items():
        if isinstance(value, str | bytes):
            attributes[_text(key)] = _text(value)
        elif getattr(value, "ndim", 0) == 1:
            attributes[_text(key)] = [_text(own) for own in value]
    return attributes


def _text(value: object) -> str:
    data = value if isinstance(value, bytes) else str(value).encode(errors="surrogateescape")
    return data.decode(errors="backslashreplace")


class _ParentsFile(io.RawIOBase):
    """The file that the parent process has open, which may be remote or in an archive."""

    def __init__(self, size: int, apparent_size: int) -> None:
        self._size = size
        self._apparent_size = apparent_size
        self._position = 0
        self._block = lru_cache(_BLOCKS_HELD)(self._fetch_block)

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._apparent_size if whence == io.SEEK_END else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = self._position + len(buffer)
        if end > self._size:
            raise OSError("it refers to bytes after its end")
        first, skipped = divmod(self._position, _BLOCK_BYTES)
        blocks = map(self._block, range(first, (end - 1) // _BLOCK_BYTES + 1))
        memoryview(buffer).cast("B")[:] = b"".join(blocks)[skipped : skipped + len(buffer)]
        self._position = end
        return len(buffer)

    def _fetch_block(self, number: int) -> bytes:
        start = number * _BLOCK_BYTES
        length = min(_BLOCK_BYTES, self._size - start)
        print(json.dumps({"read": [start, length]}), flush=True)
        return sys.stdin.buffer.read(length)
