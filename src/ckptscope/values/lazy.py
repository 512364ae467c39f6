"""Values that are read only when asked for, any range at a time. Views compose."""

import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import from_os_error
from ckptscope.core.shapes import Rearrangement, Shape, Window, is_row_major, row_major, span
from ckptscope.values.boxes import (
    Box,
    as_index,
    boxes,
    boxes_within,
    extent,
    halves,
    whole,
    window_of,
    within,
)
from ckptscope.values.numbers import Bits, bits_dtype
from ckptscope.values.once import Once

CHUNK_ELEMENTS = 1 << 17  # as float64, these still fit in a core's cache
_PIECE_ELEMENTS = 1 << 21
_REORDERED_BYTES = 16 << 20  # more than this is put in order on disk
_KEPT_ELEMENTS = 1 << 22
_FEW_ELEMENTS = 64  # are worth a read each
_SCAN_ELEMENTS = 1 << 14  # a read this long is taken for part of a pass over the whole
_NEARBY_BYTES = 64 << 10


class Values(ABC):
    """A tensor's elements in row-major order. `step` is the best number to read at once.

    An array that `read` gives is the caller's own if it is writeable.
    """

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
        views = [self.view(window) for window in rearrangement.windows]
        is_one_view = len(views) == 1 and views[0].shape == rearrangement.shape
        return views[0] if is_one_view else Joined(views, rearrangement.shape)

    def read_box(self, box: Box) -> Bits:
        """The elements in a box, in its shape. No step may be negative."""
        return self._read_window(window_of(box, row_major(self.shape)))

    def _read_window(self, window: Window) -> Bits:
        shape, strides, offset = window
        size, reach = prod(shape), span(shape, strides)
        if not size or is_row_major(shape, strides):
            return self.read(offset, offset + size).reshape(shape) if size else self._empty(shape)
        is_sparse = size <= _FEW_ELEMENTS and self.bytes_held(reach) > _NEARBY_BYTES
        if reach <= self.step and not is_sparse:
            flat = self.read(offset, offset + reach)
            steps = [s * flat.strides[0] * (n > 1) for n, s in zip(shape, strides, strict=True)]
            return as_strided(flat, shape, steps, writeable=False)
        out = self._empty(shape)
        for part in self._nearby_parts(whole(shape), strides, is_sparse):
            out[as_index(part)] = self._read_window(window_of(part, strides, offset))
        return out

    def _nearby_parts(self, box: Box, strides: Shape, is_sparse: bool) -> Iterator[Box]:
        for half in halves(box, strides):
            if is_sparse or span(extent(half), strides) <= self.step:
                yield half
            else:
                yield from self._nearby_parts(half, strides, is_sparse)

    def _empty(self, shape: int | Shape) -> Bits:
        return np.empty(shape, bits_dtype(self.dtype))


class Viewed(Values):
    """A strided view. One that would reread its storage for each read is reordered once."""

    def __init__(self, base: Values, window: Window) -> None:
        super().__init__(base.dtype, window.shape, base.step)
        self._base, self._window = base, window
        self._contiguous = is_row_major(window.shape, window.strides)
        self.remote = base.remote and self._contiguous
        self._in_order: Once[Values] | None = None
        if not self._contiguous and self._rereads_storage():
            self._in_order = Once(partial(_reordered, base, window))
            if self.bytes_held(self.size) > _REORDERED_BYTES:
                self.step = _PIECE_ELEMENTS

    def read(self, start: int, stop: int) -> Bits:
        offset = self._window.offset
        if self._contiguous:
            return self._base.read(offset + start, offset + stop)
        if self._in_order and (self._in_order.is_done or stop - start >= _SCAN_ELEMENTS):
            return self._in_order().read(start, stop)
        out = self._empty(stop - start)
        for box, part in boxes_within(out, self.shape, start):
            part[...] = self._base._read_window(window_of(box, self._window.strides, offset))
        return out

    def read_box(self, box: Box) -> Bits:
        if (
            self._in_order
            and prod(extent(box)) >= _SCAN_ELEMENTS
            and extent(box)[1:] == self.shape[1:]
        ):
            return super().read_box(box)
        return self._base._read_window(window_of(box, self._window.strides, self._window.offset))

    def _rereads_storage(self) -> bool:
        strides, reach = self._window.strides, span(self.shape, self._window.strides)
        if min(self.size, reach) <= 2 * self.step:
            return False
        first_read = next(boxes(self.shape, 0, self.step))
        return self.size // self.step * span(extent(first_read), strides) > 2 * reach


def _reordered(base: Values, window: Window) -> Values:
    """A view's elements in their new order, from one pass over the storage."""
    most = _REORDERED_BYTES // base.bytes_held(1)
    if prod(window.shape) <= most:
        return InMemory(base.dtype, window.shape, base._read_window(window).ravel())

    def tiles(box: Box) -> Iterator[Box]:
        if prod(extent(box)) <= most:
            yield box
        else:
            yield from chain.from_iterable(map(tiles, halves(box, window.strides)))

    spool = _Spool(base.dtype)
    placed = [
        (box, spool.keep(base._read_window(window_of(box, window.strides, window.offset))))
        for box in tiles(whole(window.shape))
    ]
    return Mosaic(base.dtype, window.shape, [(box, partial(spool.view, at)) for box, at in placed])


class _Spool(Values):
    """Arrays, one after another in a temporary file."""

    def __init__(self, dtype: DType) -> None:
        super().__init__(dtype, (0,), _PIECE_ELEMENTS)
        self._lock = threading.Lock()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, bits: Bits) -> Window:
        try:
            self._file.write(np.ascontiguousarray(bits).data)
            self._file.flush()
        except OSError as error:
            raise from_os_error(
                error, f"a temporary file in {tempfile.gettempdir()}", "write"
            ) from None
        self.size += bits.size
        return Window(bits.shape, row_major(bits.shape), self.size - bits.size)

    def read(self, start: int, stop: int) -> Bits:
        with self._lock:
            self._file.seek(self.bytes_held(start))
            data = self._file.read(self.bytes_held(stop - start))
        return np.frombuffer(data, bits_dtype(self.dtype))


class Kept(Values):
    """Values that are used again and again, held in memory from the first read on."""

    def __init__(self, base: Values) -> None:
        super().__init__(base.dtype, base.shape)
        self._held = Once(lambda: InMemory(base.dtype, base.shape, base.read(0, base.size)))

    def read(self, start: int, stop: int) -> Bits:
        return self._held().read(start, stop)


def kept_if_small(values: Values) -> Values:
    return Kept(values) if values.size <= _KEPT_ELEMENTS else values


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
        for box, part in boxes_within(out, self.shape, start):
            for place, open_tile in self._tiles:
                shared = [
                    range(max(a.start, b.start), min(a.stop, b.stop))
                    for a, b in zip(box, place, strict=True)
                ]
                if all(shared):
                    part[as_index(within(shared, box))] = open_tile().read_box(
                        within(shared, place)
                    )
        return out


class InMemory(Values):
    def __init__(self, dtype: DType, shape: Shape, bits: Bits) -> None:
        super().__init__(dtype, shape)
        self._bits = bits.view()
        self._bits.flags.writeable = False

    def read(self, start: int, stop: int) -> Bits:
        return self._bits[start:stop]
