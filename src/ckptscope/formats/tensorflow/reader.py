"""Lists the tensors that a checkpoint's index names, in the data files beside it."""

from functools import partial
from math import prod
from pathlib import PurePath

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip, natural_order
from ckptscope.core.shapes import Shape, form_grid
from ckptscope.core.tensors import Storage, Tensor, Tiled
from ckptscope.formats.contents import Checksum, Contents
from ckptscope.formats.data_files import DataFiles
from ckptscope.formats.tensorflow import INDEX, entries
from ckptscope.formats.tensorflow.entries import WHOLE_AXIS, Entry
from ckptscope.formats.tensorflow.names import with_names
from ckptscope.formats.tensorflow.table import Table
from ckptscope.formats.unread import is_unread, unknown_array
from ckptscope.sources.base import Slice, Source

_DTYPES = {
    1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 8: "complex64",
    9: "int64", 10: "bool", 11: "int8", 12: "uint8", 13: "int32", 14: "bfloat16", 15: "int16",
    16: "uint16", 17: "uint16", 18: "complex128", 19: "float16", 22: "uint32", 23: "uint64",
    24: "float8_e5m2", 25: "float8_e4m3fn", 26: "float8_e4m3fnuz", 28: "float8_e5m2fnuz",
}  # fmt: skip
_NO_NUMBERS = {7: "text", 21: "an object's state"}  # by their codes
_IN_SAVED_MODEL = ("variables", f"variables{INDEX}")
_OBJECT_GRAPH = b"_CHECKPOINTABLE_OBJECT_GRAPH"


def read_checkpoint(index: Source, contents: Contents) -> None:
    """List a checkpoint's tensors, and report the data files that are lost or cut."""
    _Reader(index, contents).read()


class _Reader:
    """The reader of one checkpoint."""

    def __init__(self, index: Source, contents: Contents) -> None:
        self._index = index
        self._contents = contents
        table = dict(Table(index).entries())
        if b"" not in table:
            raise malformed(index, "it has no header")
        self._header = entries.parse_header(table.pop(b""), index)
        self._entries = {key: entries.parse_entry(value, index) for key, value in table.items()}
        self._files = DataFiles(contents, "missing-shard")
        self._checksums: list[Checksum] = []

    def read(self) -> None:
        contents = self._contents
        contents.checksums.append(self._checksums.copy)
        tensors = {}
        for key, entry in self._entries.items():
            name = key.decode(errors="backslashreplace")
            if key.startswith(b"\0") or key == _OBJECT_GRAPH:  # the first is a slice's
                continue
            if entry.type_code in _NO_NUMBERS:
                self._storage(name, entry)
                contents.metadata[name] = f"<{_NO_NUMBERS[entry.type_code]}>"
            elif entry.slices:
                tensors[name] = self._joined(key, name, entry)
            else:
                tensors[name] = self._tensor(name, entry)

        named = with_names(tensors, self._variable_names())
        for tensor in sorted(named, key=lambda tensor: natural_order(tensor.name)):
            if is_unread(tensor):
                contents.add_unread(tensor.name, tensor)
            else:
                contents.add(tensor)
        self._files.report()
        if PurePath(self._index.address.file).parts[-2:] == _IN_SAVED_MODEL:
            contents.report("not-checked", f"{contents.label}: the SavedModel's graph")

    def _tensor(self, name: str, entry: Entry) -> Tensor:
        storage = self._storage(name, entry)
        if entry.type_code not in _DTYPES:
            return unknown_array(f"TensorFlow's {entry.type_code}", storage, entry.shape)
        dtype = DTYPES[_DTYPES[entry.type_code]]
        if dtype.bytes_for(prod(entry.shape)) != entry.size:
            raise malformed(self._index, f"{clip(name)} has the wrong size for its shape")
        if entry.size and not storage.missing:
            storage = self._with_checksum(storage, entry)
        return Tensor(name, dtype, entry.shape, storage)

    def _storage(self, name: str, entry: Entry) -> Storage:
        shards = self._header.shards
        if entry.shard >= shards:
            raise malformed(self._index, f"{clip(name)} has a shard number that is out of range")
        prefix = PurePath(self._index.address.file).name.removesuffix(INDEX)
        file = f"{prefix}.data-{entry.shard:05}-of-{shards:05}"
        storage = self._files.storage(name, file, entry.offset, entry.size)
        return storage._replace(big_endian=self._header.big_endian)

    def _with_checksum(self, storage: Storage, entry: Entry) -> Storage:
        """Return a tensor's bytes at an address of their own, for which their CRC is recorded."""
        file = self._contents.openers[storage.address]()
        address = file.member_address(f"at byte {entry.offset:,}")
        opener = partial(Slice, file, entry.offset, entry.size, address)
        self._contents.openers[address] = opener
        checksum = Checksum(address, entry.size, entry.crc32c, opener, is_castagnoli=True)
        self._checksums.append(checksum)
        return storage._replace(address=address, offset=0)

    def _joined(self, key: bytes, name: str, entry: Entry) -> Tensor:
        """Return a variable that was saved in slices."""
        misfit = malformed(self._index, f"the slices of {clip(name)} don't match its shape")
        tiles: dict[Shape, Tensor] = {}  # by origin
        for piece in entry.slices:
            own = self._entries.get(entries.key_of_slice(key, piece))
            if own is None or own.type_code != entry.type_code or len(piece) != len(entry.shape):
                raise misfit
            sides = zip(piece, entry.shape, strict=True)
            shape = tuple(size if length == WHOLE_AXIS else length for (_, length), size in sides)
            if own.shape != shape:
                raise misfit
            tiles[tuple(start for start, _ in piece)] = self._tensor(name, own)
        if not form_grid([(origin, tile.shape) for origin, tile in tiles.items()], entry.shape):
            raise misfit
        assembly = Tiled(tuple(tiles.values()), tuple(tiles))
        return Tensor(name, assembly.parts[0].dtype, entry.shape, assembly=assembly)

    def _variable_names(self) -> dict[str, str]:
        """Return each variable's own name, by its key. A string tensor of the data holds them."""
        entry = self._entries.get(_OBJECT_GRAPH)
        if entry is None or entry.slices:
            return {}
        storage = self._storage(_OBJECT_GRAPH.decode(), entry)
        if storage.missing:
            return {}
        file = self._contents.openers[storage.address]()
        data = Slice(file, entry.offset, entry.size).read_all()
        graph = entries.only_string(data, entry.crc32c)
        if graph is None:
            message = f"checksum mismatch in the object graph of {file}"
            self._contents.report("checksum-mismatch", message)
            return {}
        return dict(entries.variable_names(graph, file))
