"""Finds weights of B that hold the values of another weight of A, as swapped layers do."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.causes.differences import GROSS_ERROR, Differences
from ckptscope.compare.matches import Match
from ckptscope.compare.pairs import CAST_SLACK, ComparedPair, compare_pairs
from ckptscope.core.shapes import Shape

_MOST_RETRIED = 64
_EXACT = 1e-10  # the relative gap between two sums of the same squares

Move = tuple[str, str]  # a place in B, and the one in A whose values it holds


def moved_weights(differences: Differences) -> Iterator[Cause]:
    """Find the weights, or whole modules, that B has in another place than A."""
    moves = _moves(differences)
    for place, origin in moves:
        if (origin, place) not in moves:
            yield Cause(CauseCode.MOVED, f"B's {place} holds the values of A's {origin}")
        elif place < origin:
            yield Cause(CauseCode.MOVED, f"{place} and {origin} are swapped in B")


def _moves(differences: Differences) -> list[Move]:
    suspects = _suspects(differences)
    tried, untried = suspects[:_MOST_RETRIED], suspects[_MOST_RETRIED:]
    trials = [Match(origin.a, place.b) for place, origin in tried]
    outcomes = compare_pairs(trials, differences.measurer)
    found = [
        (place.a.name, origin.a.name)
        for (place, origin), outcome in zip(tried, outcomes, strict=True)
        if outcome.is_same
    ]
    if not found:
        return []

    moving = {place for place, _ in found} | {place.a.name for place, _ in untried}
    # Equal vectors, such as fresh norms, say nothing of whether their module moved.
    matrices = (pair.a.name for pair in differences.pairs if len(pair.a.shape) > 1)
    staying = [name for name in matrices if name not in moving]
    moves = []
    for move in found:
        modules = _without_shared_end(*move)
        is_partial = any(name.startswith(f"{modules[0]}.") for name in staying)
        moves.append(move if is_partial else modules)
    return list(dict.fromkeys(moves))


def _suspects(differences: Differences) -> list[tuple[ComparedPair, ComparedPair]]:
    """Return each changed pair whose B has the L2 norm of another's A, with that other pair."""
    changed = differences.changed
    lengths_in_a: dict[Shape, list[tuple[float, int]]] = defaultdict(list)
    for position, (pair, distance) in enumerate(changed):
        if distance.lengths.a > 0:
            lengths_in_a[pair.a.shape].append((distance.lengths.a, position))
    for lengths in lengths_in_a.values():
        lengths.sort()

    suspects = []
    for position, (pair, distance) in enumerate(changed):
        length = distance.lengths.b
        lengths = lengths_in_a[pair.b.shape]
        place = bisect_left(lengths, (length, -1))
        nearest = lengths[max(0, place - 2) : place + 2]
        gaps = [(abs(other - length), origin) for other, origin in nearest if origin != position]
        if not (gaps and length > 0):
            continue
        gap, origin = min(gaps)
        may_be_cast = pair.a.dtype != pair.b.dtype and pair.sort_error > GROSS_ERROR
        if gap <= length * (CAST_SLACK if may_be_cast else _EXACT):
            suspects.append((pair, changed[origin][0]))
    return suspects


def _without_shared_end(first: str, second: str) -> Move:
    """Return `layers.0` and `layers.1`, for two of their weights."""
    a, b = first.split("."), second.split(".")
    while min(len(a), len(b)) > 1 and a[-1] == b[-1]:
        a.pop()
        b.pop()
    return ".".join(a), ".".join(b)
