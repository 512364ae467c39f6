"""Hashes many files at once, in constant memory."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from ckptscope.core.errors import AccessError, CkptscopeError, DamageError, changed_midway
from ckptscope.scan.executor import execute
from ckptscope.sources.location import Location
from ckptscope.sources.session import Advance, Session


class Digest(NamedTuple):
    bytes: int
    hex: str


class DigestTask(NamedTuple):
    location: Location
    as_git_blob: bool = False  # git's SHA-1 in place of SHA-256
    size: int | None = None  # that the file must have, where another process has seen it
    version: str | None = None  # and its time of change or its ETag there
    memory: int = 0  # it holds one chunk at a time

    @property
    def work(self) -> int:
        return self.size or 0

    def run(self, advance: Advance) -> Digest | CkptscopeError:
        try:
            with closing(self.location.open()) as source:
                if self.size not in (None, source.size) or self.version not in (
                    None,
                    source.version,
                ):
                    raise changed_midway(source)
                blob_header = b"blob %d\0" % source.size
                hasher = (
                    hashlib.sha1(blob_header, usedforsecurity=False)
                    if self.as_git_blob
                    else hashlib.sha256()
                )
                for chunk in source.chunks():
                    hasher.update(chunk)
                    advance(len(chunk))
                return Digest(source.size, hasher.hexdigest())
        except (AccessError, DamageError) as error:
            return error


def digest_all(tasks: Sequence[DigestTask], session: Session) -> list[Digest | CkptscopeError]:
    """Each file's digest, or why it could not be read."""
    sized = list(map(_as_seen_here, tasks))
    # The largest go first, so that no core is left alone with one at the end.
    order = sorted(range(len(sized)), key=lambda at: -sized[at].work)
    results = execute(
        "hashing", sum(task.work for task in sized), (sized[at] for at in order), session
    )
    found = {at: result for at, (_, result) in zip(order, results, strict=True)}
    return [found[at] for at in range(len(sized))]


def _as_seen_here(task: DigestTask) -> DigestTask:
    try:
        with closing(task.location.open()) as source:
            return task._replace(size=source.size, version=source.version)
    except (AccessError, DamageError):
        return task
