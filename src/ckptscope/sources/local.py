"""Files on this machine."""

import os
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import PurePath

from ckptscope.model.errors import AccessError, damage, from_os_error
from ckptscope.model.tensors import Address
from ckptscope.model.words import size_text
from ckptscope.sources.base import Source
from ckptscope.sources.location import Entity, Location, is_ignored_folder

# Where the Hugging Face cache and git-annex keep the files that a folder's links stand for.
_CONTENT_STORE = re.compile(r"/blobs/([0-9a-f]{2}/)?[^/]+$|/\.git/annex/objects/")


class LocalFile(Source):
    def __init__(self, path: str, shown: str) -> None:
        try:
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise from_os_error(error, shown) from None
        super().__init__(Address(shown), os.fstat(self._file.fileno()).st_size)
        self._lock = threading.Lock()

    def close(self) -> None:
        self._file.close()

    def _read(self, offset: int, length: int) -> bytes:
        if self._file.closed:
            raise AccessError(f"{self} is closed", "read inside the `with` block that opened it")
        try:
            data = self._read_once(offset, length)
            while len(data) < length:  # one call gives at most 2 GiB
                more = self._read_once(offset + len(data), length - len(data))
                if not more:
                    raise AccessError(f"{self} shrank while it was read", "wait until it is saved")
                data += more
        except OSError as error:
            raise from_os_error(error, self) from None
        return data

    def _read_once(self, offset: int, length: int) -> bytes:
        if hasattr(os, "pread"):
            return os.pread(self._file.fileno(), length, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(length)


class LocalPath(Location):
    """Links are never resolved to find siblings: a cache snapshot is nothing but links."""

    def __init__(self, path: str, shown: str | None = None) -> None:
        super().__init__(shown or path)
        self.path = path

    @property
    def name(self) -> str:
        return PurePath(str(self)).name

    @property
    def parent(self) -> "LocalPath":
        return LocalPath(os.path.dirname(self.path) or os.curdir)

    def child(self, relative: str) -> "LocalPath":
        relative = relative.replace("/", os.sep)
        return LocalPath(relative if self.path == os.curdir else os.path.join(self.path, relative))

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
        try:
            return list(_walk(self.path, "", frozenset(), recursive))
        except OSError as error:
            raise from_os_error(error, error.filename) from None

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


def _walk(folder: str, prefix: str, above: frozenset[str], recursive: bool) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link back up
        return
    with os.scandir(folder) as scan:
        entries = list(scan)
    for entry in entries:
        if not os.path.isdir(entry):
            if os.path.isfile(entry) or entry.is_symlink():
                yield prefix + entry.name
        elif recursive and not is_ignored_folder(entry.name):
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real}, recursive)
