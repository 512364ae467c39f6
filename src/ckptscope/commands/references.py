"""Finds the hashes that a folder's files should have, and says why a file doesn't have its own.

`verify` and `verify-run` share this.
"""

from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ckptscope.core.errors import AccessError, CkptscopeError, NotFoundError, UsageError
from ckptscope.core.formatting import plural
from ckptscope.formats.lookalikes import stand_in
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.loading.targets import locate
from ckptscope.scan.digests import Digest
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.checksum_lists import LIST_NAMES, Expected, read_reference

if TYPE_CHECKING:
    from ckptscope.sources.remote.hub import HubPath


@dataclass(frozen=True)
class Hashes:
    """The hashes that a folder's files should have.

    Attributes:
        source: The record, the list or the repository that gives them.
        files: Each file's path and hash.
        revision: The commit or the label that they belong to, if they state one.
        is_from_hub: Whether they are a whole repository's, of which a user may want only a part.
    """

    source: Location
    files: list[Expected]
    revision: str | None
    is_from_hub: bool = False


def find_hashes(folder: Location, against: Target | None, session: Session) -> Hashes:
    """Read the hashes in `against`, or else in the folder's own checksum list.

    Raises:
        AccessError: They don't exist, or can't be read.
        UsageError: `against` holds no hashes.
    """
    if against is None:
        return _read_list(_own_list(folder))
    source, kind = locate(against, session)
    if kind is PathKind.FILE and not claims_to_be_weights(source.name):
        return _read_list(source)
    from ckptscope.sources.remote.hub import HubPath

    if isinstance(source, HubPath):
        return _ask_hub(source, kind)
    hint = "name a record or a list; the hub's hashes need the network, and HF_HUB_OFFLINE unset"
    if kind is PathKind.FOLDER:
        raise UsageError(f"{source} is a folder, not a list of hashes", hint)
    raise UsageError(f"{source} is a model, not a list of hashes", hint)


def describe_mismatch(
    expected: Expected, found: Digest | CkptscopeError, location: Location
) -> str | None:
    """Return how a file differs from the expected one, as far as can be told; None if it doesn't.

    Raises:
        AccessError: The file could not be read, so that nothing is known of it.
    """
    if isinstance(found, AccessError):
        raise found
    if isinstance(found, CkptscopeError):
        return found.message
    if found.hex == expected.hex and expected.bytes in (None, found.bytes):
        return None

    with closing(location.open()) as source:
        impostor = stand_in(source)
    is_meant_as_web_page = expected.path.endswith((".html", ".htm"))
    if impostor and not is_meant_as_web_page:
        return f"{impostor.what}; {impostor.error(location).hint}"
    return _describe_size(expected.bytes, found.bytes)


def _describe_size(expected: int | None, found: int) -> str:
    """Return what a file's size says of why its hash is wrong."""
    if expected is None:
        if found == 0:
            return "empty"
        return "other content; the list gives no size to compare"
    if found == expected:
        return "the right size, with other content"
    gap = plural(abs(found - expected), "byte")
    direction = "short" if found < expected else "too long"
    return f"{gap} {direction}: expected {expected:,}, found {found:,}"


def _own_list(folder: Location) -> Location:
    for name in LIST_NAMES:
        if folder.child(name).exists():
            return folder.child(name)
    hint = "name a record, a list or hf://owner/repo with --against"
    raise NotFoundError(f"{folder} has no SHA256SUMS", hint)


def _read_list(source: Location) -> Hashes:
    reference = read_reference(source)
    return Hashes(source, reference.files, reference.revision)


def _ask_hub(source: "HubPath", kind: PathKind) -> Hashes:
    """Return the hashes that the hub publishes for a repository, or for one file or folder."""
    if kind is PathKind.FILE:
        published = {source.name: source.parent.published()[source.name]}
    else:
        published = source.published()
    if not published:
        raise UsageError(f"{source} has no files, so it proves nothing", "check the revision")
    if any(file.is_masked for file in published.values()):
        message = f"{source} is gated, and hides its hashes, so nothing can be verified"
        hint = "accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
        raise AccessError(message, hint)

    # The hub has a SHA-256 only for large files. For the others it has git's hash.
    files = [
        Expected(path, file.sha256 or file.blob_id, file.size, is_git_blob=not file.sha256)
        for path, file in published.items()
    ]
    return Hashes(source, files, source.snapshot.commit, is_from_hub=True)
