"""Hashes many files at once, in constant memory."""

import hashlib
from collections.abc import Sequence
from contextlib import closing
from threading import Event
from typing import NamedTuple

from ckptscope.model.errors import AccessError, CkptscopeError, DamageError
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session
from ckptscope.sources.threads import in_parallel


class Digest(NamedTuple):
    bytes: int
    hex: str


class Job(NamedTuple):
    location: Location
    as_git_blob: bool = False  # git's SHA-1 in place of SHA-256


def digest_all(jobs: Sequence[Job], session: Session) -> list[Digest | CkptscopeError]:
    sizes = [_size(job.location) for job in jobs]
    interrupted = Event()

    def digest(at: int) -> Digest | CkptscopeError:
        try:
            with closing(jobs[at].location.open()) as source:
                blob_header = b"blob %d\0" % source.size
                hasher = (
                    hashlib.sha1(blob_header, usedforsecurity=False)
                    if jobs[at].as_git_blob
                    else hashlib.sha256()
                )
                for chunk in source.chunks():
                    if interrupted.is_set():
                        break
                    hasher.update(chunk)
                    advance(len(chunk))
                return Digest(source.size, hasher.hexdigest())
        except (AccessError, DamageError) as error:
            return error

    # The largest go first, so that no core is left alone with one at the end.
    order = sorted(range(len(jobs)), key=lambda at: -sizes[at])
    with session.progress("hashing", sum(sizes)) as advance:
        found = dict(
            in_parallel(digest, order, min(session.jobs, len(jobs)) or 1, stop=interrupted)
        )
    return [found[at] for at in range(len(jobs))]


def _size(location: Location) -> int:
    try:
        with closing(location.open()) as source:
            return source.size
    except (AccessError, DamageError):
        return 0
