"""Changes the keys of a GGUF header. Everything else is kept byte for byte."""

import struct
from typing import Any

from ckptscope.formats.gguf.fields import ARRAY, STRING, TYPES, Fields
from ckptscope.formats.gguf.reader import COUNTS_START, aligned, read_version
from ckptscope.formats.gguf.types import ALIGNMENT, DEFAULT_ALIGNMENT
from ckptscope.sources.base import Memory, Source

_ID_BY_TYPE = {name: type_id for type_id, (name, _) in TYPES.items()}


class Header:
    """The header of a sound GGUF, whose keys can be set and removed.

    A type is named as `Contents.metadata_types` names it, such as `uint32` or `string[]`.

    Attributes:
        data_start: Where the tensors' data starts in the file that was read.
    """

    def __init__(self, source: Source) -> None:
        self._address = source.address
        self._start = source.read_at(0, COUNTS_START)
        self._version, self._big_endian = read_version(source)
        fields = Fields(source, COUNTS_START, self._big_endian, self._version)
        self._tensor_count, key_count = fields.count(), fields.count()

        def bytes_since(position: int) -> bytes:
            return source.read_at(position, fields.cursor.position - position)

        # For each key: its name as stored, and its type with its value.
        self._entries: dict[str, tuple[bytes, bytes]] = {}
        for _ in range(key_count):
            start = fields.cursor.position
            key = fields.string()
            name, start = bytes_since(start), fields.cursor.position
            fields.value()
            self._entries[key] = (name, bytes_since(start))

        start = fields.cursor.position
        for _ in range(self._tensor_count):
            fields.string()
            for _ in range(fields.uint32()):
                fields.count()
            fields.uint32(), fields.uint64()  # its type, and its offset from the data's start
        self._table = bytes_since(start)
        self._alignment = self.get(ALIGNMENT) or DEFAULT_ALIGNMENT
        self.data_start = aligned(fields.cursor.position, self._alignment)

    def keys(self) -> list[str]:
        """Return its keys, in the file's order."""
        return list(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def type_of(self, key: str) -> str:
        """Return the type of a key that it has."""
        return self._fields_of(key).next_type()

    def get(self, key: str) -> Any:
        """Return a key's whole value, or None if it has no such key."""
        if key not in self._entries:
            return None
        return self._fields_of(key).value(whole=True)

    def set(self, key: str, type_name: str, value: Any) -> None:
        """Give a key a value. Raise `struct.error` or OverflowError if its type can't hold that."""
        item_type = _ID_BY_TYPE[type_name.removesuffix("[]")]
        if type_name.endswith("[]"):
            items = b"".join(self._item(item_type, item) for item in value)
            stored = self._pack("II", ARRAY, item_type) + self._count(len(value)) + items
        else:
            stored = self._pack("I", item_type) + self._item(item_type, value)
        self._entries[key] = (self._item(STRING, key), stored)

    def set_items(self, key: str, indexes: range, value: Any) -> None:
        """Give some items of an array one value. Raise as `set` does."""
        name, stored = self._entries[key]
        fields = self._fields_of(key)
        _, item_type = fields.uint32(), fields.uint32()
        fields.count()
        fields.skip_items(item_type, indexes.start)
        start = fields.cursor.position
        fields.skip_items(item_type, len(indexes))
        items = self._item(item_type, value) * len(indexes)
        self._entries[key] = (name, stored[:start] + items + stored[fields.cursor.position :])

    def copy(self, key: str, other: "Header") -> bool:
        """Copy a key's bytes from another header. Return False if their encodings differ."""
        if (self._big_endian, self._version == 1) != (other._big_endian, other._version == 1):
            return False
        self._entries[key] = other._entries[key]
        return True

    def remove(self, key: str) -> None:
        """Remove a key that it has."""
        del self._entries[key]

    def to_bytes(self) -> bytes:
        """Return all that comes before the tensors' data, with its padding."""
        counts = self._count(self._tensor_count) + self._count(len(self._entries))
        entries = (part for entry in self._entries.values() for part in entry)
        header = b"".join((self._start, counts, *entries, self._table))
        return header + bytes(-len(header) % self._alignment)

    def _fields_of(self, key: str) -> Fields:
        _, stored = self._entries[key]
        return Fields(Memory(self._address, stored), 0, self._big_endian, self._version)

    def _item(self, type_id: int, value: Any) -> bytes:
        if type_id == STRING:
            data: bytes = value.encode()
            return self._count(len(data)) + data
        _, code = TYPES[type_id]
        return self._pack(code, value)

    def _count(self, count: int) -> bytes:
        return self._pack("I" if self._version == 1 else "Q", count)

    def _pack(self, codes: str, *numbers: object) -> bytes:
        return struct.pack((">" if self._big_endian else "<") + codes, *numbers)
