"""Tells equal tensors apart, by the rules that the names of their neighbours follow."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from operator import itemgetter

from ckptscope.core.limits import MAX_DEPTH

_NUMBER = re.compile(r"\d+")

Names = tuple[str, str]  # in A and in B


class Neighbours:
    """Learns from the pairs that are certain."""

    def __init__(self, known: Sequence[Names]) -> None:
        self._modules: dict[str, set[str]] = defaultdict(set)
        self._leaves: dict[str, set[str]] = defaultdict(set)
        # For each side, the pairs below each prefix of a name.
        self._below: list[dict[str, list[int]]] = [defaultdict(list), defaultdict(list)]
        for number, names in enumerate(known):
            (module_a, leaf_a), (module_b, leaf_b) = map(_module_and_leaf, names)
            self._leaves[leaf_a].add(leaf_b)
            if template := _template(module_a, module_b):
                self._modules[_NUMBER.sub("#", module_a)].add(template)
            for below, name in zip(self._below, names, strict=True):
                for prefix in _prefixes(name):
                    below[prefix].append(number)
        self._signatures = [
            {prefix: (len(pairs), hash(tuple(pairs))) for prefix, pairs in below.items()}
            for below in self._below
        ]

    def settle(self, a: Sequence[str], b: Sequence[str]) -> list[Names]:
        """Of some tensors with the same values, the pairs that the evidence settles."""
        left_a, left_b = dict.fromkeys(a), dict.fromkeys(b)
        found = []
        for propose in (self._by_same_name, self._by_place, self._by_rule, self._by_place):
            for mine, theirs in propose(left_a, left_b):
                if mine in left_a and theirs in left_b:
                    del left_a[mine], left_b[theirs]
                    found.append((mine, theirs))
        return found

    def _by_same_name(self, a: Collection[str], b: Collection[str]) -> list[Names]:
        return [
            (name, name)
            for name in a
            if name in b and not self._modules.get(_NUMBER.sub("#", _module_and_leaf(name)[0]))
        ]

    def _by_rule(self, a: Collection[str], b: Collection[str]) -> list[Names]:
        """The same module in other layers has a partner."""
        found = []
        for name in a:
            module, leaf = _module_and_leaf(name)
            numbers = _NUMBER.findall(module)
            templates = self._modules.get(_NUMBER.sub("#", module), ())
            names = {
                f"{template.format(*numbers)}.{end}"
                for template in templates
                for end in {leaf, *self._leaves.get(leaf, ())}
            }
            if len(partners := [other for other in names if other in b]) == 1:
                found.append((name, partners[0]))
        claims = Counter(other for _, other in found)
        return [names for names in found if claims[names[1]] == 1]

    def _by_place(self, a: Collection[str], b: Collection[str]) -> Iterator[Names]:
        """Two modules that hold the same certain pairs correspond. The smallest decide first."""
        cells: dict[tuple[int, int], tuple[dict[str, str], dict[str, str]]] = defaultdict(
            lambda: ({}, {})
        )
        for side, names in enumerate((a, b)):
            for name in names:
                for prefix in _prefixes(name):  # the longest comes last, and stays
                    if signature := self._signatures[side].get(prefix, None if prefix else (0, 0)):
                        cells[signature][side][name] = name[len(prefix) :]
        for _, (mine, theirs) in sorted(cells.items(), key=itemgetter(0)):
            for levels in (100, 2, 1, 0):  # the rest of the name, its end, and then nothing at all
                by_end: dict[tuple[str, ...], tuple[list[str], list[str]]] = defaultdict(
                    lambda: ([], [])
                )
                for side, (rests, left) in enumerate(((mine, a), (theirs, b))):
                    for name in (name for name in rests if name in left):
                        by_end[self._end(rests[name], levels, side)][side].append(name)
                yield from (
                    (own[0], other[0])
                    for own, other in by_end.values()
                    if len(own) == len(other) == 1
                )

    def _end(self, rest: str, levels: int, side: int) -> tuple[str, ...]:
        """Its last levels, with a leaf of A as B spells it."""
        *modules, leaf = rest.split(".")
        spellings = self._leaves.get(leaf, ()) if side == 0 else ()
        return (
            (*modules, min(spellings) if len(spellings) == 1 else leaf)[-levels:] if levels else ()
        )


def _module_and_leaf(name: str) -> tuple[str, str]:
    module, _, leaf = name.rpartition(".")
    return module, leaf


def _prefixes(name: str) -> list[str]:
    return ["", *(name[: found.end()] for found in islice(re.finditer(r"[./]", name), MAX_DEPTH))]


def _template(a: str, b: str) -> str | None:
    """B's name with a field for each number that it has from A's; None if that is in doubt."""
    numbers = _NUMBER.findall(a)
    if len(set(numbers)) < len(numbers):
        return None
    escaped = b.replace("{", "{{").replace("}", "}}")
    return _NUMBER.sub(
        lambda found: f"{{{numbers.index(found[0])}}}" if found[0] in numbers else found[0], escaped
    )
