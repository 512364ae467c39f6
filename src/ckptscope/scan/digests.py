"""Hashes many files at once, in constant memory."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from ckptscope.core.errors import AccessError, CkptscopeError, DamageError, changed_midway
from ckptscope.scan.executor import execute
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location
from ckptscope.sources.session import Advance, Session


class Digest(NamedTuple):
    """A file's size and hash."""

    bytes: int
    hex: str


@dataclass(frozen=True)
class DigestTask:
    """The task of hashing one file."""

    location: Location
    as_git_blob: bool = False  # git's SHA-1 in place of SHA-256
    size: int | None = None  # the size that the file must have, if it is known
    version: str | None = None  # the modification time or the ETag that it must have
    memory: int = 0  # it holds one chunk at a time

    @property
    def work(self) -> int:
        """The file's size, where it is known."""
        return self.size or 0

    def run(self, advance: Advance) -> Digest | CkptscopeError:
        """Return the file's digest, or why it could not be read."""
        try:
            with closing(self.location.open()) as source:
                return self._digest(source, advance)
        except (AccessError, DamageError) as error:
            return error

    def _digest(self, source: Source, advance: Advance) -> Digest:
        has_same_size = self.size in (None, source.size)
        has_same_version = self.version in (None, source.version)
        if not (has_same_size and has_same_version):
            raise changed_midway(source)
        if self.as_git_blob:
            hasher = hashlib.sha1(b"blob %d\0" % source.size, usedforsecurity=False)
        else:
            hasher = hashlib.sha256()
        for chunk in source.chunks():
            hasher.update(chunk)
            advance(len(chunk))
        return Digest(source.size, hasher.hexdigest())


def digest_all(tasks: Sequence[DigestTask], session: Session) -> list[Digest | CkptscopeError]:
    """Return each file's digest, or why it could not be read."""
    sized = [_with_size_and_version(task) for task in tasks]
    total_bytes = sum(task.work for task in sized)
    # The largest go first, so that no core is left alone with one at the end.
    order = sorted(range(len(sized)), key=lambda index: -sized[index].work)
    results = execute("hashing", total_bytes, [sized[index] for index in order], session)
    by_index = {index: digest for index, (_, digest) in zip(order, results, strict=True)}
    return [by_index[index] for index in range(len(sized))]


def _with_size_and_version(task: DigestTask) -> DigestTask:
    """Note the file as this process sees it, so that a worker can tell if it sees another."""
    try:
        with closing(task.location.open()) as source:
            return replace(task, size=source.size, version=source.version)
    except (AccessError, DamageError):
        return task
