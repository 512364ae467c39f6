"""Looks at a few values of tensors, to learn which are worth comparing in full."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from ckptscope.compare.content.axis_orders import Steps, extent_of, layouts, stepped
from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import Status, judged
from ckptscope.core.dtypes import DType, Kind
from ckptscope.core.errors import UndecodableError
from ckptscope.core.shapes import Window, row_major
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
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
_GOLDEN = 0.6180339887  # its multiples spread evenly, whatever the shape
_MOST_CONFIRMED = 3  # layouts of one pair that may pass a glance and still differ


class Glances:
    def __init__(self, measurer: Measurer) -> None:
        self.measurer = measurer
        self._ends: dict[tuple[Tensor, Window], Array | None] = {}

    def ends(self, tensor: Tensor, window: Window | None = None) -> Array | None:
        """The ends of its diagonal, or of a window's. None where it has no numbers to read."""
        window = window or Window(tensor.value_shape, row_major(tensor.value_shape))
        if (tensor, window) not in self._ends:
            self._ends[tensor, window] = None
            with suppress(UndecodableError):
                if tensor.elements and tensor.dtype.kind is not Kind.STRING:
                    self._ends[tensor, window] = diagonal_ends(
                        open_values(tensor, self.measurer.store), window
                    )
        return self._ends[tensor, window]

    def fingerprint(
        self, tensor: Tensor, dtype: DType | None, window: Window | None = None
    ) -> Hashable | None:
        ends = self.ends(tensor, window)
        return (
            None
            if ends is None
            else (
                extent_of(window.shape if window else tensor.value_shape),
                as_cast(ends, dtype).tobytes(),
            )
        )

    def digests(self, tensors: Sequence[Tensor], dtype: DType | None) -> list[Hashable]:
        """For tensors whose fingerprints are alike. This reads them whole."""
        kernel = partial(unordered_digest, dtype=dtype)
        measurements = [
            Measurement(kernel, (Input(tensor, self.measurer.store, in_order=False),), Digest64())
            for tensor in tensors
        ]
        return list(scan("telling tensors apart", measurements, self.measurer.session))

    def confirmed(self, candidates: Sequence[tuple[Operand, Operand]]) -> list[Steps | None]:
        """For each pair, the steps after which all values are equal but for a cast, if any."""
        plausible = [self._plausible(a.values, b.values) for a, b in candidates]
        found: list[Steps | None] = [None] * len(candidates)
        for _ in range(_MOST_CONFIRMED):
            tries = {
                at: steps
                for at, rest in enumerate(plausible)
                if found[at] is None and (steps := next(rest, None)) is not None
            }
            matches = [
                Match(with_steps(candidates[at][0], steps), candidates[at][1])
                for at, steps in tries.items()
            ]
            for at, pair in zip(tries, judged(matches, self.measurer), strict=True):
                found[at] = tries[at] if pair.status is Status.SAME else None
        return found

    def _plausible(self, a: Tensor, b: Tensor) -> Iterator[Steps]:
        options = list(layouts(a.value_shape, b.value_shape))
        if len(options) < 2:
            yield from options
            return
        positions = [int(n * _GOLDEN % 1 * b.elements) for n in range(1, _PROBES + 1)]
        wanted, dtypes = (
            self._at(b, positions),
            casts_between(derive.value_dtype(a), derive.value_dtype(b)),
        )
        for steps in options:
            found = self._at(stepped(a, steps), positions)
            if any(
                as_cast(found, dtype).tobytes() == as_cast(wanted, dtype).tobytes()
                for dtype in dtypes
            ):
                yield steps

    def _at(self, tensor: Tensor, positions: Sequence[int]) -> Array:
        return values_at(open_values(tensor, self.measurer.store), positions)


def casts_between(a: DType, b: DType) -> list[DType | None]:
    """What both sides are rounded to before they are held equal. None is no rounding."""
    if a == b or a.kind is not Kind.FLOAT or b.kind is not Kind.FLOAT:
        return [None] if a.holds_reals == b.holds_reals else []
    return [own for own, other in ((a, b), (b, a)) if own.bits <= other.bits]


def with_steps(operand: Operand, steps: Steps) -> Operand:
    return operand.becoming(stepped(operand.values, steps), *steps) if steps else operand
