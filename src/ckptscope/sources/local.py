"""Opens and lists the files on this machine."""

import os
import re
import stat
import threading
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptscope.core.errors import AccessError, DamageError, changed_midway, damage, from_os_error
from ckptscope.core.formatting import size_text
from ckptscope.core.tensors import Address
from ckptscope.sources.base import Source
from ckptscope.sources.inputs import record_input
from ckptscope.sources.location import Location, PathKind, is_ignored_folder

if TYPE_CHECKING:
    from pathlib import PurePath

# Where the Hugging Face cache and git-annex keep the files that a folder's links stand for.
_CONTENT_STORE = re.compile(r"/blobs/([0-9a-f]{2}/)?[^/]+$|/\.git/annex/objects/")
_ANNEXED_SIZE = re.compile(r"annex/objects/.*-s(\d{1,19})-")
_NAMED_BLOB = re.compile(r"(?:/blobs/|sha256[-:])([0-9a-f]{64})$")
# The system's own folders at the root of a disk, which only an administrator may read.
_SYSTEM_FOLDERS = ("lost+found", "System Volume Information", "$RECYCLE.BIN", ".Trashes")
_MOST_OPEN_FILES = 64


class _FileState(NamedTuple):
    """What changes when a file is written to."""

    size: int
    modified: int


class _Descriptor:
    """An open file. It closes once neither the pool nor a reading thread holds it."""

    _number = -1  # what `__del__` finds if opening fails

    def __init__(self, path: str) -> None:
        self._number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        self._position_lock = threading.Lock()

    def __del__(self) -> None:
        if self._number >= 0:
            os.close(self._number)

    def state(self) -> _FileState:
        status = os.fstat(self._number)
        return _FileState(status.st_size, status.st_mtime_ns)

    def read(self, offset: int, length: int) -> bytes:
        """Read `length` bytes, or fewer if the file ends first."""
        data = self._read_once(offset, length)
        while len(data) < length:  # one call gives at most 2 GiB
            more = self._read_once(offset + len(data), length - len(data))
            if not more:
                break
            data += more
        return data

    def _read_once(self, offset: int, most: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._number, most, offset)
        with self._position_lock:
            os.lseek(self._number, offset, os.SEEK_SET)
            return os.read(self._number, most)


class _DescriptorPool:
    """The files that were used last, kept open, each under its owner's key.

    It is bounded, so that a model may have more shards than a process may have open files.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a finalizer may release a file while the lock is held
        self._open: OrderedDict[object, _Descriptor] = OrderedDict()

    def get(self, key: object, path: str) -> _Descriptor:
        """Return an owner's file, opening it if it is not in the pool."""
        with self._lock:
            descriptor = self._open.get(key)
            if descriptor is None:
                descriptor = _Descriptor(path)
                self._open[key] = descriptor
            self._open.move_to_end(key)
            if len(self._open) > _MOST_OPEN_FILES:
                self._open.popitem(last=False)
            return descriptor

    def release(self, key: object) -> None:
        with self._lock:
            self._open.pop(key, None)


_POOL = _DescriptorPool()


class LocalFile(Source):
    """The bytes of a file on this machine, which messages call `shown`.

    Reading raises AccessError once the file has been written to, so no result mixes two versions.
    """

    def __init__(self, path: str, shown: str) -> None:
        self._path = os.path.abspath(path)
        self._key = object()  # not `self`, which the pool would keep alive
        try:
            self._state = _POOL.get(self._key, self._path).state()
        except OSError as error:
            raise from_os_error(error, shown) from None
        record_input(self._path)
        super().__init__(Address(shown), self._state.size)
        self.version = str(self._state.modified)
        self._release = weakref.finalize(self, _POOL.release, self._key)

    def close(self) -> None:
        """Close the file. Reading it afterwards raises AccessError."""
        self._release()

    def _read(self, offset: int, length: int) -> bytes:
        if not self._release.alive:
            raise AccessError(f"{self} is closed", "read inside the `with` block that opened it")
        try:
            descriptor = _POOL.get(self._key, self._path)
            data = descriptor.read(offset, length)
            if len(data) < length or descriptor.state() != self._state:
                raise changed_midway(self)
        except OSError as error:
            raise from_os_error(error, self) from None
        return data


class LocalPath(Location):
    """A path on this machine, which messages call `shown` if that is given.

    Links are never resolved to find siblings: a cache snapshot is nothing but links.
    """

    def __init__(self, path: str, shown: str | None = None) -> None:
        super().__init__(shown or path)
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the absolute path, since another process may have another working folder."""
        return LocalPath, (os.path.abspath(self.path), str(self))

    @property
    def name(self) -> str:
        """The last part of the path."""
        return _last_part(str(self))

    @property
    def parent(self) -> "LocalPath":
        """The folder that holds it."""
        return LocalPath(_folder_of(self.path), _folder_of(str(self)))

    def child(self, relative: str) -> "LocalPath":
        """Return a path under this folder."""
        relative = relative.replace("/", os.sep)
        return LocalPath(_joined(self.path, relative), _joined(str(self), relative))

    def kind(self) -> PathKind:
        """Return whether it is a file or a folder. A broken link counts as a file."""
        try:
            mode = os.stat(self.path).st_mode
        except OSError as error:
            if os.path.islink(self.path):
                return PathKind.FILE  # opening it says what the link stood for
            raise from_os_error(error, self) from None
        except ValueError:  # no file can have such a name
            raise from_os_error(FileNotFoundError(), self) from None
        if stat.S_ISDIR(mode):
            return PathKind.FOLDER
        if not stat.S_ISREG(mode):
            raise AccessError(f"{self} is not a regular file", "save the data to a file first")
        return PathKind.FILE

    def open(self) -> Source:
        """Open the file's bytes."""
        if self.kind() is PathKind.FOLDER:
            raise AccessError(f"{self} is a folder, not a file", "name a file")
        if not os.path.exists(self.path):
            raise self._broken_link()
        return LocalFile(self.path, str(self))

    def _broken_link(self) -> DamageError:
        link = os.readlink(self.path)
        annexed = _ANNEXED_SIZE.search(link)
        if annexed is None:
            return damage("missing-file", f"{self} is a link to {link}, which does not exist")
        size = size_text(int(annexed[1]))
        message = f"{self} is a git-annex link, not the {size} file it stands for"
        return damage("lfs-pointer", message, "run `git annex get` on it")

    def files(self, recursive: bool = True) -> list[str]:
        """List a folder's files, relative to it."""
        names, unreadable = self.walk(recursive)
        if unreadable:
            raise unreadable[0]
        return names

    def walk(self, recursive: bool = True) -> tuple[list[str], list[AccessError]]:
        """List a folder's files, and give an error for each subfolder that can't be read."""
        walk = _Walk(recursive)
        try:
            walk.visit(self.path, prefix="", ancestors=frozenset())
        except OSError as error:
            raise from_os_error(error, error.filename) from None
        return walk.names, walk.unreadable

    @property
    def named_hash(self) -> str | None:
        """The SHA-256 in the name of this file or its link's target, in a store of blobs."""
        target = os.path.abspath(self.path)
        if os.path.islink(self.path):
            target = os.readlink(self.path)
        blob = _NAMED_BLOB.search(target.replace(os.sep, "/"))
        if blob is None:
            return None
        return blob[1]

    def _may_refer_to(self, sibling: Location) -> bool:
        assert isinstance(sibling, LocalPath)
        if not os.path.lexists(sibling.path):
            return True
        target = _real_path(sibling.path)
        if target.is_relative_to(_real_path(self.parent.path)):
            return True
        if target.parent == _real_path(self.path).parent:  # both are links into one folder
            return True
        return _CONTENT_STORE.search(target.as_posix()) is not None


def _last_part(path: str) -> str:
    """Return a path's name as pathlib would, without the cost of importing pathlib."""
    folder, name = os.path.split(path)
    if name in ("", os.curdir) and folder != path:
        return _last_part(folder)
    return name


def _folder_of(path: str) -> str:
    return os.path.dirname(path) or os.curdir


def _joined(folder: str, relative: str) -> str:
    if folder == os.curdir:
        return relative
    return os.path.join(folder, relative)


def _real_path(path: str) -> "PurePath":
    from pathlib import PurePath  # which a listing seldom needs

    return PurePath(os.path.realpath(path))


class _Walk:
    """A walk through a folder, which follows links and gathers the names of the files."""

    def __init__(self, recursive: bool) -> None:
        self._recursive = recursive
        self.names: list[str] = []
        self.unreadable: list[AccessError] = []

    def visit(self, folder: str, prefix: str, ancestors: frozenset[str]) -> None:
        """Add a folder's files under a prefix. `ancestors` are the real paths that led to it."""
        real_path = os.path.realpath(folder)
        if real_path in ancestors:  # a link back up
            return
        with os.scandir(folder) as scan:
            entries = list(scan)
        for entry in entries:
            if entry.is_file(follow_symlinks=False):  # the listing says, without a further call
                self.names.append(prefix + entry.name)
            elif os.path.isdir(entry):
                self._visit_subfolder(entry, prefix, ancestors | {real_path})
            elif entry.is_symlink():  # to a file, or to nothing
                self.names.append(prefix + entry.name)

    def _visit_subfolder(
        self, entry: "os.DirEntry[str]", prefix: str, ancestors: frozenset[str]
    ) -> None:
        if not self._recursive or is_ignored_folder(entry.name):
            return
        try:
            self.visit(entry.path, f"{prefix}{entry.name}/", ancestors)
        except OSError as error:
            if entry.name not in _SYSTEM_FOLDERS:
                self.unreadable.append(from_os_error(error, entry.path))
