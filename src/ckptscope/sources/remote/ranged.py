"""A source whose every read costs a round trip."""

import threading
from abc import abstractmethod
from collections import deque

from ckptscope.core.tensors import Address
from ckptscope.sources.base import Source

_LEAST_BYTES = 16 << 10
_MOST_AHEAD = 1 << 20
_MOST_PREFETCHED = 64 << 20
_KEPT_RANGES = 32
_LARGEST_MERGED = _MOST_AHEAD // 2  # a larger range is worth a request of its own
_WIDEST_GAP = 256  # of padding, between ranges that are fetched as one


class Traffic:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.totals = (0, 0)  # requests, bytes

    def add(self, requests: int, size: int) -> None:
        with self._lock:
            self.totals = (self.totals[0] + requests, self.totals[1] + size)


class Ranged(Source):
    """Small reads fetch ahead, and further while sequential, so neighbours share a request."""

    def __init__(self, shown: str, size: int, head: bytes = b"") -> None:
        super().__init__(Address(shown), size, remote=True)
        self._head = (0, head)
        self._lock = threading.Lock()
        self._kept: deque[tuple[int, bytes]] = deque(maxlen=_KEPT_RANGES)
        self._merging = threading.Lock()
        self._under_way: dict[tuple[int, int], threading.Event] = {}  # runs being fetched
        self._expected: dict[int, set[tuple[int, int]]] = {}  # by the stretch that they start in

    @abstractmethod
    def _fetch(self, offset: int, length: int) -> bytes: ...

    def prefetch(self, offset: int, length: int) -> None:
        length = min(length, _MOST_PREFETCHED, self.size - offset)
        if length > 0 and len(self._held(offset)) < length:
            self._keep(offset, self._read(offset, length))

    def expect(self, offset: int, length: int) -> None:
        if 0 < length <= _LARGEST_MERGED:
            with self._merging:
                ranges = self._expected.setdefault(offset // _MOST_AHEAD, set())
                ranges.add((offset, min(offset + length, self.size)))

    def close(self) -> None:
        self._kept.clear()

    def _read(self, offset: int, length: int) -> bytes:
        held = self._held(offset)
        if len(held) < length <= _LARGEST_MERGED and self._expected:
            held = self._with_neighbours(offset)
        if len(held) >= length:
            return bytes(held[:length])
        start, wanted = offset + len(held), length - len(held)
        if length < _LEAST_BYTES:
            last_start, last = self._kept[-1] if self._kept else (0, b"")
            follows = 0 <= start - (last_start + len(last)) < 1024
            wanted = max(_LEAST_BYTES, min(2 * len(last) * follows, _MOST_AHEAD))
        data = bytes(held) + self._fetch(start, min(wanted, self.size - start))
        if wanted <= _MOST_AHEAD:
            self._keep(offset, data)
        return data[:length]

    def _with_neighbours(self, offset: int) -> memoryview:
        """Fetches the run of expected ranges that holds an offset. Each run is fetched once."""
        with self._merging:
            awaited = [done for (a, b), done in self._under_way.items() if a <= offset < b]
            ranges = self._expected.get(offset // _MOST_AHEAD, set())
            run = next((run for run in _runs(ranges) if run[0] <= offset < run[1]), None)
            if run:
                ranges -= {item for item in ranges if run[0] <= item[0] < run[1]}
                self._under_way[run] = threading.Event()
        if run:
            try:
                self._keep(run[0], self._fetch(run[0], run[1] - run[0]))
            finally:
                with self._merging:
                    self._under_way.pop(run).set()
        for done in awaited:
            done.wait()
        return self._held(offset)

    def _held(self, offset: int) -> memoryview:
        with self._lock:
            ranges = [self._head, *self._kept]
        return max(
            (memoryview(data)[offset - start :] for start, data in ranges if start <= offset),
            key=len,
        )

    def _keep(self, offset: int, data: bytes) -> None:
        with self._lock:
            self._kept.append((offset, data))


def _runs(ranges: set[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if runs and start <= runs[-1][1] + _WIDEST_GAP:
            runs[-1] = runs[-1][0], max(end, runs[-1][1])
        else:
            runs.append((start, end))
    return runs
