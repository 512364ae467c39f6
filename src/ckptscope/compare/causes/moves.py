"""Tensors of B that hold the values of another tensor of A."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from ckptscope.compare.matches import Match
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairs import Pair, Status, judged

_MOST_RETRIED = 64
_EXACT = 1e-10
_ROUNDED = 2**-8  # the most by which bfloat16 changes a length


def moved(pairs: Sequence[Pair], measurer: Measurer) -> list[tuple[str, str]]:
    """Each place in B with its origin in A; a whole module's, where all of it moved."""
    suspects = _suspects([pair for pair in pairs if pair.status is Status.CHANGED])
    if not suspects:
        return []
    tried, untried = suspects[:_MOST_RETRIED], suspects[_MOST_RETRIED:]
    retried = [Match(origin.a, place.b) for place, origin in tried]
    outcomes = judged(retried, measurer)
    found = [
        (place.a.key, origin.a.key)
        for (place, origin), outcome in zip(tried, outcomes, strict=True)
        if outcome.status is Status.SAME
    ]
    moving = {place for place, _ in found} | {place.a.key for place, _ in untried}
    # Equal vectors, such as fresh norms, say nothing of whether their module moved.
    staying = [
        p.match.a.key for p in pairs if len(p.match.a.shape) > 1 and p.match.a.key not in moving
    ]
    moves = []
    for place, origin in found:
        modules = _without_shared_end(place, origin)
        is_whole = not any(key.startswith(modules[0] + ".") for key in staying)
        moves.append(modules if is_whole else (place, origin))
    return list(dict.fromkeys(moves))


def _suspects(changed: list[Pair]) -> list[tuple[Match, Match]]:
    """A tensor of B that is as long as another of A may be that one, out of place."""
    lengths: dict[object, list[tuple[float, int]]] = defaultdict(list)
    for at, pair in enumerate(changed):
        if pair.distance and pair.distance.lengths.a > 0:
            lengths[pair.match.a.shape].append((pair.distance.lengths.a, at))
    for alike in lengths.values():
        alike.sort()
    suspects = []
    for at, (match, _, _, distance) in enumerate(changed):
        if distance and distance.lengths.b > 0:
            length, alike = distance.lengths.b, lengths[match.b.shape]
            near = bisect_left(alike, (length, -1))
            rivals = [(abs(other - length), i) for other, i in alike[max(0, near - 2) : near + 2]]
            is_cast = match.a.dtype != match.b.dtype and changed[at].badness > 0.5
            reach = length * (_ROUNDED if is_cast else _EXACT)
            gap, origin = min((rival for rival in rivals if rival[1] != at), default=(length, at))
            if gap <= reach:
                suspects.append((match, changed[origin].match))
    return suspects


def _without_shared_end(first: str, second: str) -> tuple[str, str]:
    """`layers.0` and `layers.1`, for two of their weights."""
    a, b = first.split("."), second.split(".")
    while min(len(a), len(b)) > 1 and a[-1] == b[-1]:
        a, b = a[:-1], b[:-1]
    return ".".join(a), ".".join(b)
