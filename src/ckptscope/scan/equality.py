"""Finds the pairs of tensors that are stored as the very same bytes, and so need no decoding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import UndecodableError
from ckptscope.core.tensors import Address, Encoding, Storage, Tensor
from ckptscope.scan.executor import execute, reach_of
from ckptscope.scan.finiteness import Finiteness, finiteness, finiteness_of_bits
from ckptscope.sources.base import Memory, Slice, Source
from ckptscope.sources.session import Advance, Session
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import bits_dtype
from ckptscope.values.store import Store, stored

_PIECE_BYTES = 8 << 20
_IN_MEMORY = Address("bytes that were just compared")
_USUAL_FLOATS = ("bfloat16", "float16", "float32")
_SAMPLE_BYTES = 4096  # tensors that differ mostly do so at once
_WORTH_SAMPLING_BYTES = 16 * _SAMPLE_BYTES


@dataclass(frozen=True)
class EqualityTask:
    """The task of comparing `work` bytes of two tensors, from `start` on."""

    position: int  # of its pair
    store: Store
    tensors: tuple[Tensor, Tensor]
    start: int
    work: int

    @property
    def memory(self) -> int:
        """It holds two chunks at a time, which of a remote file are the whole piece."""
        return self.work if self.store.is_remote else 0

    def run(self, advance: Advance) -> Finiteness | None:
        """Return the NaN and Inf that both tensors have in this piece, or None if they differ."""
        result = self._compare()
        advance(self.work)
        return result

    def _compare(self) -> Finiteness | None:
        tensor, other = self.tensors
        a = self._bytes(tensor)
        b = self._bytes(other)
        is_long = self.work > _WORTH_SAMPLING_BYTES
        if is_long and a.read_some(0, _SAMPLE_BYTES) != b.read_some(0, _SAMPLE_BYTES):
            return None
        total = Finiteness()
        step = _in_whole_blocks(max(a.chunk_bytes, b.chunk_bytes), tensor.dtype)
        for offset in range(0, self.work, step):
            data = a.read_some(offset, step)
            if data != b.read_some(offset, step):
                return None
            total = total.merged(_finiteness_of(data, tensor))
        return total

    def _bytes(self, tensor: Tensor) -> Source:
        tensor_start, _ = tensor.byte_range
        return Slice(self.store.bytes_of(stored(tensor)), tensor_start + self.start, self.work)


def are_stored_alike(a: Tensor, b: Tensor) -> bool:
    """Return whether equal values would be equal bytes."""
    if a.assembly or b.assembly or a.strides or b.strides:
        return False
    if not a.storage or not b.storage:
        return False
    if (a.dtype, a.shape, a.bytes, a.conj, a.neg) != (b.dtype, b.shape, b.bytes, b.conj, b.neg):
        return False
    are_raw = a.storage.encoding is b.storage.encoding is Encoding.RAW
    block = a.dtype.block_elements
    start_at_blocks = a.offset % block == 0 and b.offset % block == 0
    return are_raw and start_at_blocks and a.storage.big_endian == b.storage.big_endian


def compare_bytes(
    pairs: Sequence[tuple[Tensor, Tensor]], store: Store, session: Session
) -> list[Finiteness | None]:
    """Return the NaN and Inf in each pair whose bytes are equal, and None for each other pair."""
    candidates = {index: pair for index, pair in enumerate(pairs) if are_stored_alike(*pair)}
    equal_so_far = dict.fromkeys(candidates, Finiteness())
    store.expect(tensor for pair in candidates.values() for tensor in pair)

    def tasks() -> Iterator[EqualityTask]:
        for position, (a, b) in candidates.items():
            size = _in_whole_blocks(_PIECE_BYTES, a.dtype)
            for start in range(0, a.bytes, size):
                if position not in equal_so_far:  # tasks are drawn late, so it may be settled
                    break
                yield EqualityTask(position, store, (a, b), start, min(size, a.bytes - start))

    total_bytes = sum(a.bytes for a, _ in candidates.values())
    reach = reach_of(store)
    pieces = execute("comparing bytes", total_bytes, tasks(), session, reach, store.is_remote)
    for task, piece in pieces:
        if piece is None:
            equal_so_far.pop(task.position, None)
        elif task.position in equal_so_far:
            equal_so_far[task.position] = equal_so_far[task.position].merged(piece)
    return [equal_so_far.get(position) for position in range(len(pairs))]


def _in_whole_blocks(size: int, dtype: DType) -> int:
    return size - size % (dtype.block_bytes or 1)


def _finiteness_of(data: bytes, tensor: Tensor) -> Finiteness:
    """Count NaN and Inf in some of a tensor's bytes that have already been read."""
    dtype = tensor.dtype
    if not dtype.holds_reals:
        return Finiteness()
    big_endian = stored(tensor).big_endian
    if dtype in _USUAL_FLOATS and not big_endian:  # opening them would cost more than counting
        return finiteness_of_bits(np.frombuffer(data, bits_dtype(dtype)), dtype)
    count = len(data) // dtype.block_bytes * dtype.block_elements
    storage = Storage(_IN_MEMORY, 0, len(data), big_endian=big_endian)
    store = Store({_IN_MEMORY: partial(Memory, _IN_MEMORY, data)})
    try:
        values = open_values(Tensor(tensor.name, dtype, (count,), storage), store)
    except UndecodableError:
        return Finiteness()
    return finiteness(values, range(values.size))
