"""The leading modules by which two sets of names differ."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from ckptscope.model.names import WRAPPERS

_INNER_WRAPPERS = re.compile(
    r"(?<![^.])("
    + "|".join(re.escape(name) for name in WRAPPERS if name[0] == "_")
    + r"|base_model\.model\.|base_layer\.)"  # PEFT's
)
_DEEPEST = 5
_MOST_RIVALS = 8


def without_wrappers(name: str) -> str:
    return _INNER_WRAPPERS.sub("", name)


def wrappers_in(name: str) -> list[str]:
    return _INNER_WRAPPERS.findall(name)


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """A layer's number is never part of a prefix: that would pair one layer with another."""
    at = 0
    for _ in range(_DEEPEST):
        yield name[:at], name[at:]
        dot = name.find(".", at)
        if dot < 0 or name[at:dot].isdigit():
            return
        at = dot + 1


def best_prefixes(a: Collection[str], b: Collection[str], paired: int) -> tuple[str, str] | None:
    """What to remove from each side's unpaired names so that the most of them match."""
    prefixes_of: dict[str, list[str]] = defaultdict(list)
    for name in b:
        for prefix, rest in _splits(name):
            prefixes_of[rest].append(prefix)
    votes: Counter[tuple[str, str]] = Counter()
    for name in a:
        for prefix, rest in _splits(name):
            rivals = prefixes_of.get(rest, ())
            if len(rivals) <= _MOST_RIVALS:
                votes.update((prefix, other) for other in rivals)
    for (from_a, from_b), count in sorted(
        votes.items(), key=lambda vote: (-vote[1], len("".join(vote[0])))
    ):
        # It must explain most of a model, and be more than a renamed layer.
        covers = 2 * count > min(len(a), len(b)) + paired
        is_wrapper = all(f"{part}." in WRAPPERS for part in (from_a + from_b).split(".")[:-1])
        if is_wrapper or (covers and (count > 2 or not (from_a and from_b))):
            return from_a, from_b
    return None
