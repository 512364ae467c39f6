"""Chooses partners among equal tensors, by how the names of the unambiguous pairs differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from ckptscope.core.limits import MAX_DEPTH

_NUMBER = re.compile(r"\d+")
_SEPARATOR = re.compile(r"[./]")
# How much of two names' ends must agree: all that lies below their modules, less, and nothing.
_LEVELS_TRIED = (MAX_DEPTH, 2, 1, 0)

Names = tuple[str, str]  # in A and in B
Signature = tuple[int, int]  # of the certain pairs below a module: their number, and a hash
Ending = tuple[str, ...]


class NameTieBreaker:
    """Learns how B names A's weights from the pairs that are certain, and applies that."""

    def __init__(self, certain: Sequence[Names]) -> None:
        self._templates: dict[str, set[str]] = defaultdict(set)  # B's, by the pattern of A's module
        self._leaves: dict[str, set[str]] = defaultdict(set)  # B's spellings of each of A's
        for name_a, name_b in certain:
            module_a, leaf_a = _module_and_leaf(name_a)
            module_b, leaf_b = _module_and_leaf(name_b)
            self._leaves[leaf_a].add(leaf_b)
            if template := _template(module_a, module_b):
                self._templates[_pattern(module_a)].add(template)
        self._signatures_a = _signatures(name for name, _ in certain)
        self._signatures_b = _signatures(name for _, name in certain)

    def settle(self, a: Sequence[str], b: Sequence[str]) -> list[Names]:
        """Return the pairs that the evidence settles, among some tensors with the same values."""
        left_a, left_b = dict.fromkeys(a), dict.fromkeys(b)
        settled = []
        for propose in (self._by_same_name, self._by_place, self._by_template, self._by_place):
            for name_a, name_b in propose(left_a, left_b):
                if name_a in left_a and name_b in left_b:
                    del left_a[name_a], left_b[name_b]
                    settled.append((name_a, name_b))
        return settled

    def _by_same_name(self, a: Collection[str], b: Collection[str]) -> list[Names]:
        """Propose equal names, unless the module's name in other layers follows a rule."""
        return [(name, name) for name in a if name in b and not self._templates_for(name)]

    def _by_template(self, a: Collection[str], b: Collection[str]) -> list[Names]:
        """Propose the name that the same module's partners in other layers suggest."""
        proposals = []
        for name in a:
            partners = [other for other in self._expected_names(name) if other in b]
            if len(partners) == 1:
                proposals.append((name, partners[0]))
        claims = Counter(partner for _, partner in proposals)
        return [(name, partner) for name, partner in proposals if claims[partner] == 1]

    def _templates_for(self, name: str) -> Collection[str]:
        module, _ = _module_and_leaf(name)
        return self._templates.get(_pattern(module), ())

    def _expected_names(self, name: str) -> set[str]:
        module, leaf = _module_and_leaf(name)
        numbers = _NUMBER.findall(module)
        modules = [template.format(*numbers) for template in self._templates_for(name)]
        leaves = {leaf, *self._leaves.get(leaf, ())}
        return {f"{their_module}.{their_leaf}" for their_module in modules for their_leaf in leaves}

    def _by_place(self, a: Collection[str], b: Collection[str]) -> Iterator[Names]:
        """Propose names that end alike, below two modules that hold the same certain pairs.

        The smallest modules decide first. `a` and `b` lose each pair that is taken meanwhile.
        """
        below_a = _below_modules(a, self._signatures_a)
        below_b = _below_modules(b, self._signatures_b)
        for signature in sorted(below_a.keys() & below_b.keys()):
            for levels in _LEVELS_TRIED:
                rests_a = below_a[signature].items()
                rests_b = below_b[signature].items()
                endings_a = {
                    name: _ending(self._respelled(rest), levels)
                    for name, rest in rests_a
                    if name in a
                }
                endings_b = {name: _ending(rest, levels) for name, rest in rests_b if name in b}
                yield from _unique_matches(endings_a, endings_b)

    def _respelled(self, name: str) -> str:
        """Return a name of A's with its last level as B spells it, if B has but one way."""
        module, dot, leaf = name.rpartition(".")
        spellings = self._leaves.get(leaf, set())
        if len(spellings) != 1:
            return name
        return module + dot + min(spellings)


def _signatures(names: Iterable[str]) -> dict[str, Signature]:
    """Return, for each prefix of one side's certain names, what identifies the pairs below it."""
    pairs_below: dict[str, list[int]] = defaultdict(list, {"": []})
    for number, name in enumerate(names):
        for prefix in _prefixes(name):
            pairs_below[prefix].append(number)
    return {prefix: (len(pairs), hash(tuple(pairs))) for prefix, pairs in pairs_below.items()}


def _below_modules(
    names: Iterable[str], signatures: dict[str, Signature]
) -> dict[Signature, dict[str, str]]:
    """Return the names below each signature's innermost module, with what follows that module."""
    below: dict[Signature, dict[str, str]] = defaultdict(dict)
    for name in names:
        for prefix in _prefixes(name):  # the longest comes last, and stays
            if prefix in signatures:
                below[signatures[prefix]][name] = name.removeprefix(prefix)
    return below


def _ending(name: str, levels: int) -> Ending:
    if levels == 0:
        return ()
    return tuple(name.split(".")[-levels:])


def _unique_matches(a: dict[str, Ending], b: dict[str, Ending]) -> list[Names]:
    """Return the names whose ending is that of just one name on each side."""
    counts_a, counts_b = Counter(a.values()), Counter(b.values())
    in_b = {ending: name for name, ending in b.items()}
    return [
        (name, in_b[ending])
        for name, ending in a.items()
        if counts_a[ending] == counts_b[ending] == 1
    ]


def _module_and_leaf(name: str) -> tuple[str, str]:
    module, _, leaf = name.rpartition(".")
    return module, leaf


def _pattern(module: str) -> str:
    return _NUMBER.sub("#", module)


def _prefixes(name: str) -> list[str]:
    separators = islice(_SEPARATOR.finditer(name), MAX_DEPTH)
    return ["", *(name[: separator.end()] for separator in separators)]


def _template(module_a: str, module_b: str) -> str | None:
    """Return B's name with a field for each number that it has from A's; None if in doubt."""
    numbers = _NUMBER.findall(module_a)
    if len(set(numbers)) < len(numbers):
        return None

    def field_for(number: re.Match[str]) -> str:
        if number[0] not in numbers:
            return number[0]
        return f"{{{numbers.index(number[0])}}}"

    escaped = module_b.replace("{", "{{").replace("}", "}}")
    return _NUMBER.sub(field_for, escaped)
