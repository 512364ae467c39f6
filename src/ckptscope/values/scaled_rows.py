"""Decodes a weight that has a row for each input, as GPTQ and AWQ store it, in that very order.

Each step then runs over whole rows, and nothing is transposed.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ckptscope.core.dtypes import DTYPES, FLOAT32
from ckptscope.core.shapes import Shape
from ckptscope.values.lazy import COSTLY_STEP, ByRows, Values, split_range
from ckptscope.values.numbers import Array, Bits

_STEP = 1 << 19
_PIECE_ELEMENTS = 1 << 23  # with act-order, a shorter piece holds few rows of each group
_USUAL_GROUP = 128  # rows


class CodesDown(ByRows):
    """The codes in a matrix of words. Those of a word lie down a column, lowest bits first."""

    def __init__(self, words: Values, shape: Shape, bits: int) -> None:
        super().__init__(DTYPES["uint8"], shape, words.step)
        self._words = words
        self._bits = bits

    def _compute_rows(self, rows: range) -> Bits:
        _, width = self.shape
        word_bytes = self._words.bytes_held(1)
        per_byte = 8 // self._bits
        per_word = word_bytes * per_byte
        first, skipped = divmod(rows.start, per_word)
        last = (rows.stop + per_word - 1) // per_word
        words = self._words.read(first * width, last * width).reshape(-1, width)

        codes = np.empty((len(words), word_bytes, per_byte, width), np.uint8)
        step = max(1, _STEP // (per_word * width))
        for row in range(0, len(words), step):
            self._unpack(words[row : row + step], out=codes[row : row + step])
        return codes.reshape(-1, width)[skipped : skipped + len(rows)]

    def _unpack(self, words: Array, out: Array) -> None:
        _, word_bytes, per_byte, _ = out.shape
        for byte in range(word_bytes):
            data = (words >> 8 * byte if byte else words).astype(np.uint8, copy=False)
            for place in range(per_byte):
                lowered = data >> self._bits * place if place else data
                np.bitwise_and(lowered, (1 << self._bits) - 1, out=out[:, byte, place])


class GroupTables(NamedTuple):
    """The group of each input, and each group's row of zero points and of scales."""

    groups: Array
    zero_points: Array
    scales: Array


class GroupedRows(ByRows):
    """(codes − zero point) × scale, for a matrix of codes in which each row belongs to one group.

    Attributes:
        bits: The width of a code.
    """

    def __init__(self, codes: Values, bits: int, tables: Callable[[], GroupTables]) -> None:
        self._is_costly = codes.step >= COSTLY_STEP
        super().__init__(FLOAT32, codes.shape, COSTLY_STEP if self._is_costly else _STEP)
        self.bits = bits
        self._codes = codes
        self._tables = tables

    def pieces(self) -> Iterator[range]:
        """Yield ranges of whole rows, which are usually whole groups too."""
        _, width = self.shape
        group = _USUAL_GROUP * width or 1
        length = group * max(1, _PIECE_ELEMENTS // group)
        return split_range(range(self.size), length)

    def groups_in(self, rows: range) -> int:
        """Return how many groups some rows belong to."""
        return len(np.unique(self._tables().groups[rows.start : rows.stop]))

    def by_group(self, rows: range) -> Iterator[tuple[Array, Array, Array]]:
        """Yield the codes that each group has in some rows, with its zero points and its scales."""
        all_groups, zero_points, scales = self._tables()
        groups = all_groups[rows.start : rows.stop]
        is_reordered = (np.diff(groups) < 0).any()
        all_codes = self._read_codes(rows) if is_reordered or self._is_costly else None
        for group in np.unique(groups):
            places = np.flatnonzero(groups == group)
            if all_codes is None:
                codes = self._read_codes(rows[places[0] : places[-1] + 1])
            else:
                codes = all_codes[places]
            yield codes, zero_points[group], scales[group]

    def _compute_rows(self, rows: range) -> Bits:
        all_groups, zero_points, scales = self._tables()
        groups = all_groups[rows.start : rows.stop]
        numbers = np.subtract(self._read_codes(rows), zero_points[groups], dtype=np.float32)
        with np.errstate(all="ignore"):
            numbers *= scales[groups]
        return np.asarray(numbers)

    def _read_codes(self, rows: range) -> Array:
        _, width = self.shape
        return self._codes.read(rows.start * width, rows.stop * width).reshape(-1, width)
