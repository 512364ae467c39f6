"""Looks at a few values of each tensor, to learn which are worth comparing in full."""

from collections.abc import Hashable, Iterator, Sequence
from functools import partial

from ckptscope.compare.content.axis_orders import (
    Steps,
    extent_of,
    values_after,
    ways_to_reshape,
    weight_after,
)
from ckptscope.compare.matches import Match
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import compare_pairs
from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Window, row_major
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.weights import Weight
from ckptscope.scan.fingerprints import (
    Digest64,
    as_cast,
    diagonal_ends,
    unordered_digest,
    values_at,
)
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import Array

_PROBES = 12
_GOLDEN_RATIO = 0.6180339887  # its multiples spread evenly, whatever the shape
_MOST_CONFIRMED = 3  # axis orders of one pair that may pass the probes and still differ


class Fingerprinter:
    """Gives fingerprints that no order of axes changes, and confirms what they propose."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
        self._ends: dict[tuple[Tensor, Window], Array | None] = {}

    def ends(self, tensor: Tensor, window: Window | None = None) -> Array | None:
        """Return the ends of a tensor's diagonal, or of a window's; None if it has no numbers."""
        key = (tensor, window or _whole(tensor))
        if key not in self._ends:
            self._ends[key] = self._read_ends(*key)
        return self._ends[key]

    def fingerprint(
        self, tensor: Tensor, dtype: DType | None, window: Window | None = None
    ) -> Hashable | None:
        """Return what equal tensors share once rounded to `dtype`; None if it has no numbers."""
        window = window or _whole(tensor)
        ends = self.ends(tensor, window)
        if ends is None:
            return None
        return extent_of(window.shape), as_cast(ends, dtype).tobytes()

    def digests(self, tensors: Sequence[Tensor], dtype: DType | None) -> list[Hashable]:
        """Return a digest of all of each tensor's values, for those with one fingerprint."""
        kernel = partial(unordered_digest, dtype=dtype)
        inputs = [Input(tensor, self._measurer.store, in_order=False) for tensor in tensors]
        measurements = [Measurement(kernel, (one,), Digest64()) for one in inputs]
        return list(scan("telling tensors apart", measurements, self._measurer.session))

    def confirm(self, candidates: Sequence[tuple[Weight, Weight]]) -> list[Steps | None]:
        """Return, for each pair, the steps after which the first is the second but for a cast.

        It is None where there are no such steps, and empty where none is needed.
        """
        confirmed: list[Steps | None] = [None] * len(candidates)
        untried = [self._plausible_steps(a.values, b.values) for a, b in candidates]
        pending = list(range(len(candidates)))
        for _ in range(_MOST_CONFIRMED):
            trials: dict[int, Steps] = {}
            matches = []
            for position in pending:
                steps = next(untried[position], None)
                if steps is not None:
                    a, b = candidates[position]
                    trials[position] = steps
                    matches.append(Match(weight_after(a, steps), b))
            for position, pair in zip(trials, compare_pairs(matches, self._measurer), strict=True):
                if pair.is_same:
                    confirmed[position] = trials[position]
            pending = [position for position in trials if confirmed[position] is None]
        return confirmed

    def _plausible_steps(self, a: Tensor, b: Tensor) -> Iterator[Steps]:
        """Yield each way to give A the shape of B after which a few probes agree."""
        ways = list(ways_to_reshape(a.value_shape, b.value_shape))
        if len(ways) < 2:
            yield from ways
            return
        positions = [int(n * _GOLDEN_RATIO % 1 * b.elements) for n in range(1, _PROBES + 1)]
        wanted = self._probe(b, positions)
        dtypes = casts_between(derive.value_dtype(a), derive.value_dtype(b))
        for steps in ways:
            found = self._probe(values_after(a, steps), positions)
            if any(_are_equal_as(dtype, found, wanted) for dtype in dtypes):
                yield steps

    def _probe(self, tensor: Tensor, positions: Sequence[int]) -> Array:
        return values_at(open_values(tensor, self._measurer.store), positions)

    def _read_ends(self, tensor: Tensor, window: Window) -> Array | None:
        if not tensor.elements or tensor.dtype.kind is Kind.STRING:
            return None
        try:
            return diagonal_ends(open_values(tensor, self._measurer.store), window)
        except UndecodableError:
            return None


def casts_between(a: DType, b: DType) -> list[DType | None]:
    """Return each dtype that both sides may be rounded to and then be equal. None is no cast."""
    if a.holds_reals != b.holds_reals:
        return []
    if a == b or a.kind is not Kind.FLOAT or b.kind is not Kind.FLOAT:
        return [None]
    fewest_bits = min(a.bits, b.bits)
    return [dtype for dtype in (a, b) if dtype.bits == fewest_bits]


def _whole(tensor: Tensor) -> Window:
    return Window(tensor.value_shape, row_major(tensor.value_shape))


def _are_equal_as(dtype: DType | None, a: Array, b: Array) -> bool:
    return as_cast(a, dtype).tobytes() == as_cast(b, dtype).tobytes()
