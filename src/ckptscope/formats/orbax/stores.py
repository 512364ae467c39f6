"""Finds the bytes under a key of an Orbax checkpoint: in a file of that name, or a database."""

from typing import Protocol

from ckptscope.core.errors import NotFoundError, damage, malformed, over_limit
from ckptscope.core.formatting import clip
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.formats.contents import Contents
from ckptscope.formats.orbax.ocdbt import Range, newest_root, read_node
from ckptscope.sources.base import Memory, Slice, Source

MANIFEST = "manifest.ocdbt"
COPY_ALL = "copy the whole folder, once the save is done"
_MOST_KEYS = 2 * MAX_TENSORS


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


class Database:
    """An OCDBT database: a manifest that leads to a B-tree, whose leaves lead to the values."""

    def __init__(self, manifest: Source, contents: Contents) -> None:
        self._manifest = manifest
        self._contents = contents
        self._values: dict[bytes, bytes | Range] = {}
        self._nodes_seen: set[Range] = set()
        if root := newest_root(manifest):
            self._take_in(root, prefix=b"", depth=0)

    def get(self, key: str) -> Source | None:
        """Return the value of a key in the newest version, if it has one."""
        value = self._values.get(key.encode(errors="replace"))
        if isinstance(value, Range):
            return self._open(value)
        return None if value is None else Memory(self._manifest.address, value)

    def _take_in(self, place: Range, prefix: bytes, depth: int) -> None:
        """Take in the values under a node."""
        if depth > MAX_DEPTH or place in self._nodes_seen:
            raise malformed(self._manifest, "its tree leads back into itself")
        self._nodes_seen.add(place)
        node = read_node(self._open(place), place.base)
        self._values.update((prefix + key, value) for key, value in node.values)
        if len(self._values) > _MOST_KEYS:
            raise over_limit(self._manifest, f"more than {_MOST_KEYS:,} keys")
        for common, child in node.children:
            self._take_in(child, prefix + common, depth + 1)

    def _open(self, value: Range) -> Source:
        path = value.path.decode(errors="replace")
        file = Files(self._contents).get(path)
        if file is None:
            message = f"{self._contents.label} keeps data in {clip(path)}, which is missing"
            raise damage("missing-shard", message, COPY_ALL)
        if value.offset + value.size > file.size:
            raise damage("truncated", f"{file} is truncated, after {file.size:,} bytes")
        return Slice(file, value.offset, value.size)
