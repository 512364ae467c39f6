"""The CRCs that a zip archive records, which torch itself never verifies."""

from collections.abc import Sequence

from ckptscope.checks.outcome import Outcome
from ckptscope.formats.contents import Checksum
from ckptscope.model.findings import finding
from ckptscope.model.tensors import Address, Encoding, Tensor
from ckptscope.model.words import plural, some_of
from ckptscope.scan.crc import corrupt_members
from ckptscope.sources.session import Session
from ckptscope.values.store import Store


def check_checksums(
    label: str,
    checksums: Sequence[Checksum],
    tensors: Sequence[Tensor],
    store: Store,
    session: Session,
) -> Outcome:
    recorded = [checksum for checksum in checksums if checksum.crc32]
    if not recorded:
        message = f"{label} records no checksums, so a flipped bit would go unseen"
        hint = "`ckptscope verify` compares it with published hashes"
        return Outcome([], [] if checksums else [finding("not-checked", message, hint)])

    damaged = corrupt_members(recorded, store, session)
    holders = _holders(tensors) if damaged else {}
    findings = []
    for address in damaged:
        member = address.member or ""
        archive = address._replace(member=member.partition("/")[0])
        names = holders.get(address) or holders.get(archive, [])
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
            address = storage.address._replace(embedded=None)
            if storage.encoding is Encoding.TORCH_ARCHIVE:
                address = address._replace(member=f"archive at {storage.offset}")
            holders.setdefault(address, []).append(tensor.name)
    return holders
