"""The one decoder: any tensor of any format as lazy values."""

import json
from functools import partial
from math import prod

import numpy as np

from ckptscope.core.dtypes import DTYPES, FLOAT32, DType, Kind
from ckptscope.core.errors import DamageError, UndecodableError, malformed
from ckptscope.core.findings import Severity
from ckptscope.core.recipes import Rearranged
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
from ckptscope.sources.base import Slice
from ckptscope.sources.decoded import Decoded
from ckptscope.values.blocks import Dequantized
from ckptscope.values.computed import computed
from ckptscope.values.lazy import InMemory, Mapped, Mosaic, Values
from ckptscope.values.numbers import Array, Bits, bits_dtype, is_native, to_array, to_numbers
from ckptscope.values.plain import Plain, VarintDecoder
from ckptscope.values.sparse import Scattered
from ckptscope.values.store import Store, incomplete, stored

_INTEGERS_UNDER = {
    "qint8": "int8", "quint8": "uint8", "qint32": "int32", "quint4x2": "uint4", "quint2x4": "uint2",
}  # fmt: skip
# A few stored bytes can stand for any number of elements: an expanded or a sparse tensor.
_FREE_EXPANSION_BYTES = 1 << 30
_MOST_EXPANSION = 1000


def open_values(tensor: Tensor, store: Store) -> Values:
    """Raises UndecodableError where the values can't be known, and DamageError where lost."""
    if not tensor.complete:
        raise incomplete(tensor)
    if isinstance(derived := tensor.assembly, Derived):
        opened = [open_values(part, store) for part in derived.parts]
        return computed(derived.recipe, opened, tensor.dtype, tensor.shape)
    held = sum(storage.size for storage in tensor.storages)
    if held and tensor.dtype.bytes_for(tensor.elements) > max(
        _FREE_EXPANSION_BYTES, _MOST_EXPANSION * held
    ):
        raise UndecodableError("it expands a few stored bytes to gigabytes")
    match tensor.assembly:
        case Wrapped(class_name):
            raise UndecodableError(f"only {class_name} knows how its parts make its values")
        case Sparse(layout, parts):
            if not held and tensor.elements > _FREE_EXPANSION_BYTES:
                raise UndecodableError("it expands a few stored bytes to gigabytes")
            return Scattered(layout, tensor.shape, [open_values(part, store) for part in parts])
        case Tiled(parts, origins):
            if (
                tensor.dtype.kind in (Kind.OPAQUE, Kind.AFFINE)
                or tensor.value_shape != tensor.shape
            ):
                raise UndecodableError(f"parts of dtype {tensor.dtype} can't be put together")
            tiles = [
                (
                    tuple(range(at, at + n) for at, n in zip(origin, part.shape, strict=True)),
                    partial(open_values, part, store),
                )
                for part, origin in zip(parts, origins, strict=True)
            ]
            return Mosaic(tensor.dtype, tensor.shape, tiles)
        case Affine() as affine:
            return _dequantized(_viewed(tensor, store), affine, store)
    values = _viewed(tensor, store)
    return _flipped(values, tensor) if tensor.conj or tensor.neg else values


def open_unordered(tensor: Tensor, store: Store) -> Values:
    """The same values in the order that is quickest to read, for sums and counts."""
    match tensor.assembly:
        case Derived(Rearranged(rearrangement), (original,)):
            if rearrangement.is_reordering_of(original.value_shape):
                return open_unordered(original, store)
    if tensor.strides and tensor.assembly is None:
        strides, shape = zip(
            *sorted(zip(tensor.strides, tensor.shape, strict=True))[::-1], strict=True
        )
        tensor = tensor._replace(shape=shape, strides=strides)
    return open_values(tensor, store)


def read_array(values: Values) -> Array:
    out = np.empty(values.size, bits_dtype(values.dtype))
    for piece in values.pieces():
        out[piece.start : piece.stop] = values.read(piece.start, piece.stop)
    return to_array(out, values.dtype).reshape(values.shape)


def _viewed(tensor: Tensor, store: Store) -> Values:
    storage, dtype = stored(tensor), tensor.dtype
    if not dtype.block_bytes and dtype.kind is not Kind.STRING:
        raise UndecodableError(f"its dtype, {dtype}, is unknown")
    if storage.encoding is Encoding.TORCH_ARCHIVE:
        return _archived(tensor, storage, store)
    window = Window(tensor.shape, tensor.strides or row_major(tensor.shape), tensor.offset)
    if dtype == "float4_e2m1fn_x2":  # torch counts these in pairs
        pairs = Window((*window.shape, 2), (*(2 * s for s in window.strides), 1), 2 * window.offset)
        singles = _flat(storage, DTYPES["float4_e2m1fn"], pairs, store)
        return singles.view(Window(tensor.value_shape, row_major(tensor.value_shape)))
    if dtype.kind is Kind.OPAQUE:
        dtype = DTYPES[f"uint{8 * dtype.block_bytes}"]
    return _flat(
        storage,
        DTYPES[_INTEGERS_UNDER[dtype]] if dtype in _INTEGERS_UNDER else dtype,
        window,
        store,
    )


def _flat(storage: Storage, dtype: DType, window: Window, store: Store) -> Values:
    size = prod(window.shape)
    if size == 0:
        decoded = FLOAT32 if dtype.kind is Kind.BLOCK else dtype
        return InMemory(decoded, window.shape, np.empty(0, bits_dtype(decoded)))
    source = store.bytes_of(storage)
    if storage.encoding is Encoding.STRINGS:
        texts = json.loads(source.read_all())
        if len(texts) != size or dtype.kind is not Kind.STRING:
            raise malformed(source, "a tensor's strings don't fill its shape")
        return InMemory(dtype, window.shape, np.array(texts, object))
    if dtype.kind is Kind.BLOCK:
        return Dequantized(source, dtype, window.shape, storage.big_endian)
    if dtype.kind is Kind.STRING:
        raise UndecodableError("its strings are stored as raw bytes")
    packed = True
    if storage.encoding is Encoding.VARINTS:
        packed = dtype.bits != 6  # those come one to an integer; smaller types come a byte to one
        decoder = VarintDecoder(source, min(8, bits_dtype(dtype).itemsize))
        source = Decoded(source.address, storage.size if packed else size, decoder)
    is_whole = window.offset == 0 and window.strides == row_major(window.shape)
    extent = window.shape if is_whole else (window.offset + span(window.shape, window.strides),)
    return Plain(source, dtype, extent, storage.big_endian, packed).view(window)


def _archived(tensor: Tensor, storage: Storage, store: Store) -> Values:
    """A distributed checkpoint stores each tensor as a `torch.save` file of its own."""
    outer = store.open(storage.address)
    address = outer.member_address(f"archive at {storage.offset}")
    source = Slice(outer, storage.offset, storage.encoded_size, address)
    if source.read_some(0, 2) != b"PK":
        raise UndecodableError("it is stored through an extension, such as compression")
    contents = Contents(str(source))
    registry.read(source, contents)
    for item in contents.findings:
        if item.severity is Severity.ERROR:
            raise DamageError(item)
    if [(inner.dtype, inner.shape) for inner in contents.tensors] != [(tensor.dtype, tensor.shape)]:
        raise malformed(source, f"it does not hold {tensor.name}")
    return open_values(contents.tensors[0], Store(contents.openers))


def _dequantized(integers: Values, affine: Affine, store: Store) -> Values:
    def per_channel(number: float | Tensor) -> Array:
        if not isinstance(number, Tensor):
            return np.array([number], np.float32)
        channels = read_array(open_values(number, store)).astype(np.float32).ravel()
        if len(channels) != 1 and (len(channels),) != integers.shape[affine.axis : affine.axis + 1]:
            raise UndecodableError("its scales don't match its channels")
        return channels

    scale, zero_point = per_channel(affine.scale), per_channel(affine.zero_point)
    run = prod(integers.shape[affine.axis + 1 :])

    def dequantize(bits: Bits, start: int) -> Bits:
        channel = np.arange(start, start + len(bits)) // run if affine.parts else np.zeros(1, int)
        shifted = bits.astype(np.float32) - zero_point[channel % len(zero_point)]
        with np.errstate(all="ignore"):
            return np.asarray(shifted * scale[channel % len(scale)])

    return Mapped(integers, FLOAT32, dequantize)


def _flipped(values: Values, tensor: Tensor) -> Values:
    """Applies the conjugation and negation that torch only notes."""
    dtype = DTYPES["complex64"] if values.dtype == "complex32" else values.dtype
    if not dtype.holds_reals and dtype.kind is not Kind.INT:
        raise UndecodableError(f"it is marked as negated, which {dtype} can't be")

    def flip(bits: Bits, start: int) -> Bits:
        if not is_native(dtype):
            return bits ^ (1 << int(dtype.bits) - 1) if tensor.neg else bits
        numbers = to_numbers(bits, values.dtype)
        numbers = numbers.conj() if tensor.conj else numbers
        return -numbers if tensor.neg else numbers

    return Mapped(values, dtype, flip)
