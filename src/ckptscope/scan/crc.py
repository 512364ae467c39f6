"""Holds archive members against the CRCs that were recorded for them."""

import zlib
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ckptscope.formats.contents import Checksum
from ckptscope.model.errors import DamageError
from ckptscope.model.tensors import Address
from ckptscope.scan.executor import execute
from ckptscope.sources.session import Advance, Session
from ckptscope.values.store import Store


class CrcTask(NamedTuple):
    store: Store
    address: Address
    crc32: int
    memory: int = 0  # it holds one chunk at a time

    def run(self, advance: Advance) -> bool:
        """Whether the member has its CRC."""
        crc = 0
        try:
            for chunk in self.store.open(self.address).chunks():
                crc = zlib.crc32(chunk, crc)
                advance(len(chunk))
        except DamageError:
            return False
        return crc == self.crc32


def corrupt_members(checksums: Sequence[Checksum], store: Store, session: Session) -> list[Address]:
    """The members, among those with a recorded CRC, whose bytes give another."""
    recorded = [checksum for checksum in checksums if checksum.crc32]
    with suppress(DamageError):  # reading them will say what is wrong
        if recorded and recorded[0].open().remote:
            for checksum in recorded:
                checksum.open().expect(0, checksum.size)
    store = store | Store({checksum.address: checksum.open for checksum in recorded})
    tasks = (CrcTask(store, checksum.address, checksum.crc32) for checksum in recorded)
    total = sum(checksum.size for checksum in recorded)
    results = execute("checking CRCs", total, tasks, session)
    return [task.address for task, is_sound in results if not is_sound]
