"""Computes the SHA-256 of files and of every file in a folder, for the command `hash`."""

import os
import sys
from dataclasses import asdict, dataclass

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import CkptscopeError, EmptyFolderError
from ckptscope.core.formatting import natural_order
from ckptscope.core.showing import viewable
from ckptscope.loading.targets import Targets, as_list, locate
from ckptscope.scan.digests import Digest, DigestTask, digest_all
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session
from ckptscope.userfiles.checksum_lists import LIST_NAMES, RECORD_VERSION


@dataclass(frozen=True)
class Hashed:
    """One file's size and hash."""

    path: str
    bytes: int
    sha256: str


@viewable
@dataclass(frozen=True)
class HashRecord:
    """The result of `hash`, against which `verify` can check a folder.

    Attributes:
        files: Each file that was read.
        revision: The caller's label for this version of them.
        failures: Why each of the others could not be read.
    """

    files: list[Hashed]
    revision: str | None
    failures: list[CkptscopeError]

    @property
    def ok(self) -> bool:
        """Whether every file was read."""
        return not self.failures

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(
            record_version=RECORD_VERSION,
            revision=self.revision,
            files=[asdict(file) for file in self.files],
            failures=[error.to_json() for error in self.failures],
        )


@checked_arguments
def hash(
    targets: Targets = ".", *, revision: str | None = None, session: Session | None = None
) -> HashRecord:
    """Compute the SHA-256 of files, and of every file in a folder.

    Args:
        targets: One or more files, folders or URLs. A folder's own checksum list, such as
            SHA256SUMS, is left out.
        revision: A label to store in the record, such as a commit.
        session: The `Session` whose threads, messages and connections to use.

    Returns:
        A record of each file's size and hash, which `verify` can check. If the only target is a
        folder, paths are relative to it, and otherwise they are as given. A file that can't be read
        is listed in `failures`, and doesn't stop the others.
    """
    session = session or Session()
    failures: list[CkptscopeError] = []
    files = _files_to_hash(targets, session, failures)
    digests = digest_all([DigestTask(location) for location in files.values()], session)

    hashed = []
    for path, digest in zip(files, digests, strict=True):
        if isinstance(digest, Digest):
            hashed.append(Hashed(path, digest.bytes, digest.hex))
        else:
            failures.append(digest)
    return HashRecord(hashed, revision, failures)


def _files_to_hash(
    targets: Targets, session: Session, failures: list[CkptscopeError]
) -> dict[str, Location]:
    """Return the files by their paths in the record, and add what can't be found to `failures`."""
    listed = as_list(targets)
    files: dict[str, Location] = {}
    for target in listed:
        try:
            location, kind = locate(target, session)
            if kind is PathKind.FILE:
                files[_with_slashes(location)] = location
            elif len(listed) == 1:
                files |= _files_under(location, failures)
            else:
                found = _files_under(location, failures).values()
                files |= {_with_slashes(file): file for file in found}
        except CkptscopeError as error:
            failures.append(error)
    return files


def _files_under(folder: Location, failures: list[CkptscopeError]) -> dict[str, Location]:
    """Return a folder's files by their paths from there, in natural order."""
    names, unreadable = folder.walk()
    failures += unreadable
    files = {}
    for name in sorted(names, key=natural_order):
        file = folder.child(name)
        if name not in LIST_NAMES and not _is_standard_output(file):
            files[name] = file
    if not files:
        raise EmptyFolderError(f"{folder} holds no files", "name the model's folder")
    return files


def _with_slashes(location: Location) -> str:
    return str(location).replace(os.sep, "/")


def _is_standard_output(file: Location) -> bool:
    """Return whether the shell sends our output to a file, as in `hash model > model/sums.txt`."""
    if not isinstance(file, LocalPath):
        return False
    try:
        return os.path.samestat(os.stat(file.path), os.fstat(sys.stdout.fileno()))
    except (OSError, ValueError, AttributeError):  # the output is closed, or is not a real file
        return False
