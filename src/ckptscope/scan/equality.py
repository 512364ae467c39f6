"""Finds the pairs of tensors that are stored as the very same bytes, and so need no decoding."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptscope.model.tensors import Encoding, Tensor
from ckptscope.scan.executor import execute, reach_of
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.session import Advance, Session
from ckptscope.values.store import Store, stored

_PIECE_BYTES = 8 << 20
_GLANCE_BYTES = 4096  # tensors that differ mostly do so at once


class EqualityTask(NamedTuple):
    position: int  # of its pair
    store: Store
    tensors: tuple[Tensor, Tensor]
    start: int
    work: int
    memory: int = 0  # it holds two chunks at a time

    def run(self, advance: Advance) -> bool:
        a, b = (self._bytes(tensor) for tensor in self.tensors)
        step = max(a.chunk_bytes, b.chunk_bytes)
        glance = [] if self.work <= 16 * _GLANCE_BYTES else [(0, _GLANCE_BYTES)]
        places = [*glance, *((at, step) for at in range(0, self.work, step))]
        is_equal = all(a.read_some(*place) == b.read_some(*place) for place in places)
        advance(self.work)
        return is_equal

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


def have_equal_bytes(
    pairs: Sequence[tuple[Tensor, Tensor]], store: Store, session: Session
) -> list[bool]:
    """False also for tensors that are not stored alike."""
    equal = [are_stored_alike(a, b) for a, b in pairs]
    candidates = [(position, pair) for position, pair in enumerate(pairs) if equal[position]]
    store.expect(tensor for _, pair in candidates for tensor in pair)
    tasks = (
        EqualityTask(position, store, (a, b), start, min(_PIECE_BYTES, a.bytes - start))
        for position, (a, b) in candidates
        for start in range(0, a.bytes, _PIECE_BYTES)
        if equal[position]  # tasks are drawn late, so an earlier one may have settled it
    )
    total = sum(a.bytes for _, (a, _) in candidates)
    for task, is_equal in execute("comparing bytes", total, tasks, session, reach_of(store)):
        equal[task.position] &= is_equal
    return equal
