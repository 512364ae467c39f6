"""Checks archive members against the CRCs that were recorded for them, reading no byte twice."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import NamedTuple

from ckptscope.core.errors import DamageError
from ckptscope.core.tensors import Address
from ckptscope.formats.contents import Checksum
from ckptscope.scan.executor import execute, reach_of
from ckptscope.sources.base import REMOTE_CHUNK_BYTES, Slice, Source
from ckptscope.sources.session import Advance, Session
from ckptscope.values.store import Store


class _Algorithm(NamedTuple):
    """A kind of CRC.

    Attributes:
        polynomial: In reflected form, where the highest bit is the lowest power.
        extend: Gives the CRC of some more bytes, from that of those before them.
    """

    polynomial: int
    extend: Callable[[bytes, int], int]


def _extend_crc32c(data: bytes, crc: int) -> int:
    import google_crc32c

    return int(google_crc32c.extend(crc, data))


def _algorithm_of(checksum: Checksum) -> _Algorithm:
    if checksum.is_castagnoli:
        return _Algorithm(0x82F63B78, _extend_crc32c)
    return _Algorithm(0xEDB88320, zlib.crc32)


Pieces = dict[int, tuple[int, int]]  # by offset, the length and the CRC of bytes that were read


class CrcLog:
    """Notes the CRC of whatever is read from some members, so that checking them reads the rest."""

    def __init__(self, checksums: Iterable[Checksum]) -> None:
        self._checksums = [checksum for checksum in checksums if checksum.crc32]
        self.pieces: dict[Address, Pieces] = {checksum.address: {} for checksum in self._checksums}

    def watching(self, store: Store) -> Store:
        """Return a store that reads the same bytes, and notes their CRCs in this log."""
        if not self._checksums:
            return store
        openers = {checksum.address: partial(self._open, checksum) for checksum in self._checksums}
        return store | Store(openers)

    def _open(self, checksum: Checksum) -> Source:
        return _LoggedMember(
            checksum.open(), self.pieces[checksum.address], _algorithm_of(checksum)
        )


class _LoggedMember(Slice):
    """A member that notes the CRC of the longest read at each offset."""

    def __init__(self, member: Source, pieces: Pieces, algorithm: _Algorithm) -> None:
        super().__init__(member, 0, member.size)
        self._pieces = pieces
        self._algorithm = algorithm

    def _read(self, offset: int, length: int) -> bytes:
        data = super()._read(offset, length)
        logged_length, _ = self._pieces.get(offset, (0, 0))
        if length > logged_length:
            self._pieces[offset] = length, self._algorithm.extend(data, 0)
        return data


@dataclass(frozen=True)
class CrcTask:
    """The task of checking one member, of which the `known` pieces need no second read."""

    store: Store
    address: Address
    crc32: int
    work: int  # the member's size
    known: Pieces
    algorithm: _Algorithm

    @property
    def memory(self) -> int:
        """It holds one chunk at a time, which counts only if that is a long, remote one."""
        return min(self.work, REMOTE_CHUNK_BYTES) if self.store.is_remote else 0

    def run(self, advance: Advance) -> bool:
        """Return whether the member has its CRC."""
        try:
            return self._crc_of(self.store.open(self.address), advance) == self.crc32
        except DamageError:
            return False

    def _crc_of(self, member: Source, advance: Advance) -> int:
        stops = [*sorted(self.known), member.size]  # a read ends where a known piece starts
        crc = 0
        position = 0
        while position < member.size:
            if position in self.known:
                length, piece_crc = self.known[position]
                crc = _shifted(crc, length, self.algorithm.polynomial) ^ piece_crc
            else:
                next_stop = stops[bisect_right(stops, position)]
                length = min(next_stop - position, member.chunk_bytes)
                crc = self.algorithm.extend(member.read_at(position, length), crc)
            position += length
            advance(length)
        return crc


def corrupt_members(
    checksums: Sequence[Checksum], log: CrcLog, store: Store, session: Session
) -> list[Address]:
    """Return the members, among those with a recorded CRC, whose bytes give another."""
    recorded = [checksum for checksum in checksums if checksum.crc32]
    _announce_unread(recorded, log)
    store = store | Store({checksum.address: checksum.open for checksum in recorded})
    tasks = (
        CrcTask(
            store,
            checksum.address,
            checksum.crc32,
            work=checksum.size,
            known=log.pieces[checksum.address],
            algorithm=_algorithm_of(checksum),
        )
        for checksum in recorded
    )
    total_bytes = sum(checksum.size for checksum in recorded)
    results = execute(
        "checking CRCs", total_bytes, tasks, session, reach_of(store), store.is_remote
    )
    return [task.address for task, is_sound in results if not is_sound]


def _announce_unread(checksums: Sequence[Checksum], log: CrcLog) -> None:
    """Say which members will be read whole, so that a remote file can fetch them together."""
    with suppress(DamageError):  # reading them will say what is wrong
        if not checksums or not checksums[0].open().remote:
            return
        for checksum in checksums:
            unread_bytes = 0 if log.pieces[checksum.address] else checksum.size
            checksum.open().expect(0, unread_bytes)


def _shifted(crc: int, length: int, polynomial: int) -> int:
    """Return what some bytes' CRC contributes to the CRC of them and `length` more bytes."""
    if not crc:
        return 0
    return _product(crc, _power(8 * length, polynomial), polynomial)


@lru_cache(maxsize=256)
def _power(exponent: int, polynomial: int) -> int:
    """Return x to this power, modulo the polynomial."""
    if exponent < 32:
        return 1 << (31 - exponent)
    root = _power(exponent // 2, polynomial)
    return _product(_product(root, root, polynomial), _power(exponent % 2, polynomial), polynomial)


def _product(a: int, b: int, polynomial: int) -> int:
    """Multiply two polynomials, modulo the CRC's."""
    result = 0
    for bit in range(31, -1, -1):
        if (a >> bit) & 1:
            result ^= b
        if b & 1:
            b = (b >> 1) ^ polynomial
        else:
            b >>= 1
    return result
