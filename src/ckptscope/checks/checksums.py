"""The CRCs that a zip archive records, which torch itself never verifies."""

from collections.abc import Sequence

from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Outcome, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor, storages_of
from ckptscope.formats.contents import Checksum
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.scan.crc import CrcLog, corrupt_members
from ckptscope.sources.session import Session


def refuse_corrupt(
    checkpoint: Checkpoint, tensors: Sequence[Tensor], log: CrcLog, session: Session
) -> None:
    """Raises DamageError for a wrong CRC in any member but those of other tensors."""
    if checksums := checkpoint.contents.recorded_checksums():
        every, used = (
            {_member(item) for item in storages_of(some)}
            for some in (checkpoint.contents.tensors, tensors)
        )
        unused = every - used
        needed = [
            item for item in checksums if unused.isdisjoint((item.address, _archive(item.address)))
        ]
        for item in check_checksums(checkpoint, needed, log, session).findings:
            if item.is_damage:
                raise DamageError(item)


def check_checksums(
    checkpoint: Checkpoint, checksums: Sequence[Checksum], log: CrcLog, session: Session
) -> Outcome:
    label = checkpoint.manifest.path
    recorded = [checksum for checksum in checksums if checksum.crc32]
    if not recorded:
        message = f"{label} records no checksums, so a flipped bit would go unseen"
        hint = "`ckptscope verify` compares it with published hashes"
        return Outcome([], [] if checksums else [finding("not-checked", message, hint)])

    damaged = corrupt_members(recorded, log, checkpoint.store, session)
    holders = _holders(checkpoint.contents.tensors) if damaged else {}
    findings = []
    for address in damaged:
        member = address.member or ""
        names = holders.get(address) or holders.get(_archive(address), [])
        place = f"tensor {some_of(names)} (member {member})" if names else f"member {member}"
        findings.append(
            finding(
                "checksum-mismatch", f"{address.file}: checksum mismatch in {place}", tensors=names
            )
        )
    if unrecorded := [checksum for checksum in checksums if checksum.size and not checksum.crc32]:
        message = f"{label} records no CRC for {plural(len(unrecorded), 'member')}"
        findings.append(finding("not-checked", message))
    return Outcome([f"the CRCs of {plural(len(recorded), 'zip member')}"], findings)


def _holders(tensors: Sequence[Tensor]) -> dict[Address, list[str]]:
    holders: dict[Address, list[str]] = {}
    for tensor in tensors:
        for storage in tensor.storages:
            holders.setdefault(_member(storage), []).append(tensor.name)
    return holders


def _member(storage: Storage) -> Address:
    """A distributed checkpoint keeps each tensor in a small archive of its own."""
    address = storage.address._replace(embedded=None)
    is_archived = storage.encoding is Encoding.TORCH_ARCHIVE
    return address._replace(member=f"archive at {storage.offset}") if is_archived else address


def _archive(member: Address) -> Address:
    return member._replace(member=(member.member or "").partition("/")[0])
