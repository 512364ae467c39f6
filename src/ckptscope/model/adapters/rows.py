"""Puts other values in some of a matrix's rows, as a lazy tensor."""

from collections.abc import Mapping, Sequence

from ckptscope.core.tensors import Tensor
from ckptscope.model import derive


def with_bands(matrix: Tensor, bands: Mapping[int, Tensor]) -> Tensor:
    """Return a matrix with each band of rows in place of those from that position on.

    The bands must not overlap. They may pass the matrix's end, if they leave no gap there.
    """
    parts = []
    position = 0
    for start, band in sorted(bands.items()):
        if start > position:
            parts.append(derive.narrowed(matrix, 0, position, start - position))
        parts.append(band)
        position = start + band.value_shape[0]
    if position < matrix.value_shape[0]:
        parts.append(derive.narrowed(matrix, 0, position, matrix.value_shape[0] - position))
    return derive.concatenated(parts, 0)


def with_rows(matrix: Tensor, positions: Sequence[int], rows: Tensor) -> Tensor:
    """Return a matrix with a row at each of these positions. Of two for one, the later stays."""
    source_of = {position: source for source, position in enumerate(positions)}
    bands = {}
    for start, first in source_of.items():
        if source_of.get(start - 1) == first - 1:  # it goes on from the row before
            continue
        length = 1
        while source_of.get(start + length) == first + length:
            length += 1
        bands[start] = derive.narrowed(rows, 0, first, length)
    return with_bands(matrix, bands)
