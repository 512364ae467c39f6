"""Opens any tensor, of any format, as lazy values."""

import json
from functools import partial
from math import prod

import numpy as np

from ckptscope.core.dtypes import DTYPES, FLOAT32, DType, Kind
from ckptscope.core.errors import DamageError, UndecodableError, expands_too_far, malformed
from ckptscope.core.findings import Severity
from ckptscope.core.limits import FREE_EXPANSION_BYTES, most_expanded_bytes
from ckptscope.core.recipes import Rearranged, Shortcut
from ckptscope.core.shapes import Window, row_major, span
from ckptscope.core.tensors import (
    Affine,
    Derived,
    Encoding,
    Sparse,
    Storage,
    Tensor,
    Tiled,
    Wrapped,
)
from ckptscope.formats import registry
from ckptscope.formats.contents import Contents
from ckptscope.sources.base import Slice, Source
from ckptscope.sources.decoded import Decoded
from ckptscope.values.arrays import read_array
from ckptscope.values.computed import apply_recipe
from ckptscope.values.ggml import Dequantized
from ckptscope.values.lazy import InMemory, Mapped, TiledValues, Values
from ckptscope.values.numbers import Array, Bits, bits_dtype, is_native, to_numbers
from ckptscope.values.raw import RawValues, VarintDecoder
from ckptscope.values.sparse import SparseValues
from ckptscope.values.store import Store, incomplete, stored

_INTEGERS_UNDER = {
    "qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint4", "quint2x4": "uint2",
}  # fmt: skip


def open_values(tensor: Tensor, store: Store) -> Values:
    """Open a tensor's values, to be read a range at a time.

    Raises:
        UndecodableError: They can't be known.
        DamageError: They are lost.
    """
    if not tensor.complete:
        raise incomplete(tensor)
    assembly = tensor.assembly
    if isinstance(assembly, Derived):
        parts = [open_values(part, store) for part in assembly.parts]
        return apply_recipe(assembly.recipe, parts, tensor.dtype, tensor.shape)
    stored_bytes = sum(storage.size for storage in tensor.storages)
    most_bytes = most_expanded_bytes(stored_bytes)
    if stored_bytes and tensor.dtype.bytes_for(tensor.elements) > most_bytes:
        raise expands_too_far()
    match assembly:
        case Wrapped(class_name):
            raise UndecodableError(f"only {class_name} knows how its parts make its values")
        case Sparse():
            if not stored_bytes and tensor.elements > FREE_EXPANSION_BYTES:
                raise expands_too_far()
            parts = [open_values(part, store) for part in assembly.parts]
            return SparseValues(assembly.layout, tensor.shape, parts)
        case Tiled():
            return _open_tiled(tensor, assembly, store)
        case Affine():
            return _dequantized(_open_stored(tensor, store), assembly, store)
    values = _open_stored(tensor, store)
    if tensor.conj or tensor.neg:
        return _with_conj_and_neg(values, tensor)
    return values


def open_unordered(tensor: Tensor, store: Store) -> Values:
    """Open a tensor's values in the order that is quickest to read, for sums and counts."""
    match tensor.assembly:
        case Derived(Shortcut(unordered=unordered)):
            return open_values(unordered, store)
        case Derived(Rearranged(rearrangement), (original,)):
            if rearrangement.is_reordering_of(original.value_shape):
                return open_unordered(original, store)
    if tensor.strides and tensor.assembly is None:
        longest_stride_first = sorted(zip(tensor.strides, tensor.shape, strict=True), reverse=True)
        strides, shape = zip(*longest_stride_first, strict=True)
        tensor = tensor._replace(shape=shape, strides=strides)
    return open_values(tensor, store)


def _open_tiled(tensor: Tensor, tiled: Tiled, store: Store) -> Values:
    if tensor.dtype.kind in (Kind.OPAQUE, Kind.AFFINE) or tensor.value_shape != tensor.shape:
        raise UndecodableError(f"parts of dtype {tensor.dtype} can't be put together")
    tiles = []
    for part, origin in zip(tiled.parts, tiled.origins, strict=True):
        sides = zip(origin, part.shape, strict=True)
        place = tuple(range(start, start + size) for start, size in sides)
        tiles.append((place, partial(open_values, part, store)))
    return TiledValues(tensor.dtype, tensor.shape, tiles)


def _open_stored(tensor: Tensor, store: Store) -> Values:
    """Open the elements that a tensor's shape, strides and offset select from its storage."""
    storage = stored(tensor)
    dtype = tensor.dtype
    if not dtype.block_bytes and dtype.kind is not Kind.STRING:
        raise UndecodableError(f"its dtype, {dtype}, is unknown")
    if storage.encoding is Encoding.TORCH_ARCHIVE:
        return _open_archived(tensor, storage, store)
    window = Window(tensor.shape, tensor.strides or row_major(tensor.shape), tensor.offset)
    if dtype == "float4_e2m1fn_x2":  # torch counts these in pairs
        doubled_strides = [2 * stride for stride in window.strides]
        pairs = Window((*window.shape, 2), (*doubled_strides, 1), 2 * window.offset)
        singles = _open_window(storage, DTYPES["float4_e2m1fn"], pairs, store)
        return singles.view(Window(tensor.value_shape, row_major(tensor.value_shape)))
    if dtype.kind is Kind.OPAQUE:
        dtype = DTYPES[f"uint{8 * dtype.block_bytes}"]
    elif dtype in _INTEGERS_UNDER:
        dtype = DTYPES[_INTEGERS_UNDER[dtype]]
    return _open_window(storage, dtype, window, store)


def _open_window(storage: Storage, dtype: DType, window: Window, store: Store) -> Values:
    """Open a window on a storage whose elements have this dtype, whatever its encoding."""
    size = prod(window.shape)
    if size == 0:
        return _no_values(dtype, window)
    source = store.bytes_of(storage)
    if storage.encoding is Encoding.STRINGS:
        return _read_strings(source, dtype, window)
    if dtype.kind is Kind.BLOCK:
        return Dequantized(source, dtype, window.shape, storage.big_endian)
    if dtype.kind is Kind.STRING:
        raise UndecodableError("its strings are stored as raw bytes")
    packed = True
    if storage.encoding is Encoding.VARINTS:
        packed = dtype.bits != 6  # a varint holds one 6-bit value, or a byte of smaller ones
        decoded_bytes = storage.size if packed else size
        decoder = VarintDecoder(source, min(8, bits_dtype(dtype).itemsize))
        source = Decoded(source.address, decoded_bytes, decoder)
    if window.offset == 0 and window.strides == row_major(window.shape):
        return RawValues(source, dtype, window.shape, storage.big_endian, packed)
    reach = window.offset + span(window.shape, window.strides)
    return RawValues(source, dtype, (reach,), storage.big_endian, packed).view(window)


def _no_values(dtype: DType, window: Window) -> Values:
    if dtype.kind is Kind.BLOCK:
        dtype = FLOAT32
    return InMemory(dtype, window.shape, np.empty(0, bits_dtype(dtype)))


def _read_strings(source: Source, dtype: DType, window: Window) -> Values:
    texts = json.loads(source.read_all())
    if len(texts) != prod(window.shape) or dtype.kind is not Kind.STRING:
        raise malformed(source, "a tensor's strings don't fill its shape")
    return InMemory(dtype, window.shape, np.array(texts, object))


def _open_archived(tensor: Tensor, storage: Storage, store: Store) -> Values:
    """Open a tensor of a distributed checkpoint, which is a `torch.save` file of its own."""
    outer = store.open(storage.address)
    address = outer.member_address(f"archive at {storage.offset}")
    source = Slice(outer, storage.offset, storage.encoded_size, address)
    if source.read_some(0, 2) != b"PK":
        raise UndecodableError("it is stored through an extension, such as compression")
    contents = Contents(str(source))
    registry.read(source, contents)
    for finding in contents.findings:
        if finding.severity is Severity.ERROR:
            raise DamageError(finding)
    archived = [(inner.dtype, inner.shape) for inner in contents.tensors]
    if archived != [(tensor.dtype, tensor.shape)]:
        raise malformed(source, f"it does not hold {tensor.name}")
    return open_values(contents.tensors[0], Store(contents.openers))


def _dequantized(integers: Values, affine: Affine, store: Store) -> Values:
    """Apply the scale and the zero point of one of torch's quantized tensors."""

    def per_channel(number: float | Tensor) -> Array:
        if not isinstance(number, Tensor):
            return np.array([number], np.float32)
        channels = read_array(open_values(number, store)).astype(np.float32).ravel()
        channels_shape = integers.shape[affine.axis : affine.axis + 1]
        if len(channels) != 1 and channels.shape != channels_shape:
            raise UndecodableError("its scales don't match its channels")
        return channels

    scale = per_channel(affine.scale)
    zero_point = per_channel(affine.zero_point)
    run = prod(integers.shape[affine.axis + 1 :])  # neighbouring elements of one channel

    def dequantize(bits: Bits, start: int) -> Bits:
        channel: Array = np.zeros(1, int)
        if affine.parts:
            channel = np.arange(start, start + len(bits)) // run
        shifted = bits.astype(np.float32) - zero_point[channel % len(zero_point)]
        with np.errstate(all="ignore"):
            return np.asarray(shifted * scale[channel % len(scale)])

    return Mapped(integers, FLOAT32, dequantize)


def _with_conj_and_neg(values: Values, tensor: Tensor) -> Values:
    """Apply the conjugation and the negation that torch records as flags."""
    dtype = values.dtype
    if dtype == "complex32":
        dtype = DTYPES["complex64"]
    if not dtype.holds_reals and dtype.kind is not Kind.INT:
        raise UndecodableError(f"it is marked as negated, which {dtype} can't be")

    def change_numbers(bits: Bits, start: int) -> Bits:
        numbers = to_numbers(bits, values.dtype)
        if tensor.conj:
            numbers = numbers.conj()
        if tensor.neg:
            numbers = -numbers
        return numbers

    def change_sign_bits(bits: Bits, start: int) -> Bits:
        if not tensor.neg:
            return bits
        sign_bit = 1 << (int(dtype.bits) - 1)
        return bits ^ sign_bit

    if is_native(dtype):
        return Mapped(values, dtype, change_numbers)
    return Mapped(values, dtype, change_sign_bits)
