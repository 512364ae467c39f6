"""Decides which of a pickle's byte strings may be weights, in a layout that we don't know."""

import codecs
import re
from typing import NamedTuple

from ckptscope.formats.pytorch.records import Blob, Record, attributes_of, class_name
from ckptscope.formats.pytorch.unpickling import Unpickling
from ckptscope.formats.unread import unread_data
from ckptscope.sources.base import Source

_LONGEST_BESIDE_TENSORS = 256  # up to here, bytes beside tensors are a digest, a key or a seed
_LONGEST_ALONE = 64  # the same, for all the bytes of a file without tensors
_LONGEST_SCALAR = 16  # a date, or a token of a vocabulary
_SAMPLE_BYTES = 4096
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_ARRAY_CLASS = re.compile(r"array|tensor|matrix", re.I)
# torch's place for a module's own bookkeeping, where Transformer Engine keeps a byte stream.
_EXTRA_STATE = "_extra_state"


class _ByteString(NamedTuple):
    path: str
    data: bytes | Blob
    size: int
    is_in_array: bool = False


class OpaqueBytes:
    """Gathers the byte strings that a walk meets outside any tensor."""

    def __init__(self, unpickling: Unpickling, source: Source) -> None:
        self._unpickling = unpickling
        self._source = source
        self._found: list[_ByteString] = []

    def __len__(self) -> int:
        return len(self._found)

    def note(self, path: str, data: bytes | Blob) -> None:
        if _EXTRA_STATE not in path and not _is_text(data):
            size = data.size if isinstance(data, Blob) else len(data)
            self._found.append(_ByteString(path, data, size))

    def note_owner(self, first: int, owner: Record) -> None:
        """Say whose the strings from number `first` on are. An array's count, however short."""
        if first < len(self._found) and _may_be_array(owner):
            self._found[first:] = [item._replace(is_in_array=True) for item in self._found[first:]]

    def list_as_unread(self) -> None:
        """Add a stand-in to the file's contents for each string that may be weights."""
        contents, embedded = self._unpickling.contents, self._unpickling.embedded
        longest_harmless = _LONGEST_BESIDE_TENSORS
        total = sum(item.size for item in self._found if item.size > _LONGEST_SCALAR)
        if not contents.tensors and total > _LONGEST_ALONE:
            longest_harmless = _LONGEST_SCALAR
        for item in self._found:
            if item.is_in_array or item.size > longest_harmless:
                stand_in = unread_data("raw bytes", embedded.stored_bytes(item.data, self._source))
                contents.add_unread(item.path or "value", stand_in)


def _may_be_array(record: Record) -> bool:
    """Return whether an object has a shape, or a class that is named as arrays are."""
    names = [record.name, *map(class_name, record.args)]  # a function may be given the class
    if any(_ARRAY_CLASS.search(name.rpartition(".")[2]) for name in names):
        return True
    return "shape" in attributes_of(record)


def _is_text(data: bytes | Blob) -> bool:
    """Return whether bytes start as UTF-8 text does, as Python 2's strings mostly do."""
    if isinstance(data, bytes):
        sample = data[:_SAMPLE_BYTES]
    else:
        sample = data.open().read_some(0, _SAMPLE_BYTES)
        if data.is_text:  # one character for each byte
            sample = sample.decode(errors="ignore").encode("latin-1", "replace")
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(sample)
    except UnicodeError:
        return False
    return _CONTROL_CHARACTER.search(text) is None
