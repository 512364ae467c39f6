"""Parts of a tensor, chosen as NumPy's basic indexing chooses them."""

from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import shape_text
from ckptscope.core.shapes import Shape
from ckptscope.values.decode import read_array
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Array, Bits, to_array

Item = int | slice | EllipsisType
Index = Item | tuple[Item, ...]


def resolve(index: Index, shape: Shape) -> list[int | range]:
    """A position or a range for each axis. Raises what Python's own indexing would."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    at = next(at for at, item in enumerate(items) if item is ...)
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + 1)
    return [range(size)[item] for item, size in zip(items, shape, strict=True)]  # type: ignore[index]


def read_ranges(values: Values, sides: Sequence[range]) -> Bits:
    """The elements that a range along each axis chooses, reading little else."""
    backwards = tuple(axis for axis, side in enumerate(sides) if side.step < 0)
    return np.flip(
        values.read_box(tuple(side[::-1] if side.step < 0 else side for side in sides)), backwards
    )


def read_index(values: Values, index: Index | None, name: str) -> Array:
    """The whole tensor or a part of it, under its own dtype. Raises UsageError for a bad index."""
    if index is None:
        return read_array(values)
    try:
        chosen = resolve(index, values.shape)
    except (ValueError, TypeError, IndexError):
        message = f"the index {index!r} doesn't fit {name}, of shape {shape_text(values.shape)}"
        raise UsageError(
            message, "give an integer or a slice for each axis, as in numpy.s_[:2, 0]"
        ) from None
    bits = read_ranges(
        values, [range(side, side + 1) if isinstance(side, int) else side for side in chosen]
    )
    return to_array(bits.flatten(), values.dtype).reshape(
        [len(side) for side in chosen if isinstance(side, range)]
    )
