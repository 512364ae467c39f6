"""Pairs what names left unpaired, or paired wrongly."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from ckptscope.compare.content.axis_orders import for_parts
from ckptscope.compare.content.concatenations import Fusion, by_analogy, fusions
from ckptscope.compare.content.fingerprinter import Glances, with_steps
from ckptscope.compare.content.groups import Alike, alike_groups
from ckptscope.compare.content.tie_breaker import Neighbours
from ckptscope.compare.matches import Match, Operand
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.pairs import Pair, Status, judged
from ckptscope.compare.transforms import Naming
from ckptscope.core.documents import Json
from ckptscope.core.formatting import natural_order
from ckptscope.core.steps import Step, StepKind
from ckptscope.core.tensors import Role
from ckptscope.userfiles.renames import Link


class Ambiguity(NamedTuple):
    """Tensors with the same values, whose names don't tell which is which."""

    a: list[str]
    b: list[str]
    links: list[Link]  # one way to pair them; none where the sides differ in number

    def to_json(self) -> Json:
        return {"a": self.a, "b": self.b}


def pair_by_content(pairing: Pairing, measurer: Measurer) -> list[Ambiguity]:
    """A pair of names whose values differ comes apart, if either has a partner by content."""
    pairs = judged(pairing.matches, measurer)
    doubted = [pair.match for pair in pairs if _is_doubtful(pair)]
    pairing.matches = [pair.match for pair in pairs if not _is_doubtful(pair)]
    pairing.left_a |= {match.a.key: match.a for match in doubted}
    pairing.left_b |= {match.b.key: match.b for match in doubted}
    ambiguities = _Matcher(pairing, Glances(measurer)).run()
    pairing.take(
        match
        for match in doubted
        if match.a.key in pairing.left_a and match.b.key in pairing.left_b
    )
    pairing.by_ties()
    return ambiguities


def _is_doubtful(pair: Pair) -> bool:
    is_plain = not (
        pair.match.a.origin
        or pair.match.a.link
        or {Naming.GGUF_NAME, Naming.TIED} & set(pair.match.how)
    )
    return is_plain and pair.status in (Status.CHANGED, Status.SHAPE)


class _Matcher:
    def __init__(self, pairing: Pairing, glances: Glances) -> None:
        self._pairing, self._glances = pairing, glances

    def run(self) -> list[Ambiguity]:
        groups = alike_groups(*self._pools(), self._glances)
        self._take(
            [(group.a[0], group.b[0]) for group in groups if len(group.a) == len(group.b) == 1]
        )
        self._take_fusions(a_is_fused=True)
        self._take_fusions(a_is_fused=False)
        while self._take(list(self._settled(groups := self._remaining(groups)))):
            continue
        return list(
            filter(
                None, [self._ambiguity(group) for group in groups if not self._take_copies(group)]
            )
        )

    def _pools(self) -> tuple[list[Operand], list[Operand]]:
        """A tied tensor takes part under its first name."""
        a, b = (
            [
                item
                for item in side.values()
                if item.tensor.role is not Role.PLUMBING
                and not item.undecodable
                and item.tensor.alias_of not in side
            ]
            for side in (self._pairing.left_a, self._pairing.left_b)
        )
        return a, b

    def _take(self, candidates: Sequence[tuple[Operand, Operand]]) -> bool:
        found = [
            Match(
                with_steps(a, steps)._replace(link=Link((a.key,), (b.key,), steps)),
                b,
                (Naming.CONTENT,),
            )
            for (a, b), steps in zip(candidates, self._glances.confirmed(candidates), strict=True)
            if steps is not None
        ]
        self._pairing.take_as_they_are(found)
        return bool(found)

    def _take_fusions(self, a_is_fused: bool) -> None:
        (a, b), left_a, left_b = self._pools(), self._pairing.left_a, self._pairing.left_b
        wholes, parts, left = (a, b, (left_a, left_b)) if a_is_fused else (b, a, (left_b, left_a))
        taken = self._confirm(list(fusions(wholes, parts, self._glances)), a_is_fused)
        self._confirm([found for known in taken for found in by_analogy(known, *left)], a_is_fused)

    def _confirm(self, proposed: Sequence[Fusion], a_is_fused: bool) -> list[Fusion]:
        sides = [
            list(
                zip(
                    *(
                        (fusion.slices, fusion.parts)
                        if a_is_fused
                        else (fusion.parts, fusion.slices)
                    ),
                    strict=True,
                )
            )
            for fusion in proposed
        ]
        confirmed = iter(self._glances.confirmed([pair for pairs in sides for pair in pairs]))
        taken = []
        for fusion, pairs in zip(proposed, sides, strict=True):
            each = [steps for steps in islice(confirmed, len(pairs)) if steps is not None]
            if len(each) < len(pairs) or not all(
                a.key in self._pairing.left_a and b.key in self._pairing.left_b for a, b in pairs
            ):
                continue
            whole, parts = (fusion.fused.key,), tuple(part.key for part in fusion.parts)
            link = (
                Link(whole, parts, (fusion.split, *for_parts(each)))
                if a_is_fused
                else Link(
                    parts, whole, (*for_parts(each), Step(StepKind.CONCAT, numbers=(fusion.axis,)))
                )
            )
            self._pairing.take_as_they_are(
                Match(with_steps(a, steps)._replace(link=link), b, (Naming.CONTENT,))
                for (a, b), steps in zip(pairs, each, strict=True)
            )
            taken.append(fusion)
        return taken

    def _remaining(self, groups: Iterable[Alike]) -> list[Alike]:
        left = (
            Alike(
                [item for item in a if item.key in self._pairing.left_a],
                [item for item in b if item.key in self._pairing.left_b],
            )
            for a, b in groups
        )
        return [group for group in left if group.a and group.b]

    def _settled(self, groups: Sequence[Alike]) -> Iterator[tuple[Operand, Operand]]:
        neighbours = Neighbours(
            [(match.a.key, match.b.key) for match in self._pairing.matches] if groups else []
        )
        for group in groups:
            for a, b in neighbours.settle(*([item.key for item in side] for side in group)):
                yield self._pairing.left_a[a], self._pairing.left_b[b]

    def _take_copies(self, group: Alike) -> bool:
        """One side stores a matrix once, and the other for each use, as with a tied head."""
        ends = self._glances.ends(group.a[0].values)
        if (
            min(map(len, group)) > 1
            or len(group.a[0].shape) < 2
            or ends is None
            or len(set(ends.tolist())) < 2
        ):
            return False
        return self._take(list(product(*group)))

    def _ambiguity(self, group: Alike) -> Ambiguity | None:
        a, b = (sorted(side, key=lambda item: natural_order(item.key)) for side in group)
        pairs = list(zip(a, b, strict=False))
        links = [
            Link((x.key,), (y.key,), steps)
            for (x, y), steps in zip(pairs, self._glances.confirmed(pairs), strict=True)
            if steps is not None
        ]
        if not links:  # the same values, in an order that no step gives
            return None
        if is_even := len(links) == len(a) == len(b):
            for x, y in pairs:
                del self._pairing.left_a[x.key], self._pairing.left_b[y.key]
        return Ambiguity(
            [item.key for item in a], [item.key for item in b], links if is_even else []
        )
