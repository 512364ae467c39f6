"""The layout of files whose own names lead to their index: TensorFlow's, and Keras's shards.

The index is a format's main file, and its reader opens the others.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptscope.core.errors import NotFoundError
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import format_named, without_index
from ckptscope.layouts.layout import Layout, Reading
from ckptscope.sources.location import Location


class _Member(NamedTuple):
    """A kind of file that belongs to an index.

    Attributes:
        path: A pattern for its path.
        index_path: The index's path, as a replacement for that pattern.
        needs_index: Whether such a name always has an index, so that an absent one is an error.
    """

    path: str
    index_path: str
    needs_index: bool = False


_MEMBERS = (
    _Member(r"(.*)\.data-\d{5}-of-\d{5}", r"\1.index", needs_index=True),
    _Member(r"(.*)\.meta", r"\1.index"),
    _Member(r"(.*/|)saved_model\.pb", r"\1variables/variables.index"),
    _Member(r"(.*)_\d{5}\.weights\.h5", r"\1.weights.json"),  # the number may be an epoch's
)


class NamedIndexes(Layout):
    """An index, whichever of its files is named."""

    def claims_name(self, name: str) -> bool:
        """Return whether a file is named as TensorFlow's data."""
        return _index_of(name)[1]

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return the files whose index is there, and all but one of those whose index is lost."""
        represented = set(names)  # the indexes that some file stands for
        secondary = set()
        for path in names:
            index, needs_index = _index_of(path)
            if index in represented:
                secondary.add(path)
            elif needs_index:
                represented.add(index)
        return secondary

    def read(self, reading: Reading) -> Contents | None:
        """Read the index that a file belongs to; None if it has none."""
        name, needs_index = _index_of(reading.file.name)
        if not name:
            return None
        index = reading.file.parent.child(name)
        if index.exists():
            with suppress(NotFoundError):  # a URL is taken to exist until it is read
                contents = reading.files.read(index)
                reading.place = index
                return contents
        if not needs_index:
            return None
        message = f"{reading.file} is the data of a TensorFlow checkpoint whose {name} is missing"
        hint = "copy it too; it holds the names and shapes"
        return without_index(reading.file, format_named(name), message, hint)


def _index_of(path: str) -> tuple[str, bool]:
    """Return the path of a file's index, or nothing; and whether there must be one."""
    for member in _MEMBERS:
        if found := re.fullmatch(member.path, path):
            return found.expand(member.index_path), member.needs_index
    return "", False


LAYOUT = NamedIndexes()
