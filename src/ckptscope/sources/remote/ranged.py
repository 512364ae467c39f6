"""Reads a remote file by byte ranges, in as few requests as it can."""

import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from ckptscope.core.tensors import Address
from ckptscope.sources.base import Source
from ckptscope.sources.threads import in_parallel

_SHORTEST_FETCH = 16 << 10
_LONGEST_READ_AHEAD = 1 << 20
_LONGEST_PREFETCH = 64 << 20
_CACHED_RANGES = 32
_CHUNKS_AT_ONCE = 3
_SHORT_SKIP = 1024  # a read this soon after the last fetch still counts as sequential
_STRETCH_BYTES = 1 << 20  # expected ranges are merged only if they start in the same stretch
_LONGEST_MERGED = _STRETCH_BYTES // 2  # a longer range is worth a request of its own
_WIDEST_GAP = 256  # of padding, between ranges that are fetched as one


class Traffic:
    """A count, which any thread may add to, of the requests made and the bytes fetched."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.requests = 0
        self.bytes = 0

    def add(self, requests: int = 0, fetched: int = 0) -> None:
        """Count some requests, some fetched bytes, or both."""
        with self._lock:
            self.requests += requests
            self.bytes += fetched


@dataclass(frozen=True)
class _Fetched:
    """Some bytes of the file, and where they start."""

    start: int
    data: bytes


class RangedSource(Source):
    """A file whose every read costs a round trip. `head` is its start, if that has been fetched.

    Two things let neighbours share a request. Small reads fetch ahead, and further while they stay
    sequential. And a read of a range that was announced by `expect` also fetches those beside it.
    """

    def __init__(self, shown: str, size: int, head: bytes = b"") -> None:
        super().__init__(Address(shown), size, remote=True)
        self._head = _Fetched(0, head)
        self._cache_lock = threading.Lock()
        self._cache: deque[_Fetched] = deque(maxlen=_CACHED_RANGES)
        self._expected_lock = threading.Lock()
        self._expected: dict[int, set[range]] = {}  # by the stretch that they start in
        self._under_way: dict[range, threading.Event] = {}  # runs that are being fetched

    @abstractmethod
    def _fetch(self, offset: int, length: int) -> bytes:
        """Fetch exactly this range from the server."""

    def prefetch(self, offset: int, length: int) -> None:
        """Fetch a range now, and hold it for the small reads that will follow."""
        length = min(length, _LONGEST_PREFETCH, self.size - offset)
        if length > 0 and len(self._cached_from(offset)) < length:
            self._add_to_cache(offset, self._read(offset, length))

    def expect(self, offset: int, length: int) -> None:
        """Note a small range that will be read, to fetch it along with its neighbours."""
        if 0 < length <= _LONGEST_MERGED:
            end = min(offset + length, self.size)
            with self._expected_lock:
                ranges = self._expected.setdefault(offset // _STRETCH_BYTES, set())
                ranges.add(range(offset, end))

    def chunks(self) -> Iterator[bytes]:
        """Yield all the bytes, with the next few chunks already on their way."""
        read = partial(self.read_some, most=self.chunk_bytes)
        offsets = range(0, self.size, self.chunk_bytes)
        for _, chunk in in_parallel(read, offsets, _CHUNKS_AT_ONCE, lambda _: self.chunk_bytes):
            yield chunk

    def close(self) -> None:
        """Let go of what has been fetched."""
        self._cache.clear()

    def _read(self, offset: int, length: int) -> bytes:
        cached = self._cached_from(offset)
        if len(cached) < length <= _LONGEST_MERGED and self._expected:
            self._fetch_with_neighbours(offset)
            cached = self._cached_from(offset)
            if 0 < len(cached) < length:  # the rest may be in the next run
                return bytes(cached) + self._read(offset + len(cached), length - len(cached))
        if len(cached) >= length:
            return bytes(cached[:length])
        start = offset + len(cached)
        wanted = length - len(cached)
        if length < _SHORTEST_FETCH:
            wanted = self._read_ahead(start)
        data = bytes(cached) + self._fetch(start, min(wanted, self.size - start))
        if wanted <= _LONGEST_READ_AHEAD:
            self._add_to_cache(offset, data)
        return data[:length]

    def _read_ahead(self, start: int) -> int:
        """Return how much to fetch for a small read: twice the last fetch, if it follows that."""
        with self._cache_lock:
            if not self._cache:
                return _SHORTEST_FETCH
            last = self._cache[-1]
        skipped = start - (last.start + len(last.data))
        if not 0 <= skipped < _SHORT_SKIP:
            return _SHORTEST_FETCH
        doubled = min(2 * len(last.data), _LONGEST_READ_AHEAD)
        return max(doubled, _SHORTEST_FETCH)

    def _fetch_with_neighbours(self, offset: int) -> None:
        """Fetch the run of expected ranges that holds an offset, or wait for another's fetch."""
        with self._expected_lock:
            awaited = [done for run, done in self._under_way.items() if offset in run]
            run = self._claim_run(offset)
        if run is not None:
            try:
                self._add_to_cache(run.start, self._fetch(run.start, len(run)))
            finally:
                with self._expected_lock:
                    self._under_way.pop(run).set()
        for done in awaited:
            done.wait()

    def _claim_run(self, offset: int) -> range | None:
        """Move the run that holds an offset from expected to under way. The lock must be held."""
        ranges = self._expected.get(offset // _STRETCH_BYTES, set())
        for run in _runs(ranges):
            if offset in run:
                ranges -= {each for each in ranges if each.start in run}
                self._under_way[run] = threading.Event()
                return run
        return None

    def _cached_from(self, offset: int) -> memoryview:
        """Return the most bytes, from an offset on, that one earlier fetch holds."""
        with self._cache_lock:
            fetches = [self._head, *self._cache]
        tails = [
            memoryview(fetched.data)[offset - fetched.start :]
            for fetched in fetches
            if fetched.start <= offset
        ]
        return max(tails, key=len)

    def _add_to_cache(self, offset: int, data: bytes) -> None:
        with self._cache_lock:
            self._cache.append(_Fetched(offset, data))


def _runs(ranges: set[range]) -> list[range]:
    """Merge the ranges that overlap or nearly touch."""
    runs: list[range] = []
    for each in sorted(ranges, key=attrgetter("start")):
        if runs and each.start <= runs[-1].stop + _WIDEST_GAP:
            last = runs.pop()
            runs.append(range(last.start, max(last.stop, each.stop)))
        else:
            runs.append(each)
    return runs
