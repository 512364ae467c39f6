"""Lazy values, which are read a range at a time, and the views that compose them."""

import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import from_os_error
from ckptscope.core.shapes import Rearrangement, Shape, Window, is_row_major, row_major, span
from ckptscope.sources.threads import Once
from ckptscope.values.boxes import (
    Box,
    as_index,
    boxes,
    boxes_within,
    extent,
    halves,
    relative_to,
    whole,
    window_of,
)
from ckptscope.values.numbers import Bits, bits_dtype

CHUNK_ELEMENTS = 1 << 17  # as float64, these still fit in a core's cache
COSTLY_STEP = 1 << 21  # a step this long is that of remote or reordered values
_PIECE_ELEMENTS = 1 << 21
_REORDERED_BYTES = 16 << 20  # more than this is put in order on disk
_MOST_CACHED_ELEMENTS = 1 << 22
_FEW_ELEMENTS = 64  # this few scattered elements are read one by one
_SCAN_ELEMENTS = 1 << 14  # a read this long is assumed to be part of a full pass
_NEARBY_BYTES = 64 << 10


def split_range(elements: range, length: int) -> Iterator[range]:
    """Yield consecutive parts of a range, each of this length. The last may be shorter."""
    for start in range(elements.start, elements.stop, length):
        yield range(start, min(start + length, elements.stop))


class Values(ABC):
    """A tensor's elements in row-major order.

    Attributes:
        size: The number of elements.
        step: The best number of them to read at once.
        remote: Whether each read may cost a round trip.
    """

    remote = False

    def __init__(self, dtype: DType, shape: Shape, step: int = CHUNK_ELEMENTS) -> None:
        self.dtype = dtype
        self.shape = shape
        self.size = prod(shape)
        self.step = step

    @abstractmethod
    def read(self, start: int, stop: int) -> Bits:
        """Read a range of elements. If the array is writeable, the caller may change it."""

    def chunks(self, piece: range) -> Iterator[Bits]:
        """Yield a range of elements in chunks that fit in a core's cache."""
        for part in split_range(piece, self.step):
            bits = self.read(part.start, part.stop)
            for first in range(0, len(bits), CHUNK_ELEMENTS):
                yield bits[first : first + CHUNK_ELEMENTS]

    def pieces(self) -> Iterator[range]:
        """Yield ranges that cover the tensor, and are each worth a task on a thread."""
        return split_range(range(self.size), max(self.step, _PIECE_ELEMENTS))

    def bytes_held(self, elements: int) -> int:
        """Return the memory that this many elements take once they are read."""
        return elements * bits_dtype(self.dtype).itemsize

    def view(self, window: Window) -> "Values":
        """Return the elements that a strided window selects."""
        is_whole = window.offset == 0 and window.shape == self.shape
        if is_whole and is_row_major(self.shape, window.strides):
            return self
        return StridedView(self, window)

    def rearranged(self, rearrangement: Rearrangement | None) -> "Values":
        """Return the elements in the order and shape that a rearrangement gives them."""
        if rearrangement is None:
            return self
        views = [self.view(window) for window in rearrangement.windows]
        if len(views) == 1 and views[0].shape == rearrangement.shape:
            return views[0]
        return Joined(views, rearrangement.shape)

    def read_box(self, box: Box) -> Bits:
        """Read the elements in a box, in its shape. No step may be negative."""
        return self._read_window(window_of(box, row_major(self.shape)))

    def _read_window(self, window: Window) -> Bits:
        """Read a strided window: at once where its elements lie near each other, else in parts."""
        shape, strides, offset = window
        size = prod(shape)
        if not size:
            return self._empty(shape)
        if is_row_major(shape, strides):
            return self.read(offset, offset + size).reshape(shape)
        reach = span(shape, strides)
        is_scattered = size <= _FEW_ELEMENTS and self.bytes_held(reach) > _NEARBY_BYTES
        if reach <= self.step and not is_scattered:
            return _strided(self.read(offset, offset + reach), shape, strides)
        out = self._empty(shape)
        for part in self._nearby_parts(whole(shape), strides, is_scattered):
            out[as_index(part)] = self._read_window(window_of(part, strides, offset))
        return out

    def _nearby_parts(self, box: Box, strides: Shape, is_scattered: bool) -> Iterator[Box]:
        """Halve a box until each part lies within one read, or just once if it is scattered."""
        for half in halves(box, strides):
            if is_scattered or span(extent(half), strides) <= self.step:
                yield half
            else:
                yield from self._nearby_parts(half, strides, is_scattered)

    def _empty(self, shape: int | Shape) -> Bits:
        return np.empty(shape, bits_dtype(self.dtype))


def _strided(flat: Bits, shape: Shape, strides: Shape) -> Bits:
    """Return a read-only view of an array, with strides that are counted in elements."""
    byte_strides = []
    for size, stride in zip(shape, strides, strict=True):
        if size > 1:
            byte_strides.append(stride * flat.strides[0])
        else:  # the stride is never used, and a file may give it any size
            byte_strides.append(0)
    return as_strided(flat, shape, byte_strides, writeable=False)


class StridedView(Values):
    """A window on other values. One that would reread them for each read is reordered once."""

    def __init__(self, base: Values, window: Window) -> None:
        super().__init__(base.dtype, window.shape, base.step)
        self._base = base
        self._window = window
        self._is_contiguous = is_row_major(window.shape, window.strides)
        self.remote = base.remote and self._is_contiguous
        self._in_order: Once[Values] | None = None
        if not self._is_contiguous and self._rereads_storage():
            self._in_order = Once(partial(_reordered, base, window))
            if self.bytes_held(self.size) > _REORDERED_BYTES:
                self.step = _PIECE_ELEMENTS

    def read(self, start: int, stop: int) -> Bits:
        """Read a range, from the reordered copy if there is one or the read is worth one."""
        if self._is_contiguous:
            offset = self._window.offset
            return self._base.read(offset + start, offset + stop)
        if self._in_order and (self._in_order.is_done or stop - start >= _SCAN_ELEMENTS):
            return self._in_order().read(start, stop)
        out = self._empty(stop - start)
        for box, part in boxes_within(out, self.shape, start):
            part[...] = _read_box_of_window(self._base, self._window, box)
        return out

    def read_box(self, box: Box) -> Bits:
        """Read a box. Many whole rows suggest a full pass, so they come from the reordered copy."""
        if self._in_order:
            shape = extent(box)
            if prod(shape) >= _SCAN_ELEMENTS and shape[1:] == self.shape[1:]:
                return super().read_box(box)
        return _read_box_of_window(self._base, self._window, box)

    def _rereads_storage(self) -> bool:
        """Return whether a pass in this view's order would read the storage more than twice."""
        strides = self._window.strides
        reach = span(self.shape, strides)
        if min(self.size, reach) <= 2 * self.step:
            return False
        reads = self.size // self.step
        first_read = next(boxes(self.shape, 0, self.step))
        return reads * span(extent(first_read), strides) > 2 * reach


def _read_box_of_window(base: Values, window: Window, box: Box) -> Bits:
    return base._read_window(window_of(box, window.strides, window.offset))


def _reordered(base: Values, window: Window) -> Values:
    """Return a window's elements in their new order, from one pass over the storage."""
    most_elements = _REORDERED_BYTES // base.bytes_held(1)
    if prod(window.shape) <= most_elements:
        return InMemory(base.dtype, window.shape, base._read_window(window).ravel())
    spool = _Spool(base.dtype)
    tiles = []
    for box in _cut_up(whole(window.shape), window.strides, most_elements):
        place = spool.append(_read_box_of_window(base, window, box))
        tiles.append((box, partial(spool.view, place)))
    return TiledValues(base.dtype, window.shape, tiles)


def _cut_up(box: Box, strides: Shape, most_elements: int) -> Iterator[Box]:
    """Halve a box until no part has more than `most_elements`."""
    if prod(extent(box)) <= most_elements:
        yield box
        return
    for half in halves(box, strides):
        yield from _cut_up(half, strides, most_elements)


class _Spool(Values):
    """Arrays, one after another in a temporary file."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype, (0,), _PIECE_ELEMENTS)
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, bits: Bits) -> Window:
        """Write an array at the end, and return where it lies."""
        try:
            self._file.write(np.ascontiguousarray(bits).data)
            self._file.flush()
        except OSError as error:
            shown = f"a temporary file in {tempfile.gettempdir()}"
            raise from_os_error(error, shown, "write") from None
        place = Window(bits.shape, row_major(bits.shape), self.size)
        self.size += bits.size
        return place

    def read(self, start: int, stop: int) -> Bits:
        with self._lock:
            self._file.seek(self.bytes_held(start))
            data = self._file.read(self.bytes_held(stop - start))
        return np.frombuffer(data, bits_dtype(self.dtype))


class Cached(Values):
    """Values that are used again and again, held in memory from the first read on."""

    def __init__(self, base: Values) -> None:
        super().__init__(base.dtype, base.shape)
        self._in_memory = Once(lambda: InMemory(base.dtype, base.shape, base.read(0, base.size)))

    def read(self, start: int, stop: int) -> Bits:
        """Read a range from memory, loading all the values the first time."""
        return self._in_memory().read(start, stop)


def cached_if_small(values: Values) -> Values:
    """Return values that will be held in memory, unless they are too many."""
    if values.size > _MOST_CACHED_ELEMENTS:
        return values
    return Cached(values)


class Joined(Values):
    """The elements of several parts, one part after another."""

    def __init__(self, parts: Sequence[Values], shape: Shape) -> None:
        super().__init__(parts[0].dtype, shape, max(part.step for part in parts))
        offsets = accumulate((part.size for part in parts), initial=0)
        self._parts = list(zip(offsets, parts, strict=False))

    def read(self, start: int, stop: int) -> Bits:
        """Read a range from each part that it touches."""
        reads = []
        for offset, part in self._parts:
            first = max(0, start - offset)
            last = min(part.size, stop - offset)
            if first < last:
                reads.append(part.read(first, last))
        if len(reads) == 1:
            return reads[0]
        return np.concatenate([self._empty(0), *reads])


class Mapped(Values):
    """Other values, with `change(bits, position)` applied to each chunk."""

    def __init__(self, base: Values, dtype: DType, change: Callable[[Bits, int], Bits]) -> None:
        super().__init__(dtype, base.shape, base.step)
        self._base = base
        self._change = change

    def read(self, start: int, stop: int) -> Bits:
        """Read a range, and change it a chunk at a time."""
        out = self._empty(stop - start)
        filled = 0
        for bits in self._base.chunks(range(start, stop)):
            out[filled : filled + len(bits)] = self._change(bits, start + filled)
            filled += len(bits)
        return out


class ByRows(Values):
    """A matrix that is computed a whole row at a time."""

    def read(self, start: int, stop: int) -> Bits:
        """Compute the rows that hold a range."""
        width = self.shape[1] or 1
        first_row, skipped = divmod(start, width)
        last_row = (stop + width - 1) // width
        bits = self._compute_rows(range(first_row, last_row)).ravel()
        return bits[skipped : skipped + stop - start]

    @abstractmethod
    def _compute_rows(self, rows: range) -> Bits: ...


Tile = tuple[Box, Callable[[], Values]]  # where it lies, and a function that opens it


class TiledValues(Values):
    """A tensor made of tiles, each opened when a read touches it. What none covers is zero."""

    def __init__(self, dtype: DType, shape: Shape, tiles: Sequence[Tile]) -> None:
        super().__init__(dtype, shape, _PIECE_ELEMENTS)
        self._tiles = tiles

    def read(self, start: int, stop: int) -> Bits:
        """Read a range from each tile that it touches."""
        out = np.zeros(stop - start, bits_dtype(self.dtype))
        for box, part in boxes_within(out, self.shape, start):
            for place, open_tile in self._tiles:
                overlap = [
                    range(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(box, place, strict=True)
                ]
                if all(overlap):
                    index = as_index(relative_to(overlap, box))
                    part[index] = open_tile().read_box(relative_to(overlap, place))
        return out


class InMemory(Values):
    """The elements of a flat array."""

    def __init__(self, dtype: DType, shape: Shape, bits: Bits) -> None:
        super().__init__(dtype, shape)
        self._bits = bits.view()
        self._bits.flags.writeable = False

    def read(self, start: int, stop: int) -> Bits:
        """Return a read-only view of a range."""
        return self._bits[start:stop]
