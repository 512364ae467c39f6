"""Looks at a few values of each tensor, to learn which are worth comparing in full."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain, product
from math import prod

from ckptscope.compare.content.axis_orders import (
    Steps,
    extent_of,
    values_after,
    ways_to_join_or_split,
    ways_to_reshape,
    weight_after,
)
from ckptscope.compare.content.reorderings import ways_to_reorder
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
    spread_positions,
    unordered_digest,
    values_at,
)
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import Array, to_numbers

_PROBES = 12
_MOST_CONFIRMED = 3  # axis orders of one pair that may pass the probes and still differ
_MOST_REORDERED = 24  # axis orders, after each of which every axis is looked at
_LONGEST_REORDERED = 1 << 20  # of an axis


class Fingerprinter:
    """Gives fingerprints that no order of axes changes, and confirms what they propose.

    Attributes:
        is_loose: Whether axes may also be joined or split, and one of them reordered. Then only the
            first and the last value stay where they are, and a fingerprint has less to go by.
    """

    def __init__(self, measurer: Measurer) -> None:
        self.is_loose = False
        self._measurer = measurer
        self._ends: dict[tuple[Tensor, Window], Array | None] = {}
        self._digests: dict[tuple[Tensor, DType | None], Hashable] = {}

    def loosened(self) -> "Fingerprinter":
        """Return a loose one, which shares what this one has read."""
        loose = copy(self)
        loose.is_loose = True
        return loose

    def first_value(self, tensor: Tensor, dtype: DType | None) -> bytes | None:
        """Return a tensor's first number once rounded to `dtype`; None if it has none."""
        ends = self.ends(tensor)
        return None if ends is None else as_cast(ends[:1], dtype).tobytes()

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
        if self.is_loose:
            first_and_last = ends[[0, len(ends) // 2]]  # the second half runs back from the last
            return prod(window.shape), as_cast(first_and_last, dtype).tobytes()
        return extent_of(window.shape), as_cast(ends, dtype).tobytes()

    def digests(self, tensors: Sequence[Tensor], dtype: DType | None) -> list[Hashable]:
        """Return a digest of all of each tensor's values, for those with one fingerprint."""
        kernel = partial(unordered_digest, dtype=dtype)
        unread = [tensor for tensor in tensors if (tensor, dtype) not in self._digests]
        inputs = [Input(tensor, self._measurer.store, in_order=False) for tensor in unread]
        measurements = [Measurement(kernel, (one,), Digest64()) for one in inputs]
        results = scan("hashing values", measurements, self._measurer.session)
        for tensor, digest in zip(unread, results, strict=True):
            self._digests[tensor, dtype] = digest
        return [self._digests[tensor, dtype] for tensor in tensors]

    def confirm(
        self, candidates: Sequence[tuple[Weight, Weight]], are_parts: bool = False
    ) -> list[Steps | None]:
        """Return, for each pair, the steps after which the first is the second but for a cast.

        It is None where there are no such steps, and empty where none is needed. The parts of a
        concatenation are not reordered, since that may take a concatenation too.
        """
        confirmed: list[Steps | None] = [None] * len(candidates)
        untried = [self._plausible_steps(a.values, b.values, are_parts) for a, b in candidates]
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

    def _plausible_steps(self, a: Tensor, b: Tensor, are_parts: bool) -> Iterator[Steps]:
        """Yield each way to give A the shape of B after which a few probes agree."""
        ways = list(ways_to_reshape(a.value_shape, b.value_shape))
        if self.is_loose and not ways:
            ways = list(dict.fromkeys(ways_to_join_or_split(a.value_shape, b.value_shape)))
        if len(ways) < 2 and not self.is_loose:
            yield from ways
            return
        positions = spread_positions(b.elements, _PROBES)
        wanted = self._probe(b, positions)
        dtypes = casts_between(derive.value_dtype(a), derive.value_dtype(b))
        reordered: Iterable[Steps] = ()
        if self.is_loose and not are_parts:
            reordered = self._with_axis_reordered(a, b, ways[:_MOST_REORDERED], dtypes)
        for steps in chain(ways, reordered):
            found = self._probe(values_after(a, steps), positions)
            if any(_are_equal_as(dtype, found, wanted) for dtype in dtypes):
                yield steps

    def _with_axis_reordered(
        self, a: Tensor, b: Tensor, ways: Sequence[Steps], dtypes: Sequence[DType | None]
    ) -> Iterator[Steps]:
        """Yield each of these ways, followed by a reordering that makes one line of A that of B."""
        shape = b.value_shape
        for axis in range(len(shape)):
            wanted = self._line(b, axis)
            for steps, dtype in product(ways, dtypes):
                line = self._line(values_after(a, steps), axis)
                lines = as_cast(line, dtype), as_cast(wanted, dtype)
                for reordering in ways_to_reorder(*lines, shape, axis):
                    yield (*steps, *reordering)

    def _line(self, tensor: Tensor, axis: int) -> Array:
        """Return the numbers along one axis, at index 0 of the others; none if they are many."""
        values = open_values(tensor, self._measurer.store)
        length = values.shape[axis] if values.shape[axis] <= _LONGEST_REORDERED else 0
        box = tuple(range(length if own == axis else 1) for own in range(len(values.shape)))
        return to_numbers(values.read_box(box).ravel(), values.dtype)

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
    """Return each dtype that both sides may be rounded to and then be equal. None: no cast."""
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
