"""Files on this machine."""

import os
import re
import stat
import weakref
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from ckptscope.core.errors import AccessError, changed_midway, damage, from_os_error
from ckptscope.core.formatting import size_text
from ckptscope.core.tensors import Address
from ckptscope.sources.base import Source
from ckptscope.sources.descriptors import POOL, Descriptor
from ckptscope.sources.inputs import record_input
from ckptscope.sources.location import Entity, Location, is_ignored_folder

# Where the Hugging Face cache and git-annex keep the files that a folder's links stand for.
_CONTENT_STORE = re.compile(r"/blobs/([0-9a-f]{2}/)?[^/]+$|/\.git/annex/objects/")


_NAMED_BLOB = re.compile(r"(?:/blobs/|sha256[-:])([0-9a-f]{64})$")
# The system's own folders at the root of a disk, which only an administrator may read.
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN", ".Trashes")


class _FileState(NamedTuple):
    size: int
    modified: int


class LocalFile(Source):
    """Reading raises AccessError once the file has been written to, so no result is a blend."""

    def __init__(self, path: str, shown: str) -> None:
        self._path, self._key = os.path.abspath(path), object()
        try:
            self._state = self._state_of(POOL.get(self._key, self._path))
        except OSError as error:
            raise from_os_error(error, shown) from None
        record_input(self._path)
        super().__init__(Address(shown), self._state.size)
        self.version = str(self._state.modified)
        self._release = weakref.finalize(self, POOL.release, self._key)

    def close(self) -> None:
        self._release()

    def _read(self, offset: int, length: int) -> bytes:
        if not self._release.alive:
            raise AccessError(f"{self} is closed", "read inside the `with` block that opened it")
        try:
            descriptor = POOL.get(self._key, self._path)
            data = more = descriptor.read(offset, length)
            while more and len(data) < length:  # one call gives at most 2 GiB
                data += (more := descriptor.read(offset + len(data), length - len(data)))
            if len(data) < length or self._state_of(descriptor) != self._state:
                raise changed_midway(self)
        except OSError as error:
            raise from_os_error(error, self) from None
        return data

    @staticmethod
    def _state_of(descriptor: Descriptor) -> _FileState:
        status = os.fstat(descriptor.number)
        return _FileState(status.st_size, status.st_mtime_ns)


class LocalPath(Location):
    """Links are never resolved to find siblings: a cache snapshot is nothing but links."""

    def __init__(self, path: str, shown: str | None = None) -> None:
        super().__init__(shown or path)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process may have another working folder."""
        return LocalPath, (os.path.abspath(self.path), str(self))

    @property
    def name(self) -> str:
        return PurePath(str(self)).name

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(*(os.path.dirname(path) or os.curdir for path in (self.path, str(self))))

    def child(self, relative: str) -> "LocalPath":
        relative = relative.replace("/", os.sep)
        folders = (self.path, str(self))
        return LocalPath(
            *(relative if f == os.curdir else os.path.join(f, relative) for f in folders)
        )

    def entity(self) -> Entity:
        try:
            mode = os.stat(self.path).st_mode
        except (OSError, ValueError) as error:
            if os.path.islink(self.path):
                return Entity.FILE  # opening it says what the link stood for
            cause = error if isinstance(error, OSError) else FileNotFoundError()
            raise from_os_error(cause, self) from None
        if stat.S_ISDIR(mode):
            return Entity.FOLDER
        if not stat.S_ISREG(mode):
            raise AccessError(f"{self} is not a regular file", "save the data to a file first")
        return Entity.FILE

    def open(self) -> Source:
        if self.entity() is Entity.FOLDER:
            raise AccessError(f"{self} is a folder, not a file", "name a file")
        if not os.path.exists(self.path):
            link = os.readlink(self.path)
            if annexed := re.search(r"annex/objects/.*-s(\d{1,19})-", link):
                size = size_text(int(annexed[1]))
                message = f"{self} is a git-annex link, not the {size} file it stands for"
                raise damage("lfs-pointer", message, "run `git annex get` on it")
            raise damage("missing-file", f"{self} is a link to {link}, which does not exist")
        return LocalFile(self.path, str(self))

    def files(self, recursive: bool = True) -> list[str]:
        names, unreadable = self.walk(recursive)
        if unreadable:
            raise unreadable[0]
        return names

    def walk(self, recursive: bool = True) -> tuple[list[str], list[AccessError]]:
        unreadable: list[AccessError] = []
        try:
            return list(_walk(self.path, "", frozenset(), recursive, unreadable)), unreadable
        except OSError as error:
            raise from_os_error(error, error.filename) from None

    @property
    def named_hash(self) -> str | None:
        target = os.readlink(self.path) if os.path.islink(self.path) else os.path.abspath(self.path)
        found = _NAMED_BLOB.search(target.replace(os.sep, "/"))
        return found and found[1]

    def _may_refer_to(self, sibling: Location) -> bool:
        assert isinstance(sibling, LocalPath)
        if not os.path.lexists(sibling.path):
            return True
        target = PurePath(os.path.realpath(sibling.path))
        return (
            target.is_relative_to(os.path.realpath(self.parent.path))
            or target.parent == PurePath(os.path.realpath(self.path)).parent
            or _CONTENT_STORE.search(target.as_posix()) is not None
        )


def _walk(
    folder: str, prefix: str, above: frozenset[str], recursive: bool, unreadable: list[AccessError]
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up
        return
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if entry.is_file(follow_symlinks=False):  # known from the listing, without a further call
            yield prefix + entry.name
        elif not os.path.isdir(entry):
            if entry.is_symlink():
                yield prefix + entry.name
        elif recursive and not is_ignored_folder(entry.name):
            try:
                yield from _walk(
                    entry.path, f"{prefix}{entry.name}/", above | {real}, recursive, unreadable
                )
            except OSError as error:
                if entry.name not in _SYSTEM_FOLDERS:
                    unreadable.append(from_os_error(error, entry.path))
