"""Values that are read only when asked for, any range at a time. Views compose."""

import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckptscope.model.dtypes import DType
from ckptscope.model.layout import Rearrangement, Shape, Window, is_row_major, row_major, span
from ckptscope.values.numbers import Bits, bits_dtype

CHUNK_ELEMENTS = 1 << 17  # as float64, these still fit in a core's cache
_PIECE_ELEMENTS = 1 << 21
_REORDERED_BYTES = 16 << 20

Box = tuple[range, ...]


class Values(ABC):
    """A tensor's elements in row-major order. `step` is the best number to read at once."""

    remote = False

    def __init__(self, dtype: DType, shape: Shape, step: int = CHUNK_ELEMENTS) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = prod(shape)
        self.step = step

    @abstractmethod
    def read(self, start: int, stop: int) -> Bits: ...

    def chunks(self, piece: range) -> Iterator[Bits]:
        for start in range(piece.start, piece.stop, self.step):
            bits = self.read(start, min(start + self.step, piece.stop))
            for at in range(0, len(bits), CHUNK_ELEMENTS):
                yield bits[at : at + CHUNK_ELEMENTS]

    def pieces(self) -> Iterator[range]:
        """Ranges that are each worth a task on a thread."""
        length = max(self.step, _PIECE_ELEMENTS)
        return (range(at, min(at + length, self.size)) for at in range(0, self.size, length))

    def bytes_held(self, elements: int) -> int:
        return elements * bits_dtype(self.dtype).itemsize

    def view(self, window: Window) -> "Values":
        whole = window.offset == 0 and window.shape == self.shape
        return self if whole and is_row_major(self.shape, window.strides) else Viewed(self, window)

    def rearranged(self, rearrangement: Rearrangement | None) -> "Values":
        if rearrangement is None:
            return self
        return Joined([self.view(window) for window in rearrangement.windows], rearrangement.shape)

    def _empty(self, shape: int | Shape) -> Bits:
        return np.empty(shape, bits_dtype(self.dtype))


class Viewed(Values):
    def __init__(self, base: Values, window: Window) -> None:
        self._base, self._window = base, window
        self._contiguous = is_row_major(window.shape, window.strides)
        # Each read of a transposed tensor passes over all of its storage, so reads are large.
        step = (
            base.step
            if self._contiguous
            else max(base.step, _REORDERED_BYTES // base.bytes_held(1))
        )
        super().__init__(base.dtype, window.shape, step)
        self.remote = base.remote and self._contiguous
        if base.remote and not self._contiguous and self.size > step:
            self._base = _Spooled(base)

    def read(self, start: int, stop: int) -> Bits:
        _, strides, offset = self._window
        if self._contiguous:
            return self._base.read(offset + start, offset + stop)
        out = self._empty(stop - start)
        for box, part in _boxes_within(out, self.shape, start):
            self._gather(part, offset + _corner(box, strides))
        return out

    def _gather(self, out: Bits, offset: int) -> None:
        strides = self._window.strides
        reach = span(out.shape, strides)
        if reach <= self._base.step:
            flat = self._base.read(offset, offset + reach)
            steps = [s * flat.strides[0] * (n > 1) for n, s in zip(out.shape, strides, strict=True)]
            out[...] = as_strided(flat, out.shape, steps, writeable=False)
            return
        axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
        half = out.shape[axis] // 2
        first, second = np.split(out, [half], axis)
        self._gather(first, offset)
        self._gather(second, offset + half * strides[axis])


class _Spooled(Values):
    """Keeps what was fetched in a temporary file, so that no part is fetched twice."""

    def __init__(self, base: Values) -> None:
        super().__init__(base.dtype, base.shape, base.step)
        self._base = base
        self._lock = threading.Lock()
        self._held: set[int] = set()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def read(self, start: int, stop: int) -> Bits:
        with self._lock:
            for first in range(start - start % self.step, stop, self.step):
                if first not in self._held:
                    self._file.seek(self.bytes_held(first))
                    self._file.write(
                        self._base.read(first, min(first + self.step, self.size)).tobytes()
                    )
                    self._held.add(first)
            self._file.seek(self.bytes_held(start))
            return np.frombuffer(
                self._file.read(self.bytes_held(stop - start)), bits_dtype(self.dtype)
            )


class Joined(Values):
    def __init__(self, parts: Sequence[Values], shape: Shape) -> None:
        super().__init__(parts[0].dtype, shape, max(part.step for part in parts))
        self._parts = list(
            zip(accumulate((part.size for part in parts), initial=0), parts, strict=False)
        )

    def read(self, start: int, stop: int) -> Bits:
        found = [
            part.read(max(0, start - first), min(part.size, stop - first))
            for first, part in self._parts
            if max(start, first) < min(stop, first + part.size)
        ]
        return found[0] if len(found) == 1 else np.concatenate([self._empty(0), *found])


class Mapped(Values):
    """`change(bits, position)` applied to each chunk."""

    def __init__(self, base: Values, dtype: DType, change: Callable[[Bits, int], Bits]) -> None:
        super().__init__(dtype, base.shape, base.step)
        self._base, self._change = base, change

    def read(self, start: int, stop: int) -> Bits:
        out = self._empty(stop - start)
        at = 0
        for bits in self._base.chunks(range(start, stop)):
            out[at : at + len(bits)] = self._change(bits, start + at)
            at += len(bits)
        return out


class Mosaic(Values):
    """A tensor made of boxes, each opened when a read touches it."""

    def __init__(
        self, dtype: DType, shape: Shape, tiles: Sequence[tuple[Box, Callable[[], Values]]]
    ) -> None:
        super().__init__(dtype, shape, _PIECE_ELEMENTS)
        self._tiles = tiles

    def read(self, start: int, stop: int) -> Bits:
        out = np.zeros(stop - start, bits_dtype(self.dtype))
        for box, part in _boxes_within(out, self.shape, start):
            for extent, open_tile in self._tiles:
                shared = [
                    range(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(box, extent, strict=True)
                ]
                if all(shared):
                    strides = row_major(tuple(map(len, extent)))
                    offset = _corner(shared, strides) - _corner(extent, strides)
                    tile = open_tile().view(Window(tuple(map(len, shared)), strides, offset))
                    place = tuple(
                        slice(a.start - b.start, a.stop - b.start)
                        for a, b in zip(shared, box, strict=True)
                    )
                    part[place] = tile.read(0, tile.size).reshape(tile.shape)
        return out


class InMemory(Values):
    def __init__(self, dtype: DType, shape: Shape, bits: Bits) -> None:
        super().__init__(dtype, shape)
        self._bits = bits

    def read(self, start: int, stop: int) -> Bits:
        return self._bits[start:stop]


def _corner(box: Sequence[range], strides: Shape) -> int:
    return sum(side.start * stride for side, stride in zip(box, strides, strict=True))


def _boxes_within(out: Bits, shape: Shape, start: int) -> Iterator[tuple[Box, Bits]]:
    """The boxes that make up a flat range, each with its place in the output."""
    at = 0
    for box in _boxes(shape, start, start + len(out)):
        extent = tuple(map(len, box))
        yield box, out[at : at + prod(extent)].reshape(extent)
        at += prod(extent)


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = prod(shape[1:])
    (first, lead), (last, trail) = divmod(start, inner), divmod(stop, inner)
    if lead or first == last:
        for box in _boxes(shape[1:], lead, trail if first == last else inner):
            yield (range(first, first + 1), *box)
        if first == last:
            return
        first += 1
    if first < last:
        yield (range(first, last), *map(range, shape[1:]))
    for box in _boxes(shape[1:], 0, trail):
        yield (range(last, last + 1), *box)
