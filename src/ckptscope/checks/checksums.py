"""Rules on recorded checksums: a blob's name, and a zip's CRCs, which torch never verifies."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import attrgetter

from ckptscope.checks.subject import Subject, shared
from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Caveat, Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor, storages_of
from ckptscope.formats.contents import Checksum
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.name_lists import are_worth_condensing, condensed_names
from ckptscope.scan.crc import CrcLog, corrupt_members
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session


@shared
def _checksums(subject: Subject) -> list[Checksum]:
    return subject.contents.recorded_checksums()


@shared
def crc_log(subject: Subject) -> CrcLog:
    """Return the log in which a scan notes the CRCs of what it reads, so none is read twice."""
    return CrcLog(_checksums(subject))


def _named_blobs(subject: Subject) -> list[Location]:
    return [location for location in subject.checkpoint.files.locations if location.named_hash]


@rule(
    "blob-hash",
    code="checksum-mismatch",
    remedy="delete the blob, and download it again",
    when=_named_blobs,
)
def blob_hash(subject: Subject) -> Iterator[Result]:
    """A blob in Ollama's or Hugging Face's cache must have the SHA-256 that it is named after."""
    from ckptscope.scan.digests import Digest, DigestTask, digest_all

    blobs = _named_blobs(subject)
    digests = digest_all([DigestTask(blob) for blob in blobs], subject.session)
    for blob, digest in zip(blobs, digests, strict=True):
        if not isinstance(digest, Digest):
            raise digest
        if digest.hex != blob.named_hash:
            start = str(blob.named_hash)[:12]
            message = f"it no longer has the SHA-256 that its blob is named after ({start}…)"
            yield Failed(message, file=str(blob))
    yield Passed(f"the SHA-256 that {plural(len(blobs), 'blob is', 'blobs are')} named after")


@rule("has-checksums")
def has_checksums(subject: Subject) -> Iterator[Result]:
    """A flipped bit can be detected only in a file that records checksums."""
    if _checksums(subject) or _named_blobs(subject):
        yield Passed()
    else:
        reason = "it records no checksums, so a flipped bit would go unseen"
        yield Caveat(reason, remedy="`ckptscope verify` compares it with published hashes")


def _records_crcs(subject: Subject) -> bool:
    """Return whether any member has a CRC. The reader notes an archive saved without them."""
    return any(checksum.crc32 for checksum in _checksums(subject))


@rule("zip-crcs", code="checksum-mismatch", when=_records_crcs)
def zip_crcs(subject: Subject) -> Iterator[Result]:
    """Each member of a zip archive, and each TensorFlow tensor, must match its recorded CRC."""
    checksums = _checksums(subject)
    recorded = [checksum for checksum in checksums if checksum.crc32]
    unrecorded = [checksum for checksum in checksums if checksum.size and not checksum.crc32]
    yield from _mismatches(subject.checkpoint, recorded, crc_log(subject), subject.session)
    if unrecorded:
        yield Skipped(f"it records no CRC for {plural(len(unrecorded), 'member')}")
    kind = "stored tensor" if recorded[0].is_castagnoli else "zip member"
    yield Passed(f"the CRCs of {plural(len(recorded), kind)}")


def refuse_corrupt(
    checkpoint: Checkpoint, tensors: Sequence[Tensor], log: CrcLog, session: Session
) -> None:
    """Raise DamageError for a wrong CRC in any member but those that hold only other tensors."""
    recorded = [item for item in checkpoint.contents.recorded_checksums() if item.crc32]
    if not recorded:
        return
    unused = _members_of(checkpoint.contents.tensors) - _members_of(tensors)
    needed = [
        item
        for item in recorded
        if item.address not in unused and _inner_archive(item.address) not in unused
    ]
    if needed:
        for mismatch in _mismatches(checkpoint, needed, log, session):
            raise DamageError(zip_crcs.finding(mismatch, checkpoint.manifest.path))


def _mismatches(
    checkpoint: Checkpoint, recorded: Sequence[Checksum], log: CrcLog, session: Session
) -> Iterator[Failed]:
    corrupt = corrupt_members(recorded, log, checkpoint.store, session)
    if not corrupt:
        return
    names_by_member = _names_by_member(checkpoint.contents.tensors)
    names_at = {
        address: names_by_member[address] or names_by_member[_inner_archive(address)]
        for address in corrupt
    }
    for file, addresses in groupby(corrupt, attrgetter("file")):
        in_file = {address: names_at[address] for address in addresses}
        summary = _summary(in_file)
        for address, names in in_file.items():
            place = f"member {address.member}"
            if names:
                place = f"tensor {some_of(names)} ({place})"
            yield Failed(f"checksum mismatch in {place}", names, file=file, summary=summary)


def _summary(names_at: Mapping[Address, list[str]]) -> str:
    """Return one sentence for the corrupt members of a file, if there are many."""
    names = []
    for address, own in names_at.items():
        names += own or [str(address.member)]
    if len(names_at) == 1 or not are_worth_condensing(names):
        return ""
    return f"checksum mismatch in {len(names_at):,} members: {condensed_names(names)}"


def _names_by_member(tensors: Sequence[Tensor]) -> defaultdict[Address, list[str]]:
    names = defaultdict(list)
    for tensor in tensors:
        for storage in tensor.storages:
            names[_member_of(storage)].append(tensor.name)
    return names


def _members_of(tensors: Sequence[Tensor]) -> set[Address]:
    return {_member_of(storage) for storage in storages_of(tensors)}


def _member_of(storage: Storage) -> Address:
    """Return the zip member that holds a storage; in a distributed save, its own small archive."""
    if storage.encoding is Encoding.TORCH_ARCHIVE:
        return Address(storage.address.file, f"archive at {storage.offset}")
    return storage.address._replace(embedded=None)


def _inner_archive(member: Address) -> Address:
    """Return the small archive that a member of a distributed save lies in."""
    archive = (member.member or "").partition("/")[0]
    return member._replace(member=archive)
