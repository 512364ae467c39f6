"""`show`: one tensor's values, or some of them."""

from itertools import product
from math import prod
from typing import NamedTuple, Unpack

import numpy as np

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document, plain
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import shape_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.shapes import Shape
from ckptscope.core.showing import viewable
from ckptscope.loading.checkpoint import mention_quantized
from ckptscope.loading.opening import open_model
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.sources.session import Target
from ckptscope.values.arrays import Item, read_ranges, resolve
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, bits_dtype, to_numbers

EDGE = 3  # items at each end of an abridged axis
_MOST_UNABRIDGED = 1000
_MOST_SLICED = 1_000_000


@viewable
class Excerpt(NamedTuple):
    manifest: Manifest
    name: str
    dtype: str
    shape: Shape  # of the whole tensor
    slice: str | None
    slice_shape: Shape
    values: Array | None  # when abridged, only the ends of each long axis
    abridged: bool

    @property
    def ok(self) -> bool:
        return self.manifest.ok

    def to_json(self) -> Json:
        values = self.values
        if values is not None and values.dtype.kind == "c":
            values = np.stack([values.real, values.imag], -1)
        return document(
            path=self.manifest.path,
            name=self.name,
            dtype=self.dtype,
            shape=list(self.shape),
            slice=self.slice,
            slice_shape=list(self.slice_shape),
            abridged=self.abridged,
            values=None if values is None else plain(values.tolist(), whole=True),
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
    """Reads only what is shown. `slice` is written as in NumPy: `0:4,:8`."""
    with open_model(target, loading(options, dequantize=dequantize)) as checkpoint:
        manifest = checkpoint.manifest
        if manifest.unreadable:
            return Excerpt(manifest, name, "", (), slice, (), None, False)
        tensor, _ = checkpoint.find(name)
        if not tensor.complete:
            return Excerpt(manifest, name, tensor.dtype, tensor.shape, slice, (), None, False)
        stored_as = (tensor.name, checkpoint.prefix + tensor.name)
        packed = [weight for weight in checkpoint.quantized if weight.packed.name in stored_as]
        dequantize = dequantize or any(weight.is_always_decoded for weight in packed)
        mention_quantized([] if dequantize else packed, session_of(options))
        values = checkpoint.lazy(name, dequantize)
        chosen = _parse_slice(slice or "...", values.shape)
        axes = [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in chosen]
        abridged = prod(map(len, axes)) > (_MOST_SLICED if slice else _MOST_UNABRIDGED)
        ends = [
            [axis[:EDGE], axis[-EDGE:]] if abridged and len(axis) > 2 * EDGE else [axis]
            for axis in axes
        ]
        numbers = _gather(values, ends)
    kept = tuple(0 if isinstance(axis, int) else np.s_[:] for axis in chosen)
    slice_shape = tuple(len(axis) for axis in chosen if isinstance(axis, range))
    return Excerpt(
        manifest,
        name,
        tensor.dtype,
        values.shape,
        slice,
        slice_shape,
        numbers[(*kept, ...)],
        abridged,
    )


def _gather(values: Values, ends: list[list[range]]) -> Array:
    """The block that some ranges of each axis make."""
    out = np.empty([sum(map(len, ranges)) for ranges in ends], bits_dtype(values.dtype))
    for corner in product(*map(enumerate, ends)) if out.size else ():
        place = tuple(np.s_[end * EDGE : end * EDGE + len(side)] for end, side in corner)
        out[place] = read_ranges(values, [side for _, side in corner]).reshape(
            [len(side) for _, side in corner]
        )
    return to_numbers(out.ravel(), values.dtype).reshape(out.shape)


def _parse_slice(text: str, shape: Shape) -> list[int | range]:
    def parsed(item: str) -> Item:
        if ":" in item:
            return slice(*(int(n) if n.strip() else None for n in item.split(":")))
        return ... if item.strip() == "..." else int(item)

    try:
        return resolve(tuple(map(parsed, text.strip("[] ").removesuffix(",").split(","))), shape)
    except (ValueError, TypeError, IndexError):
        message = f"the slice {text!r} doesn't fit a tensor of shape {shape_text(shape)}"
        raise UsageError(message, "write one index or range for each axis, as in 0:4,:8") from None
