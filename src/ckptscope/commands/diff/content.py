"""Pairs anonymous tensors with those that hold the very same values."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from ckptscope.commands.diff.measuring import measure
from ckptscope.commands.diff.operands import Match, Operand
from ckptscope.commands.diff.pairing import Pairing
from ckptscope.model.errors import UndecodableError
from ckptscope.model.layout import excerpt, transposition
from ckptscope.model.tensors import Role
from ckptscope.scan import statistics
from ckptscope.scan.moments import Stats
from ckptscope.sources.session import Session

_MOST_TRIED = 4


def pair_by_content(pairing: Pairing, session: Session) -> None:
    for mine, theirs in ((pairing.left_b, pairing.left_a), (pairing.left_a, pairing.left_b)):
        nameless = [
            o
            for o in mine.values()
            if o.tensor.graph and o.tensor.graph.anonymous and o.tensor.role is not Role.PLUMBING
        ]
        extents = set(map(_extent, nameless))
        candidates: dict[object, list[Operand]] = defaultdict(list)
        for operand in theirs.values():
            if _extent(operand) in extents and operand.tensor.role is not Role.PLUMBING:
                candidates[_fingerprint(operand)].append(operand)
        for operand in nameless if candidates else ():
            alike = candidates[_fingerprint(operand)]
            tries = (
                Match(other, view, ("identical content",))
                for other in alike[:_MOST_TRIED]
                for view in _views(operand, other)
            )
            if found := next(
                (match for match in tries if not measure([match], session)[0].differing), None
            ):
                alike.remove(found.a)
                pairing.take([found if mine is pairing.left_b else found.flipped()])


def _extent(operand: Operand) -> tuple[int, ...]:
    return tuple(sorted(size for size in operand.shape if size != 1))


def _fingerprint(operand: Operand) -> object:
    """The same for any order of the same values."""
    try:
        values = operand.open()
        stats = reduce(
            Stats.merged, (statistics.measure(values, piece) for piece in values.pieces()), Stats()
        )
    except UndecodableError:
        return object()
    return _extent(operand), stats.min, stats.max, stats.zeros


def _views(operand: Operand, other: Operand) -> Iterator[Operand]:
    if operand.shape == other.shape:
        yield operand
    elif [n for n in operand.shape if n != 1] == [n for n in other.shape if n != 1]:
        yield operand.then(excerpt("reshape", other.shape))
    if len(operand.shape) == 2 and operand.shape[::-1] == other.shape:
        yield operand.then(transposition(operand.shape))
