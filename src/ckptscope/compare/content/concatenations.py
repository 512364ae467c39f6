"""Finds the tensors that are several of the other side's, joined along an axis."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptscope.compare.content.axis_orders import extent_of
from ckptscope.compare.content.fingerprinter import Glances, casts_between
from ckptscope.compare.content.groups import by_dtype
from ckptscope.compare.matches import Operand
from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Shape, Window, narrowing
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.userfiles.map_steps import apply_step


class Fusion(NamedTuple):
    fused: Operand
    axis: int
    parts: tuple[Operand, ...]
    lengths: tuple[int, ...]

    @property
    def slices(self) -> list[Operand]:
        return [
            self.fused.becoming(part, StepKind.SPLIT)
            for part in apply_step(self.split, [self.fused.values], len(self.parts))
        ]

    @property
    def split(self) -> Step:
        return Step(
            StepKind.SPLIT,
            numbers=(self.axis, *(self.lengths if len(set(self.lengths)) > 1 else ())),
        )


def fusions(
    wholes: Sequence[Operand], parts: Sequence[Operand], glances: Glances
) -> Iterator[Fusion]:
    """Proposes those whose every slice has the fingerprint of just one part."""
    index = _Parts(parts, glances)
    for whole in wholes:
        shape = whole.shape
        for axis in (axis for axis, size in enumerate(shape) if size > 1):
            if chain := index.covering(whole, axis):
                found, lengths = zip(*chain, strict=True)
                yield Fusion(whole, axis, found, lengths)
                break


def by_analogy(
    known: Fusion, wholes: Mapping[str, Operand], parts: Mapping[str, Operand]
) -> Iterator[Fusion]:
    """A bias is fused as its weight is. Its own values may be zeros, which tell nothing."""
    for weight in ("weight", "kernel"):
        whole = wholes.get("bias".join(known.fused.key.rsplit(weight, 1)))
        found = [
            parts.get(re.sub(r"(weight|kernel)(?!.*(weight|kernel))", "bias", part.key))
            for part in known.parts
        ]
        biases = tuple(filter(None, found))
        if (
            whole
            and len(biases) == len(found)
            and whole.shape == (sum(part.tensor.elements for part in biases),)
        ):
            yield Fusion(whole, 0, biases, tuple(part.tensor.elements for part in biases))


class _Parts:
    def __init__(self, parts: Sequence[Operand], glances: Glances) -> None:
        self._by_dtype, self._glances = by_dtype(parts), glances
        self._indexes: dict[tuple[DType, DType | None], dict[Hashable, list[Operand]]] = {}
        self._lengths: dict[Shape, set[int]] = defaultdict(set)  # by the extent of the other axes
        for extent in {extent_of(part.shape) for part in parts}:
            self._lengths[extent].add(1)
            for at, size in enumerate(extent):
                self._lengths[extent[:at] + extent[at + 1 :]].add(size)

    def covering(self, whole: Operand, axis: int) -> list[tuple[Operand, int]]:
        """The parts from one end of the axis to the other, each with its length; or none."""
        shape, chain, start = whole.shape, [], 0
        lengths = sorted(
            self._lengths.get(extent_of(shape[:axis] + shape[axis + 1 :]), ()), reverse=True
        )
        while start < shape[axis]:
            tried = (size for size in lengths if size <= shape[axis] - start and size < shape[axis])
            found = next(
                (
                    (part, size)
                    for size in tried
                    if (
                        part := self._only_match(
                            whole.values, narrowing(shape, axis, start, size).windows[0]
                        )
                    )
                ),
                None,
            )
            if found is None:
                return []
            chain.append(found)
            start += found[1]
        return chain if len({part.key for part, _ in chain}) == len(chain) else []

    def _only_match(self, whole: Tensor, window: Window) -> Operand | None:
        found = {
            part.key: part
            for own in self._by_dtype
            for dtype in casts_between(derive.value_dtype(whole), own)
            for part in self._index(own, dtype).get(
                self._glances.fingerprint(whole, dtype, window) or (), ()
            )[:2]
        }
        return found.popitem()[1] if len(found) == 1 else None

    def _index(self, own: DType, dtype: DType | None) -> dict[Hashable, list[Operand]]:
        if (own, dtype) not in self._indexes:
            index = self._indexes[own, dtype] = defaultdict(list)
            for part in self._by_dtype[own]:
                index[self._glances.fingerprint(part.values, dtype)].append(part)
        return self._indexes[own, dtype]
