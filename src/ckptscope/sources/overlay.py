"""Shows a folder as it would be after some of its files are changed, without writing any."""

import posixpath
from collections.abc import Mapping

from ckptscope.core.errors import AccessError, from_os_error
from ckptscope.core.tensors import Address
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.location import Location, PathKind

# By its path from the folder, each file's new bytes; or None for one that is removed.
NewFiles = Mapping[str, Source | None]


class Spliced(Source):
    """A file with a new header: those bytes, and then the old file from some position on.

    Attributes:
        header: The new bytes.
        rest: What is kept of the old file.
    """

    def __init__(self, header: bytes, old: Source, kept_from: int) -> None:
        self.header = header
        self.rest = Slice(old, kept_from, max(0, old.size - kept_from))
        super().__init__(old.address, len(header) + self.rest.size, old.remote)

    def _read(self, offset: int, length: int) -> bytes:
        start = self.header[offset : offset + length]
        if len(start) == length:
            return start
        rest = self.rest.read_at(offset + len(start) - len(self.header), length - len(start))
        return start + rest


class Overlay(Location):
    """A path in or beside a folder, in which some files are new, replaced or removed."""

    def __init__(self, real: Location, folder: Location, new_files: NewFiles) -> None:
        super().__init__(str(real))
        self.remote, self.listable = real.remote, real.listable
        self._real = real
        self._folder = folder
        self._new_files = new_files
        self._new_by_location = {folder.child(path): new for path, new in new_files.items()}

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self._real.name

    @property
    def parent(self) -> "Overlay":
        """The folder that holds it."""
        return Overlay(self._real.parent, self._folder, self._new_files)

    def child(self, relative: str) -> "Overlay":
        """Return a path under this folder."""
        return Overlay(self._real.child(relative), self._folder, self._new_files)

    def kind(self) -> PathKind:
        """Return whether it is a file or a folder."""
        if self._real not in self._new_by_location:
            return self._real.kind()
        self.open()  # raises if the file is removed
        return PathKind.FILE

    def open(self) -> Source:
        """Open the file's bytes, as they would be."""
        if self._real not in self._new_by_location:
            return self._real.open()
        new = self._new_by_location[self._real]
        if new is None:
            raise from_os_error(FileNotFoundError(), self)
        return Slice(new, 0, new.size, Address(str(self)))  # closing this leaves `new` open

    def files(self, recursive: bool = True) -> list[str]:
        """List a folder's files, as they would be."""
        return self._with_changes(self._real.files(recursive), recursive)

    def walk(self, recursive: bool = True) -> tuple[list[str], list[AccessError]]:
        """List a folder's files, and give an error for each subfolder that can't be read."""
        names, errors = self._real.walk(recursive)
        return self._with_changes(names, recursive), errors

    def _with_changes(self, names: list[str], recursive: bool) -> list[str]:
        listed = dict.fromkeys(names)
        for path, new in self._new_files.items():
            name = path
            if self._real != self._folder or not recursive:
                if self._folder.child(path).parent != self._real:
                    continue
                name = posixpath.basename(path)
            if new is None:
                listed.pop(name, None)
            else:
                listed[name] = None
        return list(listed)

    def _may_refer_to(self, sibling: Location) -> bool:
        assert isinstance(sibling, Overlay)
        return self._real._may_refer_to(sibling._real)
