"""Finds the largest magnitude in each group of a tensor's values, which sets a quantizer's step."""

from dataclasses import dataclass, field
from math import sqrt

import numpy as np

from ckptscope.values.lazy import Values, split_range
from ckptscope.values.numbers import Array, to_numbers


@dataclass(frozen=True)
class Peaks:
    """The largest magnitudes of some values, in runs and in columns.

    Attributes:
        count: How many values there are.
        squares: The sum of their squares.
        run_squares: The same, with the peak of its run in place of each value.
        columns: The peak of each column.
    """

    count: int = 0
    squares: float = 0.0
    run_squares: float = 0.0
    columns: Array = field(default_factory=lambda: np.zeros(1))

    def merged(self, other: "Peaks") -> "Peaks":
        """Return the peaks of both pieces together."""
        return Peaks(
            self.count + other.count,
            self.squares + other.squares,
            self.run_squares + other.run_squares,
            np.maximum(self.columns, other.columns),
        )

    @property
    def crest_of_runs(self) -> float:
        """The root mean square of the runs' peaks, over that of the values."""
        return sqrt(self.run_squares / self.squares)

    @property
    def crest_of_columns(self) -> float:
        """The root mean square of the columns' peaks, over that of the values."""
        return sqrt(self.count * float(np.mean(self.columns**2)) / self.squares)


def peaks(values: Values, piece: range, *, run: int, columns: int) -> Peaks:
    """Find the peaks in one piece of a tensor. A run that two reads share counts as two.

    Args:
        values: The tensor's.
        piece: The range of them to read.
        run: How many neighbours form a run.
        columns: The length of a row. With 1, the only column is the whole tensor.
    """
    total = Peaks()
    for part in split_range(piece, values.step):
        bits = values.read(part.start, part.stop)
        magnitudes = np.abs(to_numbers(bits, values.dtype), dtype=np.float64)
        total = total.merged(_peaks_of(magnitudes, part.start, run, columns))
    return total


def _peaks_of(magnitudes: Array, start: int, run: int, columns: int) -> Peaks:
    count = len(magnitudes)
    edges = np.unique([0, *range(-start % run, count, run)])
    run_peaks = np.maximum.reduceat(magnitudes, edges)
    run_lengths = np.diff(edges, append=count)
    whole_rows = np.pad(magnitudes, (start % columns, -(start + count) % columns))
    return Peaks(
        count,
        float(np.square(magnitudes).sum()),
        float((np.square(run_peaks) * run_lengths).sum()),
        whole_rows.reshape(-1, columns).max(axis=0),
    )
