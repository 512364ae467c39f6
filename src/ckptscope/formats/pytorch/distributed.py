"""Reads `torch.distributed.checkpoint`: a pickled index, and files of small torch archives."""

import re
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.errors import DamageError, NotFoundError, malformed
from ckptscope.core.formatting import plural
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor, Tiled
from ckptscope.formats.contents import Checksum, Contents, checked_shape, checksums_of
from ckptscope.formats.pytorch.archive import Archive, read_saved
from ckptscope.formats.pytorch.records import (
    STRUCTURE_ERRORS,
    Record,
    attributes_of,
    fields_of,
    pairs_of,
)
from ckptscope.formats.pytorch.storages import checked_count, named_dtype
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.safetensors import reader as safetensors
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.zip import LOCAL_MAGIC, read_index

_MOST_FETCHED = 32  # of the entries that are not tensors; there may be thousands
_DEEPEST_ENTRY = 4


class _Place(NamedTuple):
    """Where in the data files a chunk of a tensor, or another value, lies."""

    file: str
    offset: int
    length: int


def read_distributed(
    source: Source, open_sibling: Callable[[str], Source], unpickling: Unpickling
) -> None:
    """List the checkpoint whose index, `.metadata`, is in `source`."""
    contents = unpickling.contents
    index = attributes_of(unpickling.load_whole(source).root)
    contents.details["container"] = "distributed checkpoint"
    try:
        places = _pickled_places(index["storage_data"], source)
        descriptions = fields_of(index["state_dict_metadata"])
    except STRUCTURE_ERRORS:
        raise malformed(source, "it is not a whole index of a checkpoint") from None

    files = _DataFiles(places, open_sibling, contents)
    unread = 0
    for name, description in descriptions.items():
        attributes = attributes_of(description)
        try:
            if "size" in attributes:
                contents.add(_make_tensor(name, attributes, files, source))
            elif not _read_pickled(name, files, unpickling):
                contents.metadata[name] = "<not read>"
                unread += 1
        except STRUCTURE_ERRORS:
            contents.flag("malformed", "an impossible index entry", name)
    contents.entries |= _nested_entries(index.get("planner_data"))
    files.report_damage()
    if files.ranks > 1:
        contents.details["ranks"] = files.ranks
    if unread:
        message = f"{contents.label} has {plural(unread, 'pickle')} in its data files, not examined"
        contents.report("not-checked", message)


def _pickled_places(storage_data: Record, index: Source) -> dict[tuple[str, Shape], Any]:
    """Return the record of each chunk's place, by its tensor's name and its origin there."""
    places = {}
    for key, place in pairs_of(storage_data):
        chunk = attributes_of(key)
        name = chunk["fqn"]
        if type(name) is str:
            origin = _shape(chunk.get("offset"), index)
            places[name, origin] = place
    return places


def _shape(size: Any, index: Source) -> Shape:
    """Return the numbers of a `torch.Size`, or none for None."""
    if type(size) is Record:
        return checked_shape(size.args[0], index)
    return checked_shape(size or (), index)


def _nested_entries(planner_data: Any) -> set[str]:
    """Return the paths of the dictionaries that saving flattened, which the planner remembers."""
    entries = set()
    for path in fields_of(planner_data).values():
        if type(path) is not tuple:
            continue
        parents = path[:-1]
        keys = [key for key in parents[:_DEEPEST_ENTRY] if type(key) is str]
        for depth in range(1, len(keys) + 1):
            entries.add(".".join(keys[:depth]))
    return entries


def _read_pickled(name: str, files: "_DataFiles", unpickling: Unpickling) -> bool:
    """List an entry that is not a tensor, and return whether it was there to be read.

    From a remote file, only the first few are fetched.
    """
    contents = unpickling.contents
    source = files.archive(files.place(name, ()))
    if source is None:
        return False
    if source.remote and len(contents.metadata) >= _MOST_FETCHED:
        return False
    if source.read_some(0, 4) != LOCAL_MAGIC:
        return False
    with contents.surviving_damage():
        read_saved(Archive(source, unpickling), name)
    return True


def _make_tensor(
    name: str, description: dict[str, Any], files: "_DataFiles", index: Source
) -> Tensor:
    """Return a tensor that is made up of the chunks that the ranks saved."""
    properties = description["properties"]
    dtype = named_dtype(attributes_of(properties).get("dtype") or properties.state[0])
    shape = _shape(description["size"], index)
    tiles = []
    origins = []
    for chunk in map(attributes_of, description["chunks"]):
        origin = _shape(chunk["offsets"], index)
        extent = _shape(chunk["sizes"], index)
        for start, length, size in zip(origin, extent, shape, strict=True):
            if start + length > size:
                raise ValueError
        storage = files.storage(name, origin, dtype.bytes_for(prod(extent)))
        tiles.append(Tensor(name, dtype, extent, storage))
        origins.append(origin)
    if len(tiles) == 1 and tiles[0].shape == shape:
        return tiles[0]
    if sum(tile.elements for tile in tiles) < prod(shape):
        files.contents.flag("missing-shard", "parts that no rank's file holds", name)
    return Tensor(name, dtype, shape, assembly=Tiled(tuple(tiles), tuple(origins)))


class _DataFiles:
    """The ranks' files, each opened when it is first needed."""

    def __init__(
        self,
        places: dict[tuple[str, Shape], Any],
        open_sibling: Callable[[str], Source],
        contents: Contents,
    ) -> None:
        self.contents = contents
        self._places = places
        self._open_sibling = open_sibling
        self._sources: dict[str, Source | None] = {}
        self._needed_sizes: dict[str, int] = {}
        self._safetensors: dict[str, dict[str, Storage]] = {}

    @property
    def ranks(self) -> int:
        """How many ranks the names of the files show, which are `__RANK_NUMBER.distcp`."""
        names = filter(None, (re.match(r"__(\d{1,6})_", file) for file in self._sources))
        return max((int(name[1]) + 1 for name in names), default=1)

    def place(self, name: str, origin: Shape) -> _Place:
        """Return where the index says that a chunk lies."""
        fields = attributes_of(self._places[name, origin])
        file = fields["relative_path"]
        if type(file) is not str:
            raise ValueError
        return _Place(file, checked_count(fields["offset"]), checked_count(fields["length"]))

    def archive(self, place: _Place) -> Source | None:
        """Return the small archive at a place; None where it is lost."""
        file, offset, length = place
        source = self._open(file)
        self._needed_sizes[file] = max(self._needed_sizes.get(file, 0), offset + length)
        if source is None or offset + length > source.size:
            return None
        return Slice(source, offset, length, source.member_address(f"archive at {offset}"))

    def storage(self, name: str, origin: Shape, size: int) -> Storage:
        """Return the storage of a chunk of `size` bytes, which may be lost."""
        place = self.place(name, origin)
        file, offset, length = place
        if file not in self._safetensors:
            self._safetensors[file] = self._read_safetensors(file, offset)
        plain = self._safetensors[file].get(name)
        if plain and plain.size == size:
            return plain

        missing = size
        archive = self.archive(place)
        if archive:
            missing = 0
            self.contents.checksums.append(partial(_checksums, archive))
        source = self._sources[file]
        address = source.address if source else Address(file)
        return Storage(
            address, offset, size, missing, encoding=Encoding.TORCH_ARCHIVE, encoded_size=length
        )

    def report_damage(self) -> None:
        """Report each file that is shorter than the index says."""
        for file, source in self._sources.items():
            needed = self._needed_sizes.get(file, 0)
            if source and needed > source.size:
                self.contents.report_cut(source, needed)

    def _read_safetensors(self, file: str, offset: int) -> dict[str, Storage]:
        """Return the storages of a file that was saved in safetensors form; none for any other.

        Its tensors then all lie in one safetensors file, from `offset` to its end.
        """
        source = self._open(file)
        if source is None or source.read_some(offset + 8, 2) != b'{"':
            return {}
        inner = Contents(str(source))
        with inner.surviving_damage():
            safetensors.read(Slice(source, offset, source.size - offset), inner)
        inner.finish()
        self.contents.findings += [item for item in inner.findings if item.is_damage]
        storages = {}
        for tensor in inner.tensors:
            for storage in tensor.storages:
                storages[tensor.name] = storage._replace(offset=offset + storage.offset)
        return storages

    def _open(self, file: str) -> Source | None:
        """Return a file; None if it can't be opened, which is reported once."""
        if file in self._sources:
            return self._sources[file]
        source = None
        try:
            source = self._open_sibling(file)
            self.contents.keep(source)
        except NotFoundError:
            self.contents.report("missing-shard", f"{self.contents.label} lacks its file {file}")
        except DamageError as error:
            self.contents.findings.append(error.finding)
        self._sources[file] = source
        return source


def _checksums(archive: Source) -> list[Checksum]:
    index = read_index(archive)
    if index is None:
        return []
    return checksums_of(archive, index.entries)
