"""Finds the pairs of tensors that are stored as the very same bytes, and so need no decoding."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor
from ckptscope.scan.executor import execute, reach_of
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.sources.base import Memory, Slice, Source
from ckptscope.sources.session import Advance, Session
from ckptscope.values.decode import open_values
from ckptscope.values.store import Store, stored

_PIECE_BYTES = 8 << 20
_AT_HAND = Address("bytes that were just compared")
_GLANCE_BYTES = 4096  # tensors that differ mostly do so at once


class EqualityTask(NamedTuple):
    position: int  # of its pair
    store: Store
    tensors: tuple[Tensor, Tensor]
    start: int
    work: int
    memory: int = 0  # it holds two chunks at a time

    def run(self, advance: Advance) -> Finiteness | None:
        """Return the NaN and Inf that both tensors have in this piece, or None if they differ."""
        found = self._compare()
        advance(self.work)
        return found

    def _compare(self) -> Finiteness | None:
        a, b = (self._bytes(tensor) for tensor in self.tensors)
        is_long = self.work > 16 * _GLANCE_BYTES
        if is_long and a.read_some(0, _GLANCE_BYTES) != b.read_some(0, _GLANCE_BYTES):
            return None
        found = Finiteness()
        step = _in_whole_blocks(max(a.chunk_bytes, b.chunk_bytes), self.tensors[0].dtype)
        for at in range(0, self.work, step):
            data = a.read_some(at, step)
            if data != b.read_some(at, step):
                return None
            found = found.merged(_finiteness_of(data, self.tensors[0]))
        return found

    def _bytes(self, tensor: Tensor) -> Source:
        return Slice(
            self.store.bytes_of(stored(tensor)), tensor.byte_range[0] + self.start, self.work
        )


def are_stored_alike(a: Tensor, b: Tensor) -> bool:
    """Whether equal values would be equal bytes."""
    if a.assembly or b.assembly or not (a.storage and b.storage) or a.strides or b.strides:
        return False
    traits_a, traits_b = ((t.dtype, t.shape, t.bytes, t.conj, t.neg) for t in (a, b))
    return (
        traits_a == traits_b
        and a.storage.encoding is b.storage.encoding is Encoding.RAW
        and a.storage.big_endian == b.storage.big_endian
        and not (a.offset % a.dtype.block_elements or b.offset % b.dtype.block_elements)
    )


def compare_bytes(
    pairs: Sequence[tuple[Tensor, Tensor]], store: Store, session: Session
) -> list[Finiteness | None]:
    """Return the NaN and Inf in each pair whose bytes are equal, and None for each other pair."""
    found = [Finiteness() if are_stored_alike(a, b) else None for a, b in pairs]
    candidates = [(at, pair) for at, pair in enumerate(pairs) if found[at] is not None]
    store.expect(tensor for _, pair in candidates for tensor in pair)

    def tasks() -> Iterator[EqualityTask]:
        for position, (a, b) in candidates:
            size = _in_whole_blocks(_PIECE_BYTES, a.dtype)
            for start in range(0, a.bytes, size):
                if found[position] is None:  # tasks are drawn late, so it may be settled by now
                    break
                yield EqualityTask(position, store, (a, b), start, min(size, a.bytes - start))

    total = sum(a.bytes for _, (a, _) in candidates)
    for task, piece in execute("comparing bytes", total, tasks(), session, reach_of(store)):
        so_far = found[task.position]
        found[task.position] = None if so_far is None or piece is None else so_far.merged(piece)
    return found


def _in_whole_blocks(size: int, dtype: DType) -> int:
    return size - size % (dtype.block_bytes or 1)


def _finiteness_of(data: bytes, tensor: Tensor) -> Finiteness:
    """Count NaN and Inf in some of a tensor's bytes, which are at hand and need no second read."""
    dtype = tensor.dtype
    if not dtype.holds_reals:
        return Finiteness()
    count = len(data) // dtype.block_bytes * dtype.block_elements
    storage = Storage(_AT_HAND, 0, len(data), big_endian=stored(tensor).big_endian)
    store = Store({_AT_HAND: partial(Memory, _AT_HAND, data)})
    try:
        values = open_values(Tensor(tensor.name, dtype, (count,), storage), store)
    except UndecodableError:
        return Finiteness()
    return finiteness(values, range(values.size))
