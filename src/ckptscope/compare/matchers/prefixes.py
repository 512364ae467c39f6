"""Pairs weights whose names differ only by leading modules, or by the levels that wrappers add."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ckptscope.compare.matches import Match, RemovedPrefix
from ckptscope.compare.pairing import Pairing, Side
from ckptscope.model.names import without_wrappers, wrappers_in

_PEFT_LEVELS = re.compile(r"(?<![^.])(?:base_model\.model|base_layer)\.")
_DEEPEST_PREFIX = 5
_MOST_RIVALS = 8  # a name's end that more names share, such as `weight`, says nothing


def pair_by_prefix(pairing: Pairing) -> None:
    """Pair the weights that have one name once a prefix is removed from either side, or both."""
    in_a, in_b = pairing.a.unpaired, pairing.b.unpaired
    while in_a and in_b:
        names_a = _meaningful_names(pairing.a)
        prefixes = best_prefixes(names_a, _meaningful_names(pairing.b), len(pairing.matches))
        if prefixes is None:
            return
        from_a, from_b = prefixes
        removals = (RemovedPrefix(from_a, "A"), RemovedPrefix(from_b, "B"))
        reasons = tuple(removal for removal in removals if removal.prefix)
        matches = []
        for name in names_a:
            partner = in_b.get(from_b + name.removeprefix(from_a))
            if partner and name.startswith(from_a):
                matches.append(Match(in_a[name], partner, reasons))
        pairing.take(matches)


def pair_without_wrappers(pairing: Pairing) -> None:
    """Pair the weights that have one name once wrappers' levels are removed, at any depth."""
    by_bare_name = {_bare(name): weight for name, weight in pairing.b.unpaired.items()}
    matches = []
    for name, weight in pairing.a.unpaired.items():
        if partner := by_bare_name.pop(_bare(name), None):
            removals = [*_wrappers_of(name, "A"), *_wrappers_of(partner.name, "B")]
            matches.append(Match(weight, partner, tuple(dict.fromkeys(removals))))
    pairing.take(matches)


def _bare(name: str) -> str:
    return _PEFT_LEVELS.sub("", without_wrappers(name))


def _wrappers_of(name: str, side: str) -> list[RemovedPrefix]:
    levels = [*wrappers_in(name), *_PEFT_LEVELS.findall(without_wrappers(name))]
    return [RemovedPrefix(level, side) for level in levels]


def _meaningful_names(side: Side) -> list[str]:
    return [name for name, weight in side.unpaired.items() if not weight.is_anonymous]


def best_prefixes(a: Collection[str], b: Collection[str], paired: int) -> tuple[str, str] | None:
    """Return what to remove from each side's unpaired names so that the most of them match."""
    votes = _votes(a, b)
    # The most votes come first, and then the shortest prefixes.
    ranked = sorted(votes, key=lambda prefixes: (-votes[prefixes], len("".join(prefixes))))
    for from_a, from_b in ranked:
        if not without_wrappers(from_a + from_b):
            return from_a, from_b
        count = votes[from_a, from_b]
        explains_most = 2 * count > min(len(a), len(b)) + paired
        is_renamed_layer = bool(from_a and from_b) and count <= 2
        if explains_most and not is_renamed_layer:
            return from_a, from_b
    return None


def _votes(a: Collection[str], b: Collection[str]) -> Counter[tuple[str, str]]:
    """Return how many names each prefix of A's and each of B's would pair."""
    prefixes_in_b: dict[str, list[str]] = defaultdict(list)
    for name in b:
        for prefix, rest in _splits(name):
            prefixes_in_b[rest].append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for name in a:
        for prefix, rest in _splits(name):
            rivals = prefixes_in_b.get(rest, ())
            if len(rivals) <= _MOST_RIVALS:
                votes.update((prefix, rival) for rival in rivals)
    return votes


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each prefix of a name, with the rest.

    A layer's number is never part of a prefix: that would pair one layer with another.
    """
    start = 0
    for _ in range(_DEEPEST_PREFIX):
        yield name[:start], name[start:]
        dot = name.find(".", start)
        if dot < 0 or name[start:dot].isdigit():
            return
        start = dot + 1
