"""Finds the weights that are several of the other side's joined along an axis, as a QKV is."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ckptscope.compare.content.axis_orders import extent_of
from ckptscope.compare.content.fingerprinter import Fingerprinter, casts_between
from ckptscope.compare.content.groups import by_dtype
from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Shape, narrowing
from ckptscope.core.steps import Step, StepKind
from ckptscope.model import derive
from ckptscope.model.weights import Weight
from ckptscope.userfiles.map_steps import apply_step

_WEIGHT_WORDS = ("weight", "kernel")


@dataclass(frozen=True)
class Concatenation:
    """A weight, and the other side's that it may be made of, each with its length on the axis."""

    whole: Weight
    axis: int
    parts: tuple[Weight, ...]
    lengths: tuple[int, ...]

    @property
    def split(self) -> Step:
        """The step that cuts the whole into its slices."""
        if len(set(self.lengths)) == 1:
            return Step(StepKind.SPLIT, numbers=(self.axis,))
        return Step(StepKind.SPLIT, numbers=(self.axis, *self.lengths))

    @property
    def slices(self) -> list[Weight]:
        """The slice of the whole for each part."""
        slices = apply_step(self.split, [self.whole.values], len(self.parts))
        return [self.whole.with_values(values, Step(StepKind.SPLIT)) for values in slices]


def propose_concatenations(
    wholes: Sequence[Weight], parts: Sequence[Weight], fingerprinter: Fingerprinter
) -> Iterator[Concatenation]:
    """Yield each whole whose every slice along some axis has the fingerprint of just one part."""
    index = _PartIndex(parts, fingerprinter)
    for whole in wholes:
        for axis, size in enumerate(whole.shape):
            if size > 1 and (found := index.cover(whole, axis)):
                yield found
                break


def propose_for_bias(
    known: Concatenation, wholes: Mapping[str, Weight], parts: Mapping[str, Weight]
) -> Concatenation | None:
    """Return the biases that go with these weights. Their values may be zeros, and tell nothing."""
    whole = wholes.get(_bias_name(known.whole.name))
    names = [_bias_name(part.name) for part in known.parts]
    if whole is None or not all(name in parts for name in names):
        return None
    biases = tuple(parts[name] for name in names)
    lengths = tuple(prod(bias.shape) for bias in biases)
    if whole.shape != (sum(lengths),):
        return None
    return Concatenation(whole, 0, biases, lengths)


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
        self._lengths: dict[Shape, set[int]] = defaultdict(set)  # by the extent of the other axes
        for extent in {extent_of(part.shape) for part in parts}:
            self._lengths[extent].add(1)
            for axis, size in enumerate(extent):
                self._lengths[_without_axis(extent, axis)].add(size)

    def cover(self, whole: Weight, axis: int) -> Concatenation | None:
        """Return different parts that reach from one end of the axis to the other, if any do."""
        parts: list[Weight] = []
        lengths: list[int] = []
        while sum(lengths) < whole.shape[axis]:
            found = self._longest_part(whole, axis, start=sum(lengths))
            if found is None:
                return None
            part, length = found
            if part in parts:
                return None
            parts.append(part)
            lengths.append(length)
        return Concatenation(whole, axis, tuple(parts), tuple(lengths))

    def _longest_part(self, whole: Weight, axis: int, start: int) -> tuple[Weight, int] | None:
        size = whole.shape[axis]
        lengths = self._lengths.get(extent_of(_without_axis(whole.shape, axis)), ())
        for length in sorted(lengths, reverse=True):
            if length < size and start + length <= size:
                candidates = self._candidates(whole, axis, start, length)
                if len(candidates) == 1:
                    return candidates.pop(), length
        return None

    def _candidates(self, whole: Weight, axis: int, start: int, length: int) -> set[Weight]:
        """Return the parts with a slice's fingerprint, or enough to show that there are several."""
        (window,) = narrowing(whole.shape, axis, start, length).windows
        candidates: set[Weight] = set()
        for stored in self._by_dtype:
            for cast in casts_between(derive.value_dtype(whole.values), stored):
                if fingerprint := self._fingerprinter.fingerprint(whole.values, cast, window):
                    candidates.update(self._index(stored, cast).get(fingerprint, [])[:2])
        return candidates

    def _index(self, stored: DType, cast: DType | None) -> dict[Hashable, list[Weight]]:
        if (stored, cast) not in self._by_fingerprint:
            index: dict[Hashable, list[Weight]] = defaultdict(list)
            for part in self._by_dtype[stored]:
                index[self._fingerprinter.fingerprint(part.values, cast)].append(part)
            self._by_fingerprint[stored, cast] = index
        return self._by_fingerprint[stored, cast]


def _without_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]
