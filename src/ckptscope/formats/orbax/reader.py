"""Lists the arrays of an Orbax checkpoint, from the tree in its `_METADATA`."""

from collections import defaultdict
from contextlib import suppress
from math import prod
from pathlib import PurePath
from typing import Any

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import (
    DamageError,
    ForbiddenError,
    damage,
    malformed,
    nested_too_deep,
    over_limit,
)
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.core.tensors import Address, Role, Storage, Tensor, Tiled
from ckptscope.formats.contents import Contents
from ckptscope.formats.jax_trees import OPTIMIZER_KEYS, Path, add_leaves
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.orbax.chunks import DecodedChunk, RecentChunks
from ckptscope.formats.orbax.stores import COPY_ALL, MANIFEST, Database, Files, KeyValueStore
from ckptscope.formats.orbax.zarr import DESCRIPTIONS, Array, Chunk, read_array
from ckptscope.formats.unread import unread_data
from ckptscope.sources.base import Source

_NO_ARRAYS = ("None", "Dict", "List", "Tuple", "NamedTuple")  # kinds of leaf
_STRINGS = "_strings.json"
_SIDE_FILES = ("_sharding", "array_metadatas/process_0")  # JSON, which a save may lack
_AGGREGATE = "checkpoint"  # a MessagePack file, in which older releases kept small leaves


def read_checkpoint(source: Source, contents: Contents) -> None:
    """List the arrays that a `_METADATA` names, and report the chunks that are lost."""
    metadata = json_object(source.read_all(), source)
    contents.metadata |= bounded(_table(metadata.get("custom_metadata")), source)
    reader = _Reader(source, metadata, contents)
    arrays = {}
    try:
        for leaf in _table(metadata["tree_metadata"]).values():
            path = _path_of(leaf, source)
            if array := reader.read_leaf(path, _table(leaf.get("value_metadata"))):
                arrays[path] = array
    finally:
        if PurePath(source.address.file).parent.name in OPTIMIZER_KEYS:  # an item of a manager's
            arrays = {path: own._replace(role=Role.OPTIMIZER) for path, own in arrays.items()}
        add_leaves(arrays, contents)
        reader.report()
    _read_side_files(reader.has_strings, contents)


def _read_side_files(has_strings: bool, contents: Contents) -> None:
    """Take the tree's strings as metadata, and raise for a file on which restoring would fail."""
    files = Files(contents)
    for name in _SIDE_FILES:
        with suppress(ForbiddenError):  # as an object store answers for an absent file
            if file := files.get(name):
                json_object(file.read_all(), file)
    if has_strings:
        file = files.get(_STRINGS)
        if file is None:
            raise damage("missing-file", f"{contents.label} has no {_STRINGS} beside it", COPY_ALL)
        contents.metadata |= bounded(json_object(file.read_all(), file), file)


def _table(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _path_of(leaf: Any, source: Source) -> Path:
    try:
        path = tuple(str(level["key"]) for level in leaf["key_metadata"])
    except (KeyError, TypeError):
        raise malformed(source, "a leaf of its tree has no keys") from None
    if len(path) > MAX_DEPTH:
        raise nested_too_deep(source, "entries")
    return path


class _Reader:
    """The reader of one checkpoint's arrays. `has_strings` says whether it met such a leaf."""

    def __init__(self, source: Source, metadata: dict[str, Any], contents: Contents) -> None:
        self.has_strings = False
        self._source = source
        self._contents = contents
        self._version = 3 if metadata.get("use_zarr3") else 2
        self._stores_every_chunk = metadata.get("store_array_data_equal_to_fill_value") is True
        self._store = self._open_store(metadata.get("use_ocdbt"))
        self._chunks_seen = 0
        self._recent_chunks = RecentChunks()
        self._damaged: dict[Finding, set[str]] = defaultdict(set)  # the tensors that each affects

    def read_leaf(self, path: Path, value: dict[str, Any]) -> Tensor | None:
        """Return a leaf's array; None if it has none, or that can't be listed."""
        name = ".".join(path)
        if value.get("value_type") in _NO_ARRAYS:
            return None
        if value.get("value_type") == "string":
            self.has_strings |= not value.get("skip_deserialize")
            return None
        if value.get("skip_deserialize"):
            self._contents.add_unread(name, unread_data(f"a value in the file `{_AGGREGATE}`"))
            return None
        description = self._store.get(f"{name}/{DESCRIPTIONS[self._version]}")
        if description is None:
            self._contents.partial = True
            self._contents.flag("missing-shard", "no data", name)
            return None

        array = read_array(description, self._version, f"{self._source} ({clip(name)})")
        if array.dtype is None:
            stand_in = unread_data(f"elements of type {clip(array.type_name)}", shape=array.shape)
            self._contents.add_unread(name, stand_in)
            return None
        tensor = self._assembled(name, array, array.dtype)
        if value.get("value_type") == "scalar":  # a Python number, such as a learning rate
            return tensor._replace(role=Role.BUFFER)
        return tensor

    def report(self) -> None:
        """Report each file that is lost or cut, with the affected tensors."""
        for fault, names in self._damaged.items():
            in_order = tuple(sorted(names))
            message = f"{fault.message} ({some_of(in_order)})"
            self._contents.findings.append(fault._replace(message=message, tensors=in_order))

    def _open_store(self, uses_database: object) -> KeyValueStore:
        files = Files(self._contents)
        manifest = None if uses_database is False else files.get(MANIFEST)
        self._contents.details["container"] = f"Zarr {self._version}"
        if manifest:
            self._contents.details["container"] += " in OCDBT"
            return Database(manifest, self._contents)
        if uses_database:  # it is written last, so an unfinished save lacks it too
            raise damage("missing-file", f"{self._source} has no {MANIFEST} beside it", COPY_ALL)
        return files

    def _assembled(self, name: str, array: Array, dtype: DType) -> Tensor:
        self._chunks_seen += prod(array.chunk_counts)
        if self._chunks_seen > MAX_TENSORS:
            raise over_limit(self._source, f"more than {MAX_TENSORS:,} chunks")
        chunks = list(array.chunks()) if prod(array.shape) else []
        tiles = [
            Tensor(name, dtype, chunk.shape, self._storage_of(name, array, chunk, dtype))
            for chunk in chunks
        ]
        if len(tiles) == 1:
            return tiles[0]
        origins = tuple(chunk.origin for chunk in chunks)
        return Tensor(name, dtype, array.shape, assembly=Tiled(tuple(tiles), origins))

    def _storage_of(self, name: str, array: Array, chunk: Chunk, dtype: DType) -> Storage:
        key = f"{name}/{chunk.key}"
        address = Address(self._source.address.file, key)
        size = dtype.bytes_for(prod(chunk.shape))
        try:
            stored = self._stored_chunk(key, array, name)
        except DamageError as error:
            self._damaged[error.finding].add(name)
            return Storage(address, 0, size, missing=size)
        self._contents.keep(DecodedChunk(address, array, chunk, stored, self._recent_chunks))
        return Storage(address, 0, size)

    def _stored_chunk(self, key: str, array: Array, name: str) -> Source | None:
        """Return a chunk's bytes; None where its absence may mean the fill value."""
        stored = self._store.get(key)
        if stored is None:
            label = self._contents.label
            if self._stores_every_chunk or not array.has_fill_value:
                raise damage("missing-shard", f"{label} lacks chunks of its arrays", COPY_ALL)
            message = f"{label}: whether absent chunks were lost, or held only the fill value"
            self._damaged[finding("not-checked", message)].add(name)
        return stored
