"""Pairs weights by their values, where pairing by name found no partner or a wrong one."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, product
from typing import NamedTuple

from ckptscope.compare.content.axis_orders import Steps, steps_of_parts, weight_after
from ckptscope.compare.content.concatenations import (
    Concatenation,
    propose_concatenations,
    propose_for_bias,
)
from ckptscope.compare.content.fingerprinter import Fingerprinter
from ckptscope.compare.content.groups import CandidateGroup, candidate_groups
from ckptscope.compare.content.tie_breaker import NameTieBreaker
from ckptscope.compare.matchers.ties import pair_ties
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Direction, Pairing, Side
from ckptscope.compare.pairs import ComparedPair, Status, compare_pairs
from ckptscope.core.formatting import natural_order
from ckptscope.core.tensors import Role
from ckptscope.model.weights import Weight
from ckptscope.userfiles.renames import Link

Candidate = tuple[Weight, Weight]  # of A, and of B


@dataclass(frozen=True)
class Ambiguity:
    """Tensors with the same values, whose names don't tell which is which.

    Attributes:
        a: Their names in A.
        b: Those in B.
        links: One way to pair them; none where the sides differ in number.
    """

    a: list[str]
    b: list[str]
    links: list[Link]


def pair_by_content(pairing: Pairing, measurer: Measurer) -> list[Ambiguity]:
    """Pair weights by their values, and return the groups that stay ambiguous.

    A pair of names whose values differ comes apart, if either has a partner by content.
    """
    doubted = _take_apart_doubtful(pairing, measurer)
    ambiguities = _ContentMatcher(pairing, Fingerprinter(measurer)).run()
    for old, new, matches in doubted:
        if old <= pairing.a.unpaired.keys() and new <= pairing.b.unpaired.keys():
            pairing.take(matches)
            for side, names in ((pairing.a, old), (pairing.b, new)):
                for name in names:
                    side.unpaired.pop(name, None)
    pair_ties(pairing)
    return ambiguities


class _Doubted(NamedTuple):
    """Matches that stand or fall together, and the names of their weights in A and in B."""

    old: set[str]
    new: set[str]
    matches: list[Match]


def _take_apart_doubtful(pairing: Pairing, measurer: Measurer) -> list[_Doubted]:
    """Unpair the weights of each doubtful match. A port's go back to their stored layout."""
    doubtful = [
        pair.match for pair in compare_pairs(pairing.matches, measurer) if _is_doubtful(pair)
    ]
    by_link: dict[Link | None, list[Match]] = defaultdict(list)
    for match in pairing.matches:
        by_link[match.link].append(match)

    doubted = []
    for match in doubtful:
        if match.link is None:
            pairing.a.unpaired[match.a.name] = match.a
            pairing.b.unpaired[match.b.name] = match.b
            doubted.append(_Doubted({match.a.name}, {match.b.name}, [match]))
        elif matches := by_link.pop(match.link, None):
            old, new, _ = match.link
            pairing.a.unpaired |= {name: pairing.a.ported[name] for name in old}
            pairing.b.unpaired |= {name: pairing.b.ported[name] for name in new}
            doubted.append(_Doubted(set(old), set(new), matches))
    taken_apart = {id(match) for own in doubted for match in own.matches}
    pairing.matches = [match for match in pairing.matches if id(match) not in taken_apart]
    return doubted


def _is_doubtful(pair: ComparedPair) -> bool:
    """Return whether two weights differ, and were paired only because of their names."""
    if pair.status not in (Status.CHANGED, Status.SHAPE):
        return False
    match = pair.match
    is_by_rule = PairedBy.GGUF_NAME in match.reasons or PairedBy.TIE in match.reasons
    is_mapped = match.link and PairedBy.CONVENTION not in match.reasons
    is_fused = match.a.baseline or (match.link and match.b.baseline)
    return not (is_by_rule or is_fused or is_mapped)


class _ContentMatcher:
    def __init__(self, pairing: Pairing, fingerprinter: Fingerprinter) -> None:
        self._pairing = pairing
        self._strict = fingerprinter
        self._loose = fingerprinter.loosened()
        self._in_a = pairing.a.unpaired
        self._in_b = pairing.b.unpaired

    def run(self) -> list[Ambiguity]:
        """Take the certain pairs and concatenations, then what the names of those settle."""
        strict_groups = self._take_certain(self._strict)
        groups = self._still_unpaired(self._take_certain(self._loose))
        while groups and self._take(self._settled_by_names(groups), self._loose):
            groups = self._still_unpaired(groups)

        ambiguities = []
        for group in self._still_unpaired(strict_groups):
            if self._take_copies(group):
                continue
            if ambiguity := self._take_as_ambiguous(group):
                ambiguities.append(ambiguity)
        return ambiguities

    def _take_certain(self, fingerprinter: Fingerprinter) -> list[CandidateGroup]:
        """Take what the values alone decide, and return the groups that may hold equal ones."""
        pairing = self._pairing
        groups = candidate_groups(_pool(pairing.a), _pool(pairing.b), fingerprinter)
        self._take([(own.a[0], own.b[0]) for own in groups if own.is_one_pair], fingerprinter)
        for direction in pairing.directions():
            self._take_concatenations(direction, fingerprinter)
        return [group for group in groups if not group.is_one_pair]

    def _is_unpaired(self, a: Weight, b: Weight) -> bool:
        return a.name in self._in_a and b.name in self._in_b

    def _take(self, candidates: Sequence[Candidate], fingerprinter: Fingerprinter) -> bool:
        """Take the candidates whose values agree in full. Return whether any did."""
        matches = []
        for (a, b), steps in zip(candidates, fingerprinter.confirm(candidates), strict=True):
            if steps is not None:
                link = Link((a.name,), (b.name,), steps)
                matches.append(Match(weight_after(a, steps), b, (PairedBy.CONTENT,), link))
        self._pairing.take_as_they_are(matches)
        return bool(matches)

    def _take_concatenations(self, direction: Direction, fingerprinter: Fingerprinter) -> None:
        """Take this side's weights that are several of the other's, and then their biases."""
        own, other = direction.own, direction.other
        proposed = propose_concatenations(_pool(own), _pool(other), fingerprinter)
        taken = self._take_confirmed(list(proposed), direction.is_forwards)
        biases = (propose_for_bias(known, own.unpaired, other.unpaired) for known in taken)
        self._take_confirmed([found for found in biases if found], direction.is_forwards)

    def _take_confirmed(
        self, proposed: Sequence[Concatenation], is_whole_in_a: bool
    ) -> list[Concatenation]:
        """Take and return those of which every slice agrees with its part."""
        candidates_of = [_candidates_in(found, is_whole_in_a) for found in proposed]
        every_candidate = [candidate for candidates in candidates_of for candidate in candidates]
        results = iter(self._loose.confirm(every_candidate, are_parts=True))
        taken = []
        for concatenation, candidates in zip(proposed, candidates_of, strict=True):
            confirmed = [steps for steps in islice(results, len(candidates)) if steps is not None]
            is_free = all(self._is_unpaired(a, b) for a, b in candidates)
            if len(confirmed) < len(candidates) or not is_free:
                continue
            link = _link_of(concatenation, confirmed, is_whole_in_a)
            self._pairing.take_as_they_are(
                Match(weight_after(a, steps), b, (PairedBy.CONTENT,), link)
                for (a, b), steps in zip(candidates, confirmed, strict=True)
            )
            taken.append(concatenation)
        return taken

    def _still_unpaired(self, groups: Iterable[CandidateGroup]) -> list[CandidateGroup]:
        remaining = []
        for group in groups:
            in_a = [weight for weight in group.a if weight.name in self._in_a]
            in_b = [weight for weight in group.b if weight.name in self._in_b]
            if in_a and in_b:
                remaining.append(CandidateGroup(in_a, in_b))
        return remaining

    def _settled_by_names(self, groups: Sequence[CandidateGroup]) -> list[Candidate]:
        certain = [(_dotted(own.a.name), _dotted(own.b.name)) for own in self._pairing.matches]
        tie_breaker = NameTieBreaker(certain)
        candidates = []
        for group in groups:
            in_a = {_dotted(weight.name): weight for weight in group.a}
            in_b = {_dotted(weight.name): weight for weight in group.b}
            candidates += [(in_a[a], in_b[b]) for a, b in tie_breaker.settle([*in_a], [*in_b])]
        return candidates

    def _take_copies(self, group: CandidateGroup) -> bool:
        """Take a matrix that one side stores once and the other for each use, as a tied head."""
        first = group.a[0]
        if min(len(group.a), len(group.b)) > 1 or len(first.shape) < 2:
            return False
        ends = self._strict.ends(first.values)
        if ends is None or len(set(ends.tolist())) < 2:  # constant matrices are equal by chance
            return False
        return self._take(list(product(group.a, group.b)), self._strict)

    def _take_as_ambiguous(self, group: CandidateGroup) -> Ambiguity | None:
        """Return a group as an ambiguity, and count it as paired if its sides have one size."""
        in_a, in_b = _in_natural_order(group.a), _in_natural_order(group.b)
        candidates = list(zip(in_a, in_b, strict=False))
        links = []
        for (a, b), steps in zip(candidates, self._strict.confirm(candidates), strict=True):
            if steps is not None:
                links.append(Link((a.name,), (b.name,), steps))
        if not links:  # the same values, in an order that no step gives
            return None
        if not len(links) == len(in_a) == len(in_b):
            return Ambiguity(_names(in_a), _names(in_b), [])
        for a, b in candidates:
            del self._in_a[a.name], self._in_b[b.name]
        return Ambiguity(_names(in_a), _names(in_b), links)


def _pool(side: Side) -> list[Weight]:
    """Return the weights that take part. A tied one does so under its first name."""

    def takes_part(weight: Weight) -> bool:
        if weight.stored.role is Role.PLUMBING or weight.undecodable:
            return False
        return weight.stored.alias_of not in side.unpaired

    return [weight for weight in side.unpaired.values() if takes_part(weight)]


def _candidates_in(concatenation: Concatenation, is_whole_in_a: bool) -> list[Candidate]:
    if is_whole_in_a:
        return list(zip(concatenation.slices, concatenation.parts, strict=True))
    return list(zip(concatenation.parts, concatenation.slices, strict=True))


def _link_of(
    concatenation: Concatenation, steps_by_part: Sequence[Steps], is_whole_in_a: bool
) -> Link:
    whole = (concatenation.whole.name,)
    parts = tuple(_names(concatenation.parts))
    steps = steps_of_parts(steps_by_part)
    if is_whole_in_a:
        return Link(whole, parts, (*concatenation.splitting, *steps))
    return Link(parts, whole, (*steps, *concatenation.joining))


def _dotted(name: str) -> str:
    return name.replace("/", ".")


def _names(weights: Iterable[Weight]) -> list[str]:
    return [weight.name for weight in weights]


def _in_natural_order(weights: Iterable[Weight]) -> list[Weight]:
    return sorted(weights, key=lambda weight: natural_order(weight.name))
