"""Parses the manifest and the B-tree nodes of an OCDBT database, which Orbax keeps its arrays in.

Each is a list of entries, stored column by column.
"""

from typing import NamedTuple

import google_crc32c

from ckptscope.core.errors import DamageError, damage, malformed, over_limit, truncated
from ckptscope.core.limits import MAX_HEADER_BYTES
from ckptscope.formats.orbax.extra import import_extra
from ckptscope.formats.protobuf import varint_at
from ckptscope.sources.base import Source

_MANIFEST_MAGIC = bytes.fromhex("0cdb3a2a")
_NODE_MAGIC = bytes.fromhex("0cdb20de")
_MAGIC, _LENGTH, _VERSION, _COMPRESSION = slice(4), slice(4, 12), 12, 13  # in the header
_HEADER_BYTES = 14
_CRC_BYTES = 4
_UUID_BYTES = 16
_LEVEL_BYTES = 4
_ZSTD = 1
_NO_ROOT = (1 << 64) - 1  # the offset of an empty tree


class Range(NamedTuple):
    """Some bytes of one of a database's files. Paths in a node there start from `base`."""

    path: bytes
    base: bytes
    offset: int
    size: int


class Node(NamedTuple):
    """A node of the tree, whose keys lack the prefix that its parent gives.

    Attributes:
        values: In a leaf, each key with its value, or with where that lies.
        children: In any other node, each child with the prefix of its keys.
    """

    values: list[tuple[bytes, bytes | Range]]
    children: list[tuple[bytes, Range]]


def newest_root(manifest: Source) -> Range | None:
    """Return the root of the newest version; None if that is empty."""
    body = _Body(manifest, _MANIFEST_MAGIC)
    body.take(_UUID_BYTES)
    is_numbered, _most_inline_bytes, _most_node_bytes, _arity, compression = body.numbers(5)
    if is_numbered:
        raise malformed(manifest, "it uses numbered manifests, which Orbax never writes")
    if compression == _ZSTD:
        body.take(_LEVEL_BYTES)
    files = body.files(base=b"")
    count = body.count()
    _generations, _heights = body.numbers(count), body.take(count)
    roots = list(zip(body.numbers(count), body.numbers(count), body.numbers(count), strict=True))
    if not roots or roots[-1][1] == _NO_ROOT:
        return None
    return body.range_in(files, *roots[-1])


def read_node(source: Source, base: bytes) -> Node:
    """Parse a node, whose own file has this base."""
    body = _Body(source, _NODE_MAGIC)
    (height,) = body.take(1)
    files = body.files(base)
    count = body.count()
    shared, lengths = body.shared_lengths(count), body.numbers(count)
    if height == 0:
        return Node(_values(body, body.strings(shared, lengths), files), [])

    common_lengths = body.numbers(count)
    keys = body.strings(shared, lengths)
    prefixes = [key[:length] for key, length in zip(keys, common_lengths, strict=True)]
    places = zip(body.numbers(count), body.numbers(count), body.numbers(count), strict=True)
    children = [body.range_in(files, *place) for place in places]
    return Node([], list(zip(prefixes, children, strict=True)))


def _values(
    body: "_Body", keys: list[bytes], files: list[Range]
) -> list[tuple[bytes, bytes | Range]]:
    sizes, are_elsewhere = body.numbers(len(keys)), body.numbers(len(keys))
    elsewhere = len(keys) - are_elsewhere.count(0)
    places = zip(body.numbers(elsewhere), body.numbers(elsewhere), strict=True)
    values: list[tuple[bytes, bytes | Range]] = []
    for key, size, is_elsewhere in zip(keys, sizes, are_elsewhere, strict=True):
        if is_elsewhere:
            values.append((key, body.range_in(files, *next(places), size)))
        else:
            values.append((key, body.take(size)))
    return values


class _Body:
    """A position in what lies between a header and a CRC, once that is verified and inflated."""

    def __init__(self, source: Source, magic: bytes) -> None:
        self._source = source
        self._at = 0
        header = source.read_at(0, _HEADER_BYTES)
        if header[_MAGIC] != magic or header[_VERSION] != 0:
            raise self._nonsense()
        stated_size = int.from_bytes(header[_LENGTH], "little")
        if stated_size > source.size:
            raise truncated(source, stated_size, source.size)
        data = source.read_all()
        if google_crc32c.value(data[:-_CRC_BYTES]) != int.from_bytes(data[-_CRC_BYTES:], "little"):
            raise damage("checksum-mismatch", f"checksum mismatch in {source}")
        self._data = data[_HEADER_BYTES:-_CRC_BYTES]
        if header[_COMPRESSION] == _ZSTD:
            self._data = self._inflated(self._data)

    def take(self, length: int) -> bytes:
        """Return the next bytes."""
        if self._at + length > len(self._data):
            raise self._nonsense()
        self._at += length
        return self._data[self._at - length : self._at]

    def numbers(self, count: int) -> list[int]:
        """Return a column of varints."""
        numbers = []
        try:
            for _ in range(count):
                number, self._at = varint_at(self._data, self._at)
                numbers.append(number)
        except (IndexError, ValueError):
            raise self._nonsense() from None
        return numbers

    def count(self) -> int:
        """Return the number of entries that follow."""
        return self.numbers(1)[0]

    def shared_lengths(self, count: int) -> list[int]:
        """Return the length of the prefix that each string shares with the one before it."""
        return [0, *self.numbers(count - 1)][:count]

    def strings(self, shared: list[int], lengths: list[int]) -> list[bytes]:
        """Return a column of strings, each of which goes on from a prefix of the one before."""
        if sum(shared) > MAX_HEADER_BYTES:
            raise over_limit(self._source, "its keys are too large once expanded")
        strings = [b""]
        for kept, length in zip(shared, lengths, strict=True):
            strings.append(strings[-1][:kept] + self.take(length))
        return strings[1:]

    def files(self, base: bytes) -> list[Range]:
        """Return the table of the files that the entries refer to, each as an empty range."""
        count = self.count()
        shared, lengths = self.shared_lengths(count), self.numbers(count)
        base_lengths = self.numbers(count)
        paths = zip(self.strings(shared, lengths), base_lengths, strict=True)
        return [Range(base + path, base + path[:length], 0, 0) for path, length in paths]

    def range_in(self, files: list[Range], number: int, offset: int, size: int) -> Range:
        """Return a range of one of the files in that table."""
        if number >= len(files):
            raise self._nonsense()
        return files[number]._replace(offset=offset, size=size)

    def _inflated(self, data: bytes) -> bytes:
        zstandard = import_extra("zstandard", self._source)
        inflated = bytearray()
        try:
            for piece in zstandard.ZstdDecompressor().read_to_iter(data):
                inflated += piece
                if len(inflated) > MAX_HEADER_BYTES:
                    raise over_limit(self._source, "a node of its database is too large")
        except zstandard.ZstdError:
            raise self._nonsense() from None
        return bytes(inflated)

    def _nonsense(self) -> DamageError:
        return malformed(self._source, "its database makes no sense")
