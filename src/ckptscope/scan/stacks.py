"""Measures many small tensors at once, as the rows of one matrix.

A mixture of experts has 100,000 tensors, and opening and measuring each by itself takes far longer
than its values do.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ckptscope.core.dtypes import DType
from ckptscope.core.tensors import Address, Encoding, Tensor
from ckptscope.values.lazy import InMemory
from ckptscope.values.numbers import Array, Bits, bits_dtype, to_numbers
from ckptscope.values.store import Store

_MOST_ELEMENTS = 1 << 14  # of one tensor; a larger one is quicker by itself
_STACKED_DTYPES = frozenset({"bfloat16", "float16", "float32", "float8_e4m3fn", "float8_e5m2"})
_RAW = Encoding.RAW  # looking a member up is slow

Kernel = Callable[..., Any]
StackKernel = Callable[..., Sequence[Any]]
SomeStackKernel = TypeVar("SomeStackKernel", bound=StackKernel)

_STACK_KERNELS: dict[Kernel, StackKernel] = {}


class Stack(NamedTuple):
    """The values of some tensors of one size and dtype, with a row for each."""

    bits: Bits
    dtype: DType

    def numbers(self) -> Array:
        """Return the values as float32."""
        return to_numbers(self.bits, self.dtype)


def stack_kernel_for(kernel: Kernel) -> Callable[[SomeStackKernel], SomeStackKernel]:
    """Register a function that gives a kernel's result for each row of its inputs' stacks.

    It gives None for a row that it leaves to the kernel itself, such as one with a NaN.
    """

    def register(stack_kernel: SomeStackKernel) -> SomeStackKernel:
        _STACK_KERNELS[kernel] = stack_kernel
        return stack_kernel

    return register


def has_stack_kernel(kernel: Kernel) -> bool:
    """Return whether a kernel can measure many tensors at once."""
    return kernel in _STACK_KERNELS


def can_be_stacked(tensor: Tensor) -> bool:
    """Return whether a tensor is a few floats, which are all there and stored just as they are."""
    storage = tensor.storage
    if storage is None or storage.encoding is not _RAW or storage.missing or storage.big_endian:
        return False
    if tensor.assembly or tensor.strides or tensor.conj or tensor.neg:
        return False
    elements = prod(tensor.shape)
    if not (0 < elements <= _MOST_ELEMENTS and tensor.dtype in _STACKED_DTYPES):
        return False
    return (tensor.offset + elements) * tensor.dtype.block_bytes <= storage.size


def are_neighbours(first: Tensor, second: Tensor) -> bool:
    """Return whether one read gives two tensors that can be stacked, one after the other."""
    return len(_runs([first, second])) == 1


def measure_in_stacks(
    kernel: Kernel, sides: Sequence[Sequence[Tensor]], stores: Sequence[Store]
) -> list[Any]:
    """Return a kernel's result for each of many measurements.

    Args:
        kernel: One that has a stack kernel.
        sides: For each input of the kernel, that tensor of each measurement.
        stores: For each input, the store that holds those.

    Raises:
        DamageError: Some of them can't be read.
    """
    data = list(map(_read_each, sides, stores))
    alike = defaultdict(list)
    for position, tensors in enumerate(zip(*sides, strict=True)):
        dtypes = tuple([tensor.dtype for tensor in tensors])
        alike[dtypes, prod(tensors[0].shape)].append(position)

    results: list[Any] = [None] * len(sides[0])
    for (dtypes, _), positions in alike.items():
        stacks = [
            _stacked([own[position] for position in positions], dtype)
            for own, dtype in zip(data, dtypes, strict=True)
        ]
        for position, result in zip(positions, _measure_rows(kernel, stacks), strict=True):
            results[position] = result
    return results


def _stacked(rows: Sequence[bytes], dtype: DType) -> Stack:
    bits = np.frombuffer(b"".join(rows), bits_dtype(dtype))
    return Stack(bits.reshape(len(rows), -1), dtype)


def _measure_rows(kernel: Kernel, stacks: Sequence[Stack]) -> Iterator[Any]:
    with np.errstate(all="ignore"):
        results = _STACK_KERNELS[kernel](*stacks)
    _, size = stacks[0].bits.shape
    for row, result in enumerate(results):
        if result is None:
            values = [InMemory(stack.dtype, (size,), stack.bits[row]) for stack in stacks]
            result = kernel(*values, range(size))
        yield result


class _Run(NamedTuple):
    """Tensors that lie one after another at an address."""

    address: Address
    edges: list[int]  # where the first starts, and then where each ends


def _read_each(tensors: Sequence[Tensor], store: Store) -> list[bytes]:
    """Return the bytes of each tensor. Neighbours share a read."""
    each = []
    for address, edges in _runs(tensors):
        first = edges[0]
        data = store.open(address).read_at(first, edges[-1] - first)
        each += [data[start - first : end - first] for start, end in pairwise(edges)]
    return each


def _runs(tensors: Sequence[Tensor]) -> list[_Run]:
    runs: list[_Run] = []
    for tensor in tensors:
        storage, width = tensor.storage, tensor.dtype.block_bytes
        assert storage
        start = storage.offset + width * tensor.offset
        if not (runs and runs[-1].edges[-1] == start and runs[-1].address == storage.address):
            runs.append(_Run(storage.address, [start]))
        runs[-1].edges.append(start + width * prod(tensor.shape))
    return runs
