"""Reads one tensor's values, or some of them, for the command `show`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any, Unpack

import numpy as np

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document, plain
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import shape_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.shapes import Shape
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import Checkpoint, mention_quantized
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.sources.session import Target
from ckptscope.values.arrays import Item, read_ranges, resolve
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, bits_dtype, to_numbers

EDGE = 3  # items at each end of an abridged axis
_MOST_UNABRIDGED = 1000
_MOST_SLICED = 1_000_000


@viewable
@dataclass(frozen=True)
class Excerpt:
    """The result of `show`.

    Attributes:
        manifest: The checkpoint's tensors.
        name: The tensor's name, as it was asked for.
        dtype: Its type.
        shape: The shape of all of it.
        slice: The part that was asked for.
        slice_shape: The shape of that part.
        values: Its values; None where damage has lost them.
        abridged: Whether `values` has only the ends of each long axis.
    """

    manifest: Manifest
    name: str
    dtype: str
    shape: Shape
    slice: str | None
    slice_shape: Shape = ()
    values: Array | None = None
    abridged: bool = False

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return self.manifest.ok

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(
            path=self.manifest.path,
            name=self.name,
            dtype=self.dtype,
            shape=list(self.shape),
            slice=self.slice,
            slice_shape=list(self.slice_shape),
            abridged=self.abridged,
            values=_values_json(self.values),
            findings=[item.to_json() for item in self.manifest.findings],
        )


@checked_arguments
def show(
    target: Target,
    name: str,
    *,
    slice: str | None = None,
    dequantize: bool = False,
    **options: Unpack[Options],
) -> Excerpt:
    """Read one tensor's values, or a slice of them.

    A tensor of more than 1,000 values, or a slice of more than a million, is abridged to the first
    and last three items of each axis. To get a whole array, use `open`.

    Args:
        target: A file, a folder or a URL that holds one model.
        name: The tensor's stored name, or the name that was recovered for it from an ONNX graph.
        slice: The part to read, written as in NumPy, such as `0:4,:8`.
        dequantize: Give a quantized weight as floats, where it is stored as codes and scales.
        **options: `state_key`, `all`, `include`, `exclude`, `trust_config` and `session`, as for
            `open`.

    Returns:
        The values, with the tensor's dtype and shape. If damage has lost them, `values` is None and
        a finding says why.

    Raises:
        AccessError: The target doesn't exist, or can't be read.
        UndecodableError: The values can't be decoded.
        UsageError: There is no such tensor, or the slice doesn't fit it.
    """
    with open_model(target, loading(options, dequantize=dequantize)) as checkpoint:
        manifest = checkpoint.manifest
        if manifest.unreadable:
            return Excerpt(manifest, name, dtype="", shape=(), slice=slice)
        tensor = checkpoint.find(name).stored
        if not tensor.complete:
            return Excerpt(manifest, name, tensor.dtype, tensor.shape, slice)

        packed = _weights_packed_in(tensor, checkpoint)
        if not dequantize:
            mention_quantized(packed, session_of(options))
        is_always_decoded = any(weight.is_always_decoded for weight in packed)
        values = checkpoint.lazy(name, dequantize or is_always_decoded)

        index = _parse_slice(slice or "...", values.shape)
        slice_shape = tuple(len(axis) for axis in index if isinstance(axis, range))
        most = _MOST_SLICED if slice else _MOST_UNABRIDGED
        abridged = prod(slice_shape) > most
        numbers = _read_index(values, index, abridged)
    return Excerpt(
        manifest, name, tensor.dtype, values.shape, slice, slice_shape, numbers, abridged
    )


def _weights_packed_in(tensor: Tensor, checkpoint: Checkpoint) -> list[Quantized]:
    """Return the quantized weights whose codes a tensor holds."""
    paths = (tensor.name, checkpoint.prefix + tensor.name)
    return [weight for weight in checkpoint.quantized if weight.packed.name in paths]


def _parse_slice(text: str, shape: Shape) -> list[int | range]:
    """Return the position or the range that a slice takes of each axis."""
    items = text.strip("[] ").removesuffix(",").split(",")
    try:
        return resolve(tuple(map(_parse_item, items)), shape)
    except (ValueError, TypeError, IndexError):
        message = f"the slice {text!r} doesn't fit a tensor of shape {shape_text(shape)}"
        raise UsageError(message, "write one index or range for each axis, as in 0:4,:8") from None


def _parse_item(text: str) -> Item:
    if text.strip() == "...":
        return ...
    if ":" in text:
        return slice(*map(_parse_bound, text.split(":")))
    return int(text)


def _parse_bound(text: str) -> int | None:
    if not text.strip():
        return None
    return int(text)


def _read_index(values: Values, index: Sequence[int | range], abridged: bool) -> Array:
    """Read what an index takes. As in NumPy, an axis that has a single position is dropped."""
    ranges_by_axis = [_ranges_to_read(axis, abridged) for axis in index]
    dropped = tuple(number for number, axis in enumerate(index) if isinstance(axis, int))
    return _read_corners(values, ranges_by_axis).squeeze(dropped)


def _ranges_to_read(axis: int | range, abridged: bool) -> list[range]:
    """Return what is shown of an axis: one range, or the two ends of a long one."""
    if isinstance(axis, int):
        return [range(axis, axis + 1)]
    if abridged and len(axis) > 2 * EDGE:
        return [axis[:EDGE], axis[-EDGE:]]
    return [axis]


def _read_corners(values: Values, ranges_by_axis: Sequence[Sequence[range]]) -> Array:
    """Read each combination of one range of each axis, and join those blocks into one array."""
    shape = [sum(map(len, ranges)) for ranges in ranges_by_axis]
    bits = np.empty(shape, bits_dtype(values.dtype))
    if bits.size:
        for corner in product(*map(enumerate, ranges_by_axis)):
            sides = [side for _, side in corner]
            place = tuple(slice(end * EDGE, end * EDGE + len(side)) for end, side in corner)
            bits[place] = read_ranges(values, sides).reshape([len(side) for side in sides])
    return to_numbers(bits.ravel(), values.dtype).reshape(shape)


def _values_json(values: Array | None) -> Any:
    """Return nested lists of numbers, in which a complex one is a pair."""
    if values is None:
        return None
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    return plain(values.tolist(), whole=True)
