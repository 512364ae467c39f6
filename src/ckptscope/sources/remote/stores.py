"""S3, GCS and every other scheme that fsspec knows."""

import posixpath
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import fsspec

from ckptscope.core.errors import (
    AccessError,
    CkptscopeError,
    ForbiddenError,
    NotFoundError,
    UsageError,
    changed_midway,
    missing_package,
)
from ckptscope.core.formatting import without_secrets
from ckptscope.sources.base import Source
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Entity, Location, is_ignored_folder
from ckptscope.sources.remote.ranged import Ranged, Traffic


def locate_in_store(url: str, traffic: Traffic) -> Location:
    parts = urlsplit(url)
    if parts.scheme == "file":
        return LocalPath(url2pathname(parts.path))
    if parts.scheme not in fsspec.available_protocols() and parts.scheme not in fsspec.registry:
        raise UsageError(f"{parts.scheme}:// is no scheme that fsspec knows", "check its spelling")
    shown = without_secrets(url).rstrip("/")
    with _translated(shown):
        try:
            # A cached filesystem would answer from the listings of an earlier job.
            filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            package = str(getattr(error.__cause__, "name", None) or parts.scheme).partition(".")[0]
            raise missing_package(f"{parts.scheme}:// needs {package}", package) from None
    return StorePath(shown, filesystem, path.rstrip("/"), traffic)


def _located_anew(url: str) -> Location:
    return locate_in_store(url, Traffic())


@contextmanager
def _translated(shown: object) -> Iterator[None]:
    """Each store raises errors of its own, and their text may hold credentials."""
    try:
        yield
    except CkptscopeError:
        raise
    except FileNotFoundError:
        raise NotFoundError(f"{shown} was not found", "check the bucket and the path") from None
    except Exception as error:
        kind = type(error).__name__
        if kind == "FileExpired":
            raise changed_midway(shown) from None
        if isinstance(error, PermissionError) or "Credential" in kind:
            raise ForbiddenError(
                f"access to {shown} is unauthorized", "check your credentials for that store"
            ) from None
        raise AccessError(
            f"can't read {shown}: {kind}", "check the endpoint and your connection"
        ) from None


class StorePath(Location):
    remote = True

    def __init__(self, shown: str, filesystem: Any, path: str, traffic: Traffic) -> None:
        super().__init__(shown)
        self._filesystem, self._path, self._traffic = filesystem, path, traffic

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the URL travels, so that another machine uses credentials of its own."""
        return _located_anew, (str(self),)

    @property
    def parent(self) -> "StorePath":
        return StorePath(
            str(self).rpartition("/")[0],
            self._filesystem,
            posixpath.dirname(self._path),
            self._traffic,
        )

    def child(self, relative: str) -> "StorePath":
        return StorePath(
            f"{self}/{relative}", self._filesystem, f"{self._path}/{relative}", self._traffic
        )

    def entity(self) -> Entity:
        with _translated(self):
            is_folder = self._filesystem.info(self._path)["type"] == "directory"
        return Entity.FOLDER if is_folder else Entity.FILE

    def files(self, recursive: bool = True) -> list[str]:
        with _translated(self):
            paths = self._filesystem.find(self._path, maxdepth=None if recursive else 1)
        names = [path[len(self._path) :].lstrip("/") for path in paths if not path.endswith("/")]
        return [name for name in names if not any(map(is_ignored_folder, name.split("/")[:-1]))]

    def open(self) -> Source:
        with _translated(self):
            opener = partial(self._filesystem.open, self._path, "rb", cache_type="none")
            return _StoreFile(str(self), opener, self._traffic)


class _StoreFile(Ranged):
    """Read through open files, since that is where fsspec's stores notice a change midway.

    An open file has one position, so each thread that reads at the same time gets its own.
    """

    def __init__(self, shown: str, opener: Callable[[], Any], traffic: Traffic) -> None:
        first = opener()
        super().__init__(shown, first.seek(0, 2))
        self.version = _version_of(first)
        self._opener, self._traffic = opener, traffic
        self._idle = deque([first])

    def _fetch(self, offset: int, length: int) -> bytes:
        with _translated(self):
            try:
                file = self._idle.pop()
            except IndexError:
                file = self._opener()
            try:
                file.seek(offset)
                data = bytes(file.read(length))
            finally:
                self._idle.append(file)
        self._traffic.add(1, len(data))
        if len(data) != length or _version_of(file) != self.version:
            raise changed_midway(self)
        return data

    def close(self) -> None:
        super().close()
        while self._idle:
            self._idle.pop().close()


def _version_of(file: Any) -> str | None:
    details = getattr(file, "details", None) or {}
    return details.get("ETag") or details.get("etag")
