"""Holds archive members against the CRCs that were recorded for them, reading no byte twice."""

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import NamedTuple

from ckptscope.core.errors import DamageError
from ckptscope.core.tensors import Address
from ckptscope.formats.contents import Checksum
from ckptscope.scan.executor import execute, reach_of
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.session import Advance, Session
from ckptscope.values.store import Store

_POLYNOMIAL = 0xEDB88320

Pieces = dict[int, tuple[int, int]]  # by offset, the length and the CRC of bytes that were read


class CrcLog:
    """Notes the CRC of whatever is read from some members, so that checking them reads the rest."""

    def __init__(self, checksums: Iterable[Checksum]) -> None:
        self._checksums = [checksum for checksum in checksums if checksum.crc32]
        self.pieces: dict[Address, Pieces] = {item.address: {} for item in self._checksums}

    def watching(self, store: Store) -> Store:
        watched = {item.address: partial(self._open, item) for item in self._checksums}
        return store | Store(watched) if watched else store

    def _open(self, checksum: Checksum) -> Source:
        return _Logged(checksum.open(), self.pieces[checksum.address])


class _Logged(Slice):
    def __init__(self, member: Source, pieces: Pieces) -> None:
        super().__init__(member, 0, member.size)
        self._pieces = pieces

    def _read(self, offset: int, length: int) -> bytes:
        data = super()._read(offset, length)
        if length > self._pieces.get(offset, (0, 0))[0]:
            self._pieces[offset] = length, zlib.crc32(data)
        return data


class CrcTask(NamedTuple):
    store: Store
    address: Address
    crc32: int
    work: int  # the member's size
    known: Pieces
    memory: int = 0  # it holds one chunk at a time

    def run(self, advance: Advance) -> bool:
        """Whether the member has its CRC."""
        crc = at = 0
        starts = sorted(self.known)
        try:
            source = self.store.open(self.address)
            while at < source.size:
                if at in self.known:
                    length, own = self.known[at]
                    crc = _shifted(crc, length) ^ own
                else:
                    following = next(iter(starts[bisect_right(starts, at) :][:1]), source.size)
                    length = min(following - at, source.chunk_bytes)
                    crc = zlib.crc32(source.read_at(at, length), crc)
                at += length
                advance(length)
        except DamageError:
            return False
        return crc == self.crc32


def corrupt_members(
    checksums: Sequence[Checksum], log: CrcLog, store: Store, session: Session
) -> list[Address]:
    """The members, among those with a recorded CRC, whose bytes give another."""
    recorded = [checksum for checksum in checksums if checksum.crc32]
    with suppress(DamageError):  # reading them will say what is wrong
        if recorded and recorded[0].open().remote:
            for checksum in recorded:
                checksum.open().expect(0, 0 if log.pieces[checksum.address] else checksum.size)
    store = store | Store({checksum.address: checksum.open for checksum in recorded})
    tasks = (
        CrcTask(store, item.address, item.crc32, item.size, log.pieces[item.address])
        for item in recorded
    )
    results = execute(
        "checking CRCs",
        sum(checksum.size for checksum in recorded),
        tasks,
        session,
        reach_of(store),
    )
    return [task.address for task, is_sound in results if not is_sound]


def _shifted(crc: int, length: int) -> int:
    """A CRC's share in that of its bytes followed by `length` more."""
    return crc and _product(crc, _power(8 * length))


@lru_cache(maxsize=256)
def _power(exponent: int) -> int:
    """x to this power, modulo the polynomial. The highest bit stands for the lowest power."""
    if exponent < 32:
        return 1 << 31 - exponent
    return _product(_product(_power(exponent // 2), _power(exponent // 2)), _power(exponent % 2))


def _product(a: int, b: int) -> int:
    result = 0
    for bit in range(31, -1, -1):
        result ^= b if a >> bit & 1 else 0
        b = b >> 1 ^ (_POLYNOMIAL if b & 1 else 0)
    return result
