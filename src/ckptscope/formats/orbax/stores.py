"""Finds the bytes under a key of an Orbax checkpoint: in a file of that name, or in its database.

tensorstore parses the database, and is never given a path. It sees only bytes that were read here,
so no path in a file can lead it out of the folder, and every kind of URL works.
"""

from collections.abc import Iterator
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from ckptscope.core.errors import (
    DamageError,
    NotFoundError,
    damage,
    malformed,
    missing_package,
    over_limit,
)
from ckptscope.core.formatting import clip
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.formats.contents import Contents
from ckptscope.sources.base import Memory, Slice, Source

MANIFEST = "manifest.ocdbt"
_MOST_KEYS = 10 * MAX_TENSORS


def import_tensorstore(needer: object) -> ModuleType:
    """Return the library that Orbax stores arrays with, which is an extra."""
    try:
        import tensorstore
    except ImportError:
        need = f"{needer} is an Orbax checkpoint, so it needs tensorstore (the extra `orbax`)"
        raise missing_package(need, "tensorstore") from None
    return tensorstore


class KeyValueStore(Protocol):
    """Where a checkpoint keeps each array's description and chunks."""

    def get(self, key: str) -> Source | None:
        """Return the bytes under a key, or None if there is no such key.

        Raises:
            DamageError: They lie in a file that is lost, cut or outside the folder.
        """


class Files:
    """A store in which each key is a file's path."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def get(self, key: str) -> Source | None:
        """Return the file at a path in the checkpoint's folder, if there is one."""
        try:
            return self._contents.open_sibling(key)
        except NotFoundError:
            return None


class _Range(NamedTuple):
    """Some bytes of one of a database's files, whose path is `base` and then `relative`."""

    base: str
    relative: str
    offset: int
    size: int

    @classmethod
    def of(cls, location: str) -> "_Range":
        _, base, relative, offset, size = location.split(":")
        return cls(base, relative, int(offset), int(size))

    @property
    def path(self) -> str:
        return unquote(self.base + self.relative)


class Database:
    """An OCDBT database: a manifest that leads to a B-tree, whose leaves lead to the values."""

    def __init__(self, manifest: Source, contents: Contents) -> None:
        self._manifest = manifest
        self._contents = contents
        self._files = Files(contents)
        self._tensorstore = import_tensorstore(contents.label)
        self._nodes_seen: set[_Range] = set()

    def get(self, key: str) -> Source | None:
        """Return the value of a key in the newest version, if it has one."""
        value = self._values.get(key.encode(errors="replace"))
        if isinstance(value, _Range):
            return self._open(value)
        return None if value is None else Memory(self._manifest.address, value)

    @cached_property
    def _values(self) -> dict[bytes, bytes | _Range]:
        manifest = self._parsed(self._manifest, MANIFEST)
        values = {}
        for version in manifest["versions"][-1:]:
            if location := version["root"].get("location"):
                for key, value in self._entries_under(_Range.of(location), b"", depth=0):
                    values[key] = value
                    if len(values) > _MOST_KEYS:
                        raise over_limit(self._manifest, f"more than {_MOST_KEYS:,} chunks")
        return values

    def _entries_under(
        self, node: _Range, prefix: bytes, depth: int
    ) -> Iterator[tuple[bytes, bytes | _Range]]:
        if depth > MAX_DEPTH or node in self._nodes_seen:
            raise malformed(self._manifest, "its tree leads back into itself")
        self._nodes_seen.add(node)
        from_start = f"btreenode:{node.base}:{node.relative}:0:{node.size}"
        for entry in self._parsed(self._open(node), node.path, from_start)["entries"]:
            if "location" in entry:
                child = _Range.of(entry["location"])
                child_prefix = prefix + entry["subtree_common_prefix"]
                yield from self._entries_under(child, child_prefix, depth + 1)
            elif "indirect_value" in entry:
                yield prefix + entry["key"], _Range.of(entry["indirect_value"])
            else:
                yield prefix + entry["key"], entry["inline_value"]

    def _parsed(self, source: Source, path: str, location: str | None = None) -> Any:
        """Return a manifest or a node as plain data. tensorstore verifies its CRC."""
        tensorstore = self._tensorstore
        in_memory = tensorstore.KvStore.open("memory://").result()
        data = source.read_all()
        try:
            in_memory[path] = data
            return tensorstore.ocdbt.dump(in_memory, location).result()
        except ValueError as error:
            raise unreadable(source, error) from None

    def _open(self, value: _Range) -> Source:
        file = self._files.get(value.path)
        if file is None:
            message = f"{self._contents.label} keeps data in {clip(value.path)}, which is missing"
            raise damage("missing-shard", message, "copy the whole folder, once the save is done")
        if value.offset + value.size > file.size:
            raise damage("truncated", f"{file} is truncated, after {file.size:,} bytes")
        return Slice(file, value.offset, value.size)


def unreadable(source: object, error: Exception) -> DamageError:
    """Return the error for bytes that tensorstore refuses."""
    reason, _, _ = str(error).partition(" [")  # before its source locations
    if "CRC" in reason or "checksum" in reason.lower():
        return damage("checksum-mismatch", f"checksum mismatch in {source}")
    return malformed(source, f"tensorstore says {clip(reason.rpartition(': ')[2], 120)!r}")
