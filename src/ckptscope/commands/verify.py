"""`verify`: a folder held against a record, a checksum list or the hub."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import AccessError, CkptscopeError, NotFoundError, UsageError
from ckptscope.core.formatting import natural_order, plural
from ckptscope.core.showing import viewable
from ckptscope.formats.lookalikes import stand_in
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.indexed_shards import shards_listed
from ckptscope.layouts.names import NUMBERED
from ckptscope.loading.targets import locate
from ckptscope.scan.digests import Digest, DigestTask, digest_all
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.checksum_lists import LIST_NAMES, Expected, Reference, read_reference


class FileStatus(StrEnum):
    OK = "ok"
    MISSING = "missing"
    MISMATCH = "mismatch"
    EXTRA = "extra"
    NOT_DOWNLOADED = "not-downloaded"


class Verified(NamedTuple):
    path: str
    status: FileStatus
    reason: str | None = None

    @property
    def fails(self) -> bool:
        return self.status in (FileStatus.MISSING, FileStatus.MISMATCH)


@viewable
class Verification(NamedTuple):
    folder: str
    against: str
    revision: str | None
    files: list[Verified]

    @property
    def ok(self) -> bool:
        return not any(file.fails for file in self.files)

    @property
    def tally(self) -> Counter[FileStatus]:
        return Counter(file.status for file in self.files)

    def to_json(self) -> Json:
        return document(
            **self._asdict() | {"ok": self.ok, "files": [file._asdict() for file in self.files]}
        )


@checked_arguments
def verify(
    folder: Target = ".", *, against: Target | None = None, session: Session | None = None
) -> Verification:
    """Without `against`, the folder's own SHA256SUMS is used."""
    session = session or Session()
    root, entity = locate(folder, session)
    if entity is not Entity.FOLDER:
        raise UsageError(f"{root} is not a folder", "name the folder; a list goes after --against")
    # macOS may store an accented letter as two code points.
    names, unreadable = root.walk()  # a listed file in such a folder raises when it is read
    present = {unicodedata.normalize("NFC", name): name for name in names}
    for error in unreadable:
        session.notify(error.message)
    source, reference, from_hub = find_reference(root, against, session)

    listed = (entry.as_spelled_in(present) for entry in reference.files)
    expected = {unicodedata.normalize("NFC", entry.path): entry for entry in listed}
    # A list may name files in folders that the walk passes over.
    present |= {
        key: entry.path
        for key, entry in expected.items()
        if key not in present and root.child(entry.path).exists()
    }
    held = [key for key in expected if key in present]
    reasons = _mismatches([(expected[key], root.child(present[key])) for key in held], session)
    files = [
        Verified(expected[key].path, FileStatus.MISMATCH if why else FileStatus.OK, why)
        for key, why in zip(held, reasons, strict=True)
    ]
    absent = [entry.path for key, entry in expected.items() if key not in present]
    files += (
        _never_downloaded(absent, held, root)
        if from_hub
        else [Verified(path, FileStatus.MISSING) for path in absent]
    )
    own_name = str(source)
    files += [
        Verified(name, FileStatus.EXTRA)
        for key, name in present.items()
        if key not in expected and str(root.child(name)) != own_name
    ]
    return Verification(
        str(root),
        own_name,
        reference.revision,
        sorted(files, key=lambda file: natural_order(file.path)),
    )


def find_reference(
    root: Location, against: Target | None, session: Session
) -> tuple[Location, Reference, bool]:
    """Where the hashes are, what they say, and whether they are the hub's."""
    if against is None:
        source = next(filter(Location.exists, map(root.child, LIST_NAMES)), None)
        if source is None:
            raise NotFoundError(
                f"{root} has no SHA256SUMS",
                "name a record, a list or hf://owner/repo with --against",
            )
        return source, read_reference(source), False
    source, entity = locate(against, session)
    if entity is Entity.FILE and not claims_to_be_weights(source.name):
        return source, read_reference(source), False
    from ckptscope.sources.remote.hub import HubPath

    if not isinstance(source, HubPath):
        what = "a folder, which holds" if entity is Entity.FOLDER else "a model, and holds"
        hint = (
            "name a record or a list; the hub's hashes need the network, and HF_HUB_OFFLINE unset"
        )
        raise UsageError(f"{source} is {what} no hashes to go by", hint)
    if entity is Entity.FILE:
        published = {source.name: source.parent.published()[source.name]}
    else:
        published = source.published()
    if any(file.is_masked for file in published.values()):
        message = f"{source} is gated, and hides its hashes, so nothing can be verified"
        raise AccessError(
            message, "accept its terms on its page, then run `hf auth login` or set HF_TOKEN"
        )
    files = [
        Expected(path, file.sha256 or file.blob_id, file.size, not file.sha256)
        for path, file in published.items()
    ]
    if not files:
        raise UsageError(f"{source} has no files, so it proves nothing", "check the revision")
    return source, Reference(files, source.snapshot.commit), True


def _mismatches(files: Sequence[tuple[Expected, Location]], session: Session) -> list[str | None]:
    digests = digest_all(
        [DigestTask(location, expected.is_git_blob) for expected, location in files], session
    )
    return [
        mismatch(expected, found, location)
        for (expected, location), found in zip(files, digests, strict=True)
    ]


def mismatch(expected: Expected, found: Digest | CkptscopeError, location: Location) -> str | None:
    """Why a file is not the expected one, as far as can be told; None if it is."""
    if isinstance(found, AccessError):
        raise found
    if isinstance(found, CkptscopeError):
        return found.message
    if found.hex == expected.hex and expected.bytes in (None, found.bytes):
        return None
    with closing(location.open()) as source:
        impostor = stand_in(source)
    if impostor and not expected.path.endswith((".html", ".htm")):
        return f"{impostor.what}; {impostor.error(location).hint}"
    if expected.bytes is None:
        return "other content; the list gives no size to compare" if found.bytes else "empty"
    if found.bytes == expected.bytes:
        return "the right size, with other content"
    gap = plural(abs(found.bytes - expected.bytes), "byte")
    direction = "short" if found.bytes < expected.bytes else "too long"
    return f"{gap} {direction}: expected {expected.bytes:,}, found {found.bytes:,}"


def _never_downloaded(absent: list[str], held: list[str], root: Location) -> list[Verified]:
    """Nobody downloads every format of a model, but what was begun must be whole."""
    indexed = shards_listed(root, held)
    begun = {
        found.group("stem", "count", "extension")
        for found in map(NUMBERED.fullmatch, held)
        if found
    }
    # A graph whose data lies beside it is no weights on its own.
    hollow = {
        found[1] for path in absent if (found := re.fullmatch(r"(.*\.onnx)[._]data(_\d+)?", path))
    }
    has_weights = any(
        claims_to_be_weights(posixpath.basename(path)) for path in held if path not in hollow
    )
    offers_weights = any(claims_to_be_weights(posixpath.basename(path)) for path in absent)

    def verdict(path: str) -> Verified:
        numbered = NUMBERED.fullmatch(path)
        if path in indexed or (numbered and numbered.group("stem", "count", "extension") in begun):
            return Verified(path, FileStatus.MISSING, "a shard of a checkpoint that is present")
        if path.startswith(tuple(hollow.intersection(held))):
            return Verified(
                path, FileStatus.MISSING, "the external data of a graph that is present"
            )
        is_wanted = claims_to_be_weights(posixpath.basename(path)) or not (offers_weights or held)
        if is_wanted and not has_weights:
            return Verified(path, FileStatus.MISSING, "no weights are present at all")
        return Verified(path, FileStatus.NOT_DOWNLOADED)

    return list(map(verdict, absent))
