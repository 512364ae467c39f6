"""`hash`: SHA-256 for files and folders."""

import os
import sys
from contextlib import suppress
from typing import NamedTuple

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import CkptscopeError, EmptyFolderError
from ckptscope.core.formatting import natural_order
from ckptscope.core.showing import viewable
from ckptscope.loading.targets import Targets, as_list, locate
from ckptscope.scan.digests import Digest, DigestTask, digest_all
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session
from ckptscope.userfiles.checksum_lists import LIST_NAMES, RECORD_VERSION


class Hashed(NamedTuple):
    path: str
    bytes: int
    sha256: str


@viewable
class HashRecord(NamedTuple):
    files: list[Hashed]
    revision: str | None
    failures: list[CkptscopeError]

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_json(self) -> Json:
        return document(
            record_version=RECORD_VERSION,
            revision=self.revision,
            files=[file._asdict() for file in self.files],
            failures=[error.to_json() for error in self.failures],
        )


@checked_arguments
def hash(
    targets: Targets = ".", *, revision: str | None = None, session: Session | None = None
) -> HashRecord:
    """Paths are relative to a lone folder, and otherwise as they were given."""
    session = session or Session()
    listed = as_list(targets)
    files: dict[str, Location] = {}
    failures: list[CkptscopeError] = []
    for target in listed:
        try:
            location, entity = locate(target, session)
            if entity is Entity.FILE:
                files[_with_slashes(location)] = location
                continue
            names, unreadable = location.walk()
            failures += unreadable
            children = {name: location.child(name) for name in sorted(names, key=natural_order)}
            children = {
                name: child
                for name, child in children.items()
                if name not in LIST_NAMES and not _is_our_output(child)
            }
            if not children:
                raise EmptyFolderError(f"{location} holds no files", "name the model's folder")
            files |= {
                name if len(listed) == 1 else _with_slashes(child): child
                for name, child in children.items()
            }
        except CkptscopeError as error:
            failures.append(error)
    digests = digest_all([DigestTask(location) for location in files.values()], session)
    hashed = [
        Hashed(path, *found)
        for path, found in zip(files, digests, strict=True)
        if isinstance(found, Digest)
    ]
    return HashRecord(
        hashed, revision, failures + [found for found in digests if not isinstance(found, Digest)]
    )


def _with_slashes(location: Location) -> str:
    return str(location).replace(os.sep, "/")


def _is_our_output(location: Location) -> bool:
    """In `hash model > model/hashes.txt`, the shell has made that file before we start."""
    with suppress(OSError, ValueError, AttributeError):
        return isinstance(location, LocalPath) and os.path.samestat(
            os.stat(location.path), os.fstat(sys.stdout.fileno())
        )
    return False
