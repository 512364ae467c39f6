"""`verify`: a folder held against a record, a checksum list or the hub."""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from ckptscope.formats.lookalikes import stand_in
from ckptscope.loading.discovery import claims_to_be_weights, shards_listed
from ckptscope.loading.shards import NUMBERED
from ckptscope.loading.targets import locate
from ckptscope.model.documents import Json, document
from ckptscope.model.errors import AccessError, CkptscopeError, NotFoundError, UsageError
from ckptscope.model.words import natural_order, plural
from ckptscope.scan.digests import Digest, Job, digest_all
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.checksum_lists import LIST_NAMES, Expected, Reference, read_reference


class Verified(NamedTuple):
    path: str
    status: str  # ok, missing, mismatch, extra or not-downloaded
    reason: str | None = None

    @property
    def fails(self) -> bool:
        return self.status in ("missing", "mismatch")


class Verification(NamedTuple):
    folder: str
    against: str
    revision: str | None
    files: list[Verified]

    @property
    def ok(self) -> bool:
        return not any(file.fails for file in self.files)

    def to_json(self) -> Json:
        return document(
            **self._asdict() | {"ok": self.ok, "files": [file._asdict() for file in self.files]}
        )


def verify(
    folder: Target = ".", *, against: Target | None = None, session: Session | None = None
) -> Verification:
    """Without `against`, the folder's own SHA256SUMS is used."""
    session = session or Session()
    root, entity = locate(folder, session)
    if entity is not Entity.FOLDER:
        raise UsageError(f"{root} is not a folder", "name the folder; a list goes after --against")
    # macOS may store an accented letter as two code points.
    present = {unicodedata.normalize("NFC", name): name for name in root.files()}
    source, reference, from_hub = find_reference(root, against, session)

    listed = (
        entry._replace(path=entry.verbatim) if entry.verbatim in present else entry
        for entry in reference.files
    )
    expected = {unicodedata.normalize("NFC", entry.path): entry for entry in listed}
    # A list may name files in folders that the walk passes over.
    present |= {
        key: entry.path
        for key, entry in expected.items()
        if key not in present and _exists(root.child(entry.path))
    }
    held = [key for key in expected if key in present]
    reasons = _mismatches([(expected[key], root.child(present[key])) for key in held], session)
    files = [
        Verified(expected[key].path, "mismatch" if why else "ok", why)
        for key, why in zip(held, reasons, strict=True)
    ]
    absent = [entry.path for key, entry in expected.items() if key not in present]
    files += (
        _never_downloaded(absent, held, root)
        if from_hub
        else [Verified(path, "missing") for path in absent]
    )
    own_name = str(source)
    files += [
        Verified(name, "extra")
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
        source = next(filter(_exists, map(root.child, LIST_NAMES)), None)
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
        hint = "name a record or a list; the hub's hashes need HF_HUB_OFFLINE unset"
        raise UsageError(f"{source} is {what} no hashes to go by", hint)
    if entity is Entity.FILE:
        published = {source.name: source.parent.published()[source.name]}
    else:
        published = source.published()
    files = [
        Expected(path, file.sha256 or file.blob_id, file.size, not file.sha256)
        for path, file in published.items()
    ]
    if not files:
        raise UsageError(f"{source} has no files, so it proves nothing", "check the revision")
    return source, Reference(files, source.snapshot.commit), True


def _exists(location: Location) -> bool:
    with suppress(NotFoundError):
        return location.entity() is Entity.FILE
    return False


def _mismatches(files: Sequence[tuple[Expected, Location]], session: Session) -> list[str | None]:
    digests = digest_all(
        [Job(location, expected.is_git_blob) for expected, location in files], session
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
        return found.message.removeprefix(f"{location} is ")
    if found.hex == expected.hex and expected.bytes in (None, found.bytes):
        return None
    with closing(location.open()) as source:
        impostor = stand_in(source)
    if impostor and not expected.path.endswith((".html", ".htm")):
        return f"{impostor.message.removeprefix(f'{location} is ')}; {impostor.hint}"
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
            return Verified(path, "missing", "a shard of a checkpoint that is present")
        if path.startswith(tuple(hollow.intersection(held))):
            return Verified(path, "missing", "the external data of a graph that is present")
        is_wanted = claims_to_be_weights(posixpath.basename(path)) or not (offers_weights or held)
        if is_wanted and not has_weights:
            return Verified(path, "missing", "no weights are present at all")
        return Verified(path, "not-downloaded")

    return list(map(verdict, absent))
