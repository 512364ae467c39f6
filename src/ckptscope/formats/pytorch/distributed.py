"""`torch.distributed.checkpoint`: a pickled index, and files of small `torch.save` archives."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from math import prod
from typing import Any

from ckptscope.core.errors import DamageError, NotFoundError, malformed
from ckptscope.core.formatting import plural
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor, Tiled
from ckptscope.formats import registry
from ckptscope.formats.contents import Checksum, Contents, checked_shape, checksums_of
from ckptscope.formats.pytorch.archive import Archive, read_saved
from ckptscope.formats.pytorch.opcodes import Pickle
from ckptscope.formats.pytorch.records import (
    STRUCTURE_ERRORS,
    Record,
    attributes_of,
    fields_of,
    pairs_of,
)
from ckptscope.formats.pytorch.storages import checked_count, named_dtype
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.zip import LOCAL_MAGIC, read_index

_MOST_FETCHED = 32


def read_distributed(
    index: Pickle, open_sibling: Callable[[str], Source], unpickling: Unpickling
) -> None:
    contents = unpickling.contents
    contents.details["container"] = "distributed checkpoint"
    attributes = attributes_of(index.root)
    files = _DataFiles(open_sibling, contents)
    try:
        places = {
            (attributes_of(key)["fqn"], _size(attributes_of(key).get("offset"), index)): place
            for key, place in pairs_of(attributes["storage_data"])
            if type(attributes_of(key)["fqn"]) is str
        }
        described = fields_of(attributes["state_dict_metadata"])
    except STRUCTURE_ERRORS:
        raise malformed(index.source, "it is not a whole index of a checkpoint") from None

    unread = 0
    for name, description in described.items():
        try:
            if "size" in attributes_of(description):
                contents.add(_tensor(name, attributes_of(description), places, files, index))
            elif not _read_pickled(
                name, files.archive(attributes_of(places[name, ()])), unpickling
            ):
                contents.metadata[name] = "<not read>"
                unread += 1
        except STRUCTURE_ERRORS:
            contents.flag("malformed", "an impossible index entry", name)
    # Saving flattens nested dictionaries, and the planner remembers their keys.
    for path in fields_of(attributes.get("planner_data")).values():
        keys = [key for key in path[:-1][:4] if type(key) is str] if type(path) is tuple else []
        contents.entries.update(accumulate(keys, lambda outer, key: f"{outer}.{key}"))
    files.report()
    if unread:
        message = f"{contents.label} has {plural(unread, 'pickle')} in its data files, not examined"
        contents.report("not-checked", message)


def _read_pickled(name: str, source: Source | None, unpickling: Unpickling) -> bool:
    """An entry that is no tensor. There may be thousands, so only a few are fetched from afar."""
    if source is None or (source.remote and len(unpickling.contents.metadata) >= _MOST_FETCHED):
        return False
    if source.read_some(0, 4) != LOCAL_MAGIC:
        return False
    with unpickling.contents.surviving_damage():
        read_saved(Archive(source, unpickling), name)
    return True


def _size(value: Any, index: Pickle) -> Shape:
    return checked_shape(value.args[0] if type(value) is Record else value or (), index.source)


def _tensor(
    name: str,
    description: dict[str, Any],
    places: dict[tuple[str, Shape], Any],
    files: "_DataFiles",
    index: Pickle,
) -> Tensor:
    properties = description["properties"]
    dtype = named_dtype(attributes_of(properties).get("dtype") or properties.state[0])
    shape = _size(description["size"], index)
    tiles, origins = [], []
    for chunk in map(attributes_of, description["chunks"]):
        origin, extent = _size(chunk["offsets"], index), _size(chunk["sizes"], index)
        if any(a + b > size for a, b, size in zip(origin, extent, shape, strict=True)):
            raise ValueError
        place = attributes_of(places[name, origin])
        storage = files.storage(name, place, dtype.bytes_for(prod(extent)))
        tiles.append(Tensor(name, dtype, extent, storage))
        origins.append(origin)
    if len(tiles) == 1 and tiles[0].shape == shape:
        return tiles[0]
    if sum(tile.elements for tile in tiles) < prod(shape):
        files.contents.flag("missing-shard", "parts that no rank's file holds", name)
    return Tensor(name, dtype, shape, assembly=Tiled(tuple(tiles), tuple(origins)))


class _DataFiles:
    def __init__(self, open_sibling: Callable[[str], Source], contents: Contents) -> None:
        self.contents = contents
        self._open_sibling = open_sibling
        self._sources: dict[str, Source | None] = {}
        self._needed: dict[str, int] = {}
        self._bundles: dict[str, dict[str, Storage]] = {}

    def archive(self, place: dict[str, Any]) -> Source | None:
        """The small archive at a place; None where it is lost."""
        name, offset, length = _place(place)
        source = self._open(name)
        self._needed[name] = max(self._needed.get(name, 0), offset + length)
        if source is None or offset + length > source.size:
            return None
        return Slice(source, offset, length, source.member_address(f"archive at {offset}"))

    def storage(self, tensor_name: str, place: dict[str, Any], size: int) -> Storage:
        name, offset, length = _place(place)
        if name not in self._bundles:
            self._bundles[name] = self._bundle(name, offset)
        if (bundled := self._bundles[name].get(tensor_name)) and bundled.size == size:
            return bundled
        if archive := self.archive(place):
            self.contents.checksums.append(partial(_checksums, archive))
        source = self._sources[name]
        address, missing = source.address if source else Address(name), 0 if archive else size
        return Storage(address, offset, size, missing, False, Encoding.TORCH_ARCHIVE, length)

    def _bundle(self, name: str, offset: int) -> dict[str, Storage]:
        """Saved in safetensors form, a file's tensors all lie in one such file, at its end."""
        source = self._open(name)
        if source is None or source.read_some(offset + 8, 2) != b'{"':
            return {}
        bundle = Contents(str(source))
        registry.read(Slice(source, offset, source.size - offset), bundle)
        self.contents.findings += [item for item in bundle.findings if item.is_damage]
        return {
            tensor.name: storage._replace(offset=offset + storage.offset)
            for tensor in bundle.tensors
            for storage in tensor.storages
        }

    def report(self) -> None:
        for name, source in self._sources.items():
            if source and self._needed.get(name, 0) > source.size:
                self.contents.report_cut(source, self._needed[name])

    def _open(self, name: str) -> Source | None:
        if name not in self._sources:
            self._sources[name] = None
            try:
                source = self._sources[name] = self._open_sibling(name)
                self.contents.keep(source)
            except NotFoundError:
                self.contents.report(
                    "missing-shard", f"{self.contents.label} lacks its file {name}"
                )
            except DamageError as error:
                self.contents.findings.append(error.finding)
        return self._sources[name]


def _place(place: dict[str, Any]) -> tuple[str, int, int]:
    if type(place["relative_path"]) is not str:
        raise ValueError
    return place["relative_path"], checked_count(place["offset"]), checked_count(place["length"])


def _checksums(archive: Source) -> list[Checksum]:
    index = read_index(archive)
    return checksums_of(archive, index.entries if index else [])
