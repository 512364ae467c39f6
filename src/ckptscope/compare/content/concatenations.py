"""Finds the weights that are several of the other side's joined along an axis, as a QKV is."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from ckptscope.compare.content.axis_orders import Steps
from ckptscope.compare.content.fingerprinter import Fingerprinter, casts_between
from ckptscope.compare.content.groups import by_dtype
from ckptscope.compare.content.reorderings import divisors, with_axis_as
from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Shape, Window, narrowing
from ckptscope.core.steps import Step, StepKind
from ckptscope.model import derive
from ckptscope.model.weights import Weight
from ckptscope.userfiles.map_steps import apply_step

_WEIGHT_WORDS = ("weight", "kernel")


@dataclass(frozen=True)
class Concatenation:
    """A weight, and the other side's that it may be made of.

    Attributes:
        whole: The one weight.
        axis: That along which it holds the parts.
        groups: How many times they take turns along that: once for each head, if interleaved.
        parts: The other side's.
        lengths: Each one's length in a group.
    """

    whole: Weight
    axis: int
    groups: int
    parts: tuple[Weight, ...]
    lengths: tuple[int, ...]

    @property
    def splitting(self) -> Steps:
        """The steps that cut the whole into its slices."""
        shape, axis = _by_group(self.whole.shape, self.axis, self.groups)
        lengths = self.lengths if len(set(self.lengths)) > 1 else ()
        split = Step(StepKind.SPLIT, numbers=(axis, *lengths))
        if self.groups == 1:
            return (split,)
        return Step(StepKind.RESHAPE, numbers=shape), split

    @property
    def joining(self) -> Steps:
        """The steps that make the whole of its slices."""
        _, axis = _by_group(self.whole.shape, self.axis, self.groups)
        concat = Step(StepKind.CONCAT, numbers=(axis,))
        if self.groups == 1:
            return (concat,)
        return concat, Step(StepKind.RESHAPE, numbers=self.whole.shape)

    @property
    def slices(self) -> list[Weight]:
        """The slice of the whole for each part."""
        slices = [self.whole.values]
        for step in self.splitting:
            slices = apply_step(step, slices, len(self.parts))
        return [self.whole.with_values(values, Step(StepKind.SPLIT)) for values in slices]


def propose_concatenations(
    wholes: Sequence[Weight], parts: Sequence[Weight], fingerprinter: Fingerprinter
) -> Iterator[Concatenation]:
    """Yield each whole whose every slice along some axis has the fingerprint of just one part."""
    index = _PartIndex(parts, fingerprinter)
    for whole in filter(index.starts_as_a_part, wholes):
        covers = (
            index.cover(whole, axis, groups)
            for axis, size in enumerate(whole.shape)
            for groups in (divisors(size)[:-1] if fingerprinter.is_loose else [1])
        )
        if first := next(filter(None, covers), None):
            yield first


def propose_for_bias(
    known: Concatenation, wholes: Mapping[str, Weight], parts: Mapping[str, Weight]
) -> Concatenation | None:
    """Return the biases that go with these weights. Their values may be zeros, and tell nothing."""
    whole = wholes.get(_bias_name(known.whole.name))
    names = [_bias_name(part.name) for part in known.parts]
    if whole is None or not all(name in parts for name in names):
        return None
    # A bias has its weight's output axes, which are the first ones or the last.
    shape, rank = known.whole.shape, len(whole.shape)
    for start in (0, len(shape) - rank):
        if shape[start : start + rank] == whole.shape and 0 <= known.axis - start < rank:
            biases = tuple(parts[name] for name in names)
            return replace(known, whole=whole, axis=known.axis - start, parts=biases)
    return None


def _by_group(shape: Shape, axis: int, groups: int) -> tuple[Shape, int]:
    """Return a shape with an axis for any groups, and the axis on which the parts then lie."""
    if groups == 1:
        return shape, axis
    return with_axis_as(shape, axis, groups, shape[axis] // groups), axis + 1


def _bias_name(name: str) -> str:
    """Return a weight's name, with `bias` for its last `weight` or `kernel`."""
    last_word = max(_WEIGHT_WORDS, key=name.rfind)
    return "bias".join(name.rsplit(last_word, 1))


class _PartIndex:
    """Finds, by its fingerprint, the one part that a slice of a whole may be."""

    def __init__(self, parts: Sequence[Weight], fingerprinter: Fingerprinter) -> None:
        self._by_dtype = by_dtype(parts)
        self._fingerprinter = fingerprinter
        self._by_fingerprint: dict[tuple[DType, DType | None], dict[Hashable, list[Weight]]] = {}
        self._first_values: dict[tuple[DType, DType | None], set[bytes | None]] = {}
        self._sizes = sorted({part.values.elements for part in parts} - {0}, reverse=True)

    def starts_as_a_part(self, whole: Weight) -> bool:
        """Return whether a weight's first value is some part's. That rules most weights out."""
        for stored, cast in self._casts_for(whole):
            if (stored, cast) not in self._first_values:
                parts = self._by_dtype[stored]
                values = {self._fingerprinter.first_value(own.values, cast) for own in parts}
                self._first_values[stored, cast] = values - {None}
            first = self._fingerprinter.first_value(whole.values, cast)
            if first in self._first_values[stored, cast]:
                return True
        return False

    def cover(self, whole: Weight, axis: int, groups: int) -> Concatenation | None:
        """Return different parts that reach from one end of each group to the other, if any do."""
        shape, own_axis = _by_group(whole.shape, axis, groups)
        parts: list[Weight] = []
        lengths: list[int] = []
        while sum(lengths) < shape[own_axis]:
            found = self._longest_part(whole, shape, own_axis, start=sum(lengths))
            if found is None:
                return None
            part, length = found
            if part in parts:
                return None
            parts.append(part)
            lengths.append(length)
        return Concatenation(whole, axis, groups, tuple(parts), tuple(lengths))

    def _longest_part(
        self, whole: Weight, shape: Shape, axis: int, start: int
    ) -> tuple[Weight, int] | None:
        for elements in self._sizes:
            length, rest = divmod(elements, prod(shape) // shape[axis])
            if not rest and length < shape[axis] and start + length <= shape[axis]:
                (window,) = narrowing(shape, axis, start, length).windows
                candidates = self._candidates(whole, window)
                if len(candidates) == 1:
                    return candidates.pop(), length
        return None

    def _candidates(self, whole: Weight, window: Window) -> set[Weight]:
        """Return the parts with a slice's fingerprint, or enough to show that there are several."""
        candidates: set[Weight] = set()
        for stored, cast in self._casts_for(whole):
            if fingerprint := self._fingerprinter.fingerprint(whole.values, cast, window):
                candidates.update(self._index(stored, cast).get(fingerprint, [])[:2])
        return candidates

    def _casts_for(self, whole: Weight) -> Iterator[tuple[DType, DType | None]]:
        """Yield each dtype of the parts, with each to which they and a whole may be rounded."""
        for stored in self._by_dtype:
            for cast in casts_between(derive.value_dtype(whole.values), stored):
                yield stored, cast

    def _index(self, stored: DType, cast: DType | None) -> dict[Hashable, list[Weight]]:
        if (stored, cast) not in self._by_fingerprint:
            index: dict[Hashable, list[Weight]] = defaultdict(list)
            for part in self._by_dtype[stored]:
                index[self._fingerprinter.fingerprint(part.values, cast)].append(part)
            self._by_fingerprint[stored, cast] = index
        return self._by_fingerprint[stored, cast]
