"""Reads lazy values into a NumPy array or a torch tensor, whole or by a NumPy-style index."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import UndecodableError, UsageError, missing_package
from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import WIDER_TYPES, Array, Bits, bits_dtype, is_native, to_array

Item = int | slice | EllipsisType
Index = Item | tuple[Item, ...]


def resolve(index: Index, shape: Shape) -> list[int | range]:
    """Return the position or the range that an index chooses along each axis.

    It raises what Python's own indexing would.
    """
    items = list(index) if isinstance(index, tuple) else [index]
    # By identity, since an item may be an array, which `==` can't be asked about.
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if ellipses:
        place = ellipses[0]
        del items[place]
    else:
        place = len(items)
    items[place:place] = [slice(None)] * (len(shape) - len(items))
    return [range(size)[item] for item, size in zip(items, shape, strict=True)]  # type: ignore[index]


def read_array(values: Values) -> Array:
    """Read all of a tensor's values, in their shape and under their own dtype."""
    out = np.empty(values.size, bits_dtype(values.dtype))
    for piece in values.pieces():
        out[piece.start : piece.stop] = values.read(piece.start, piece.stop)
    return to_array(out, values.dtype).reshape(values.shape)


def read_ranges(values: Values, sides: Sequence[range]) -> Bits:
    """Read the elements that a range along each axis chooses, and little else."""
    box = list(sides)
    backward_axes = tuple(axis for axis, side in enumerate(sides) if side.step < 0)
    for axis in backward_axes:
        box[axis] = box[axis][::-1]
    return np.flip(values.read_box(tuple(box)), backward_axes)


def read_index(values: Values, index: Index | None, name: str) -> Array:
    """Read a whole tensor or a part of it, under its own dtype.

    Raises:
        UsageError: The index doesn't fit the tensor, which the message calls `name`.
    """
    if index is None:
        return read_array(values)
    try:
        chosen = resolve(index, values.shape)
    except (ValueError, TypeError, IndexError):
        message = f"the index {index!r} doesn't fit {name}, of shape {shape_text(values.shape)}"
        hint = "give an integer or a slice for each axis, as in numpy.s_[:2, 0]"
        raise UsageError(message, hint) from None
    sides = []
    shape = []  # an axis that an integer indexes is dropped
    for side in chosen:
        if isinstance(side, range):
            sides.append(side)
            shape.append(len(side))
        else:
            sides.append(range(side, side + 1))
    bits = read_ranges(values, sides)
    return to_array(bits.flatten(), values.dtype).reshape(shape)


def read_torch(values: Values, index: Index | None, name: str) -> Any:
    """Read a whole tensor or a part of it into a torch tensor.

    Types of under eight bits, which torch can't compute with, are widened exactly.
    """
    try:
        import torch
    except ImportError:
        raise missing_package("read_torch needs torch", "torch") from None
    dtype = values.dtype
    if dtype.kind is Kind.STRING:
        raise UndecodableError("torch has no tensors of strings", "use `read` for a NumPy array")
    array = read_index(values, index, name)
    if dtype.bits < 8:
        return torch.from_numpy(array.astype(WIDER_TYPES[dtype.kind]))
    if dtype == "complex32":
        return torch.from_numpy(array).to(torch.complex32)
    if is_native(dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(bits_dtype(dtype)))
    return bits.view(getattr(torch, dtype))
