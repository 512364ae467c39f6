"""Reads files in S3, GCS and every other store that fsspec knows."""

import os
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
from ckptscope.sources.location import Location, PathKind, is_ignored_folder
from ckptscope.sources.remote.ranged import RangedSource, Traffic


def locate_in_store(url: str, traffic: Traffic) -> Location:
    """Return the location that a URL names in one of fsspec's filesystems.

    Raises:
        UsageError: Its scheme is unknown, or needs a package that is not installed.
    """
    parts = urlsplit(url)
    if parts.scheme == "file":
        return LocalPath(url2pathname(parts.path))
    if parts.scheme not in fsspec.available_protocols() and parts.scheme not in fsspec.registry:
        raise UsageError(
            f"{parts.scheme}:// is not a scheme that fsspec knows", "check its spelling"
        )
    shown = without_secrets(url).rstrip("/")
    with _as_our_errors(shown):
        try:
            # A cached filesystem would answer from the listings of an earlier job.
            filesystem, path = fsspec.core.url_to_fs(url, skip_instance_cache=True)
        except ImportError as error:
            module = getattr(error.__cause__, "name", None) or parts.scheme
            package = str(module).partition(".")[0]
            raise missing_package(f"{parts.scheme}:// needs {package}", package) from None
    return StorePath(shown, filesystem, path.rstrip("/"), traffic)


def _located_anew(url: str) -> Location:
    return locate_in_store(url, Traffic())


@contextmanager
def _as_our_errors(shown: object) -> Iterator[None]:
    """Turn a store's errors into ours, without their text, which may hold credentials."""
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
            hint = "check your credentials for that store"
            raise ForbiddenError(f"access to {shown} is unauthorized", hint) from None
        hint = "check the endpoint and your connection"
        raise AccessError(f"can't read {shown}: {kind}", hint) from None


class StorePath(Location):
    """A path in one of fsspec's filesystems."""

    remote = True

    def __init__(self, shown: str, filesystem: Any, path: str, traffic: Traffic) -> None:
        super().__init__(shown)
        self._filesystem = filesystem
        self._path = path
        self._traffic = traffic

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the URL, so that another machine uses credentials of its own."""
        return _located_anew, (str(self),)

    @property
    def parent(self) -> "StorePath":
        """The folder that holds it."""
        shown = str(self).rpartition("/")[0]
        return self._at(shown, posixpath.dirname(self._path))

    def child(self, relative: str) -> "StorePath":
        """Return a path under this folder."""
        return self._at(f"{self}/{relative}", f"{self._path}/{relative}")

    def kind(self) -> PathKind:
        """Ask the store whether it is a file or a folder."""
        with _as_our_errors(self):
            is_folder = self._filesystem.info(self._path)["type"] == "directory"
        if is_folder:
            return PathKind.FOLDER
        return PathKind.FILE

    def files(self, recursive: bool = True) -> list[str]:
        """List a folder's files, relative to it."""
        depth = None if recursive else 1
        with _as_our_errors(self):
            paths = self._filesystem.find(self._path, maxdepth=depth)
        names = []
        for path in paths:
            if path.endswith("/"):  # an empty object that stands for a folder
                continue
            name = path[len(self._path) :].lstrip("/")
            folders = name.split("/")[:-1]
            if not any(map(is_ignored_folder, folders)):
                names.append(name)
        return names

    def open(self) -> Source:
        """Open the file's bytes."""
        with _as_our_errors(self):
            opener = partial(self._filesystem.open, self._path, "rb", cache_type="none")
            return _StoreFile(str(self), opener, self._traffic)

    def _at(self, shown: str, path: str) -> "StorePath":
        return StorePath(shown, self._filesystem, path, self._traffic)


class _StoreFile(RangedSource):
    """A file in a store, read through fsspec's open files, which notice a change midway.

    An open file has one position, so each thread that reads at the same time gets its own.
    """

    def __init__(self, shown: str, opener: Callable[[], Any], traffic: Traffic) -> None:
        first = opener()
        super().__init__(shown, first.seek(0, os.SEEK_END))
        self.version = _version_of(first)
        self._opener = opener
        self._traffic = traffic
        self._idle = deque([first])

    def _fetch(self, offset: int, length: int) -> bytes:
        with _as_our_errors(self):
            try:
                file = self._idle.pop()
            except IndexError:
                file = self._opener()
            try:
                file.seek(offset)
                data = bytes(file.read(length))
            finally:
                self._idle.append(file)
        self._traffic.add(requests=1, fetched=len(data))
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
