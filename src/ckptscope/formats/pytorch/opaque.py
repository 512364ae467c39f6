"""Decides which of a pickle's byte strings may be weights, in a layout that we don't know."""

import codecs
import re
from typing import NamedTuple

from ckptscope.core.formatting import some_of
from ckptscope.core.tensors import Tensor, stored_bytes
from ckptscope.formats.contents import Contents
from ckptscope.formats.pytorch.embedded import Embedded
from ckptscope.formats.pytorch.records import Blob, Record, attributes_of, class_name, size_of
from ckptscope.formats.unread import unread_data
from ckptscope.sources.base import Source

_LONGEST_BESIDE_TENSORS = 256  # up to here, bytes beside tensors are a digest, a key or a seed
_LONGEST_ALONE = 64  # the same, in a file without tensors
# Attachments, such as a tokenizer's model, are together small: a share of the tensors' bytes,
# within these bounds.
_ATTACHMENT_SHARE = 0.1
_ALWAYS_SMALL = 1 << 20
_NEVER_SMALL = 16 << 20
_SAMPLE_BYTES = 4096
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_ARRAY_CLASS = re.compile(r"array|tensor|matrix", re.I)
# torch's place for a module's own bookkeeping, where Transformer Engine keeps a byte stream.
_EXTRA_STATE = "_extra_state"


class _ByteString(NamedTuple):
    path: str
    data: bytes | Blob
    size: int
    within: Source
    is_in_array: bool = False


class OpaqueBytes:
    """The byte strings that one file's pickles hold outside any tensor."""

    def __init__(self, contents: Contents, embedded: Embedded) -> None:
        self._contents = contents
        self._embedded = embedded
        self._found: list[_ByteString] = []

    def __len__(self) -> int:
        return len(self._found)

    def note(self, path: str, data: bytes | Blob, within: Source) -> None:
        """Remember a byte string, unless it is text or a module's bookkeeping."""
        if _EXTRA_STATE not in path and not _is_text(data):
            self._found.append(_ByteString(path or "value", data, size_of(data), within))

    def note_owner(self, first: int, owner: Record) -> None:
        """Note the object that holds the strings from number `first` on.

        Those of an array may be weights, however short they are.
        """
        if first < len(self._found) and _may_be_array(owner):
            self._found[first:] = [item._replace(is_in_array=True) for item in self._found[first:]]

    def report(self) -> None:
        """List a stand-in for each string that may be weights, and name the attachments.

        Only the whole file tells the two apart, so this comes after all its tensors are listed.
        """
        contents = self._contents
        suspects = self._long_or_in_arrays()
        attachments = _attachments(suspects, contents)
        if attachments:
            names = some_of([item.path for item in attachments])
            message = f"{contents.label} has raw bytes beside its weights, not examined: {names}"
            contents.report("not-checked", message)
        harmless = set(attachments)
        for item in suspects:
            if item not in harmless:
                storage = self._embedded.locate(item.data, item.within)
                contents.add_unread(item.path, unread_data("raw bytes", storage))

    def _long_or_in_arrays(self) -> list[_ByteString]:
        longest_harmless = _LONGEST_ALONE
        if self._contents.tensors:
            longest_harmless = _LONGEST_BESIDE_TENSORS
        return [item for item in self._found if item.is_in_array or item.size > longest_harmless]


def _attachments(strings: list[_ByteString], contents: Contents) -> list[_ByteString]:
    """Return the strings that lie outside every entry with tensors, if together they are small."""
    if not strings or not _keeps_tensors_in_entries(contents):
        return []
    holders = {_top_key(tensor.name) for tensor in contents.tensors}
    last_keys = {tensor.name.rpartition(".")[2] for tensor in contents.tensors}
    outside = [
        item
        for item in strings
        if _top_key(item.path) not in holders and not _resembles_tensor(item, last_keys)
    ]
    if sum(item.size for item in outside) > _attachment_limit(contents.tensors):
        return []
    return outside


def _keeps_tensors_in_entries(contents: Contents) -> bool:
    """Return whether most tensor data lies in entries. If not, the file itself is a state dict."""
    nested = [tensor for tensor in contents.tensors if _top_key(tensor.name) in contents.entries]
    return 2 * stored_bytes(nested) > stored_bytes(contents.tensors)


def _top_key(path: str) -> str:
    return path.partition(".")[0]


def _resembles_tensor(item: _ByteString, last_keys: set[str]) -> bool:
    """Return whether a string is an array's, or under a key that names tensors, as `bias` may."""
    keys = [key for key in item.path.split(".") if not key.isdigit()]
    return item.is_in_array or not last_keys.isdisjoint(keys)


def _attachment_limit(tensors: list[Tensor]) -> float:
    share = _ATTACHMENT_SHARE * stored_bytes(tensors)
    return min(max(share, _ALWAYS_SMALL), _NEVER_SMALL)


def _may_be_array(record: Record) -> bool:
    """Return whether an object has a shape, or a class that is named as arrays are."""
    names = [record.name, *map(class_name, record.args)]  # a function may be given the class
    short_names = [name.rpartition(".")[2] for name in names]
    if any(map(_ARRAY_CLASS.search, short_names)):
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
