"""Collapses names that differ only in their numbers into one, such as `layers.{0..31}.weight`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise, repeat
from math import prod
from operator import itemgetter
from typing import NamedTuple

from ckptscope.core.limits import MAX_DEPTH

_WHOLE_LEVEL_NUMBER = re.compile(r"(?<![^./])([0-9]{1,18})(?![^./])")
_NUMBER = re.compile(r"([0-9]{1,18})")
_PADDED_NUMBER = re.compile(r"(?<![0-9])0[0-9]")
_LEVEL = re.compile(r"[./]*[^./]+[./]*|[./]+")  # with its separators
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_GAP = "\0"  # stands for a number that is a whole level
_LEAST_SIBLINGS = 4  # fewer are roles, such as fc1 and fc2, not repeats
_MOST_RUNS = 6

Ranges = list[tuple[int, int]]  # the first and the last of each run of numbers
Pieces = tuple[str, ...]  # the text around a pattern's gaps


class Pattern(NamedTuple):
    """Pieces of text, with a gap for a number between each two."""

    pieces: Pieces

    def __str__(self) -> str:
        return "{i}".join(self.pieces)

    def filled(self, indexes: Sequence[Ranges], widths: Iterable[int]) -> str:
        """Return the text with these ranges in its gaps, padded with zeros to these widths."""
        numbers = [*map(ranges_text, indexes, widths), ""]
        return "".join(piece + number for piece, number in zip(self.pieces, numbers, strict=True))

    @property
    def expression(self) -> re.Pattern[str]:
        """What matches its names, with a group for the digits in each gap."""
        return re.compile(_NUMBER.pattern.join(map(re.escape, self.pieces)))

    def widths_in(self, name: str) -> Iterable[int]:
        """Return the width to which a name pads the number in each gap, as `layer_07` does to 2."""
        found = _PADDED_NUMBER.search(name) and self.expression.fullmatch(name)
        if not found:
            return repeat(1)
        return [len(digits) if digits.startswith("0") else 1 for digits in found.groups()]


class NameFamily(NamedTuple):
    """Names that follow one pattern."""

    pattern: Pattern
    members: list[int]  # positions among the names
    indexes: list[Ranges]  # for each gap

    def label_among(self, names: Sequence[str]) -> str:
        """Return its pattern with its indexes filled in; or, if it has only one name, that name."""
        if len(self.members) == 1:
            return names[self.members[0]]
        lowest = min(map(names.__getitem__, self.members))
        return self.pattern.filled(self.indexes, self.pattern.widths_in(lowest))


class _Members:
    """The names that were found to have one pattern."""

    def __init__(self, gaps: int) -> None:
        self.positions: list[int] = []
        self.numbers: list[set[int]] = [set() for _ in range(gaps)]  # those seen in each gap


def collapse_names(names: Iterable[str]) -> list[NameFamily]:
    """Return the families that these names form, in the order of their first members.

    A number that is a whole level, as in `layers.3.`, is always an index. One inside a word, as in
    `block3`, is an index only where enough siblings differ in it.
    """
    by_levels = _collapse_whole_levels(list(names))
    drafts = [_Draft(pieces) for pieces in by_levels]
    _collapse_within_words(drafts)

    by_pattern: dict[Pieces, _Members] = {}
    for draft, members in zip(drafts, by_levels.values(), strict=True):
        merged = by_pattern.setdefault(tuple(draft.pieces), _Members(len(draft.numbers)))
        merged.positions += members.positions
        in_whole_levels = iter(members.numbers)
        for seen, number in zip(merged.numbers, draft.numbers, strict=True):
            if number is None:
                seen.update(next(in_whole_levels))
            else:
                seen.add(number)

    families = [
        NameFamily(Pattern(pieces), sorted(found.positions), list(map(as_ranges, found.numbers)))
        for pieces, found in by_pattern.items()
    ]
    return sorted(families, key=lambda family: family.members[0])


def _collapse_whole_levels(names: list[str]) -> dict[Pieces, _Members]:
    """Group the names that differ only in numbers that are whole levels.

    Names that are equal once every digit is 0 have their numbers in the same places, so one
    search serves them all.
    """
    by_mask: dict[bytes, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        mask = name.encode(errors="surrogatepass").translate(_DIGITS_TO_ZEROS)
        by_mask[mask].append(position)

    found: dict[Pieces, _Members] = {}
    for positions in by_mask.values():
        texts, gaps = _texts_and_gaps(names[positions[0]])
        for pieces, alike in _group_by_pieces(names, positions, texts).items():
            members = found.setdefault(pieces, _Members(len(gaps)))
            members.positions += alike
            alike_names = list(map(names.__getitem__, alike))
            for numbers, gap in zip(members.numbers, gaps, strict=True):
                digits = set(map(itemgetter(gap), alike_names))
                numbers.update(map(int, digits))
    return found


def _texts_and_gaps(name: str) -> tuple[list[slice], list[slice]]:
    """Return where a name has text, and where it has the numbers that are whole levels."""
    edges = [edge for number in _WHOLE_LEVEL_NUMBER.finditer(name) for edge in number.span()]
    parts = [slice(start, end) for start, end in pairwise([0, *edges, None])]
    return parts[::2], parts[1::2]


def _group_by_pieces(
    names: list[str], positions: list[int], texts: list[slice]
) -> dict[Pieces, list[int]]:
    """Group names of one mask by their text, which may still differ in the digits of words."""
    first = tuple(names[positions[0]][text] for text in texts)
    if not any(map(_NUMBER.search, first)):
        return {first: positions}
    pieces_of = itemgetter(*texts, slice(0))  # the spare slice makes it give a tuple
    found: dict[Pieces, list[int]] = defaultdict(list)
    for position in positions:
        found[pieces_of(names[position])].append(position)
    return {pieces[:-1]: alike for pieces, alike in found.items()}


class _Draft:
    """A pattern that is built again, level by level, with gaps inside its words too."""

    __slots__ = ("levels", "numbers", "parent", "pieces")

    def __init__(self, pieces: Pieces) -> None:
        self.levels = _levels_of(pieces)
        self.parent = 0  # equal for the drafts whose patterns are equal so far
        self.pieces = [""]
        self.numbers: list[int | None] = []  # in each gap; None where that is a whole level

    def add_level(self, parts: list[str], varying: set[int]) -> None:
        """Add a level that was split at its numbers. The `varying` parts become gaps."""
        for at, part in enumerate(parts):
            if at in varying:
                self.numbers.append(int(part))
                self.pieces.append("")
            else:
                first, *rest = part.split(_GAP)
                self.pieces[-1] += first
                self.pieces += rest
                self.numbers += [None] * len(rest)


def _collapse_within_words(drafts: list[_Draft]) -> None:
    """Build each draft, with a gap for each number in a word that varies among its siblings."""
    deepest = max((len(draft.levels) for draft in drafts), default=0)
    for depth in range(deepest):
        parent_numbers: dict[object, int] = {}
        for key, siblings in _siblings_at(depth, drafts).items():
            varying = _varying_parts([parts for _, parts in siblings])
            for draft, parts in siblings:
                draft.add_level(parts, varying)
                # Siblings that were not collapsed are different parents of the next level.
                parent = key if varying else (key, *parts)
                draft.parent = parent_numbers.setdefault(parent, len(parent_numbers))


def _siblings_at(depth: int, drafts: list[_Draft]) -> dict[object, list[tuple[_Draft, list[str]]]]:
    """Group the drafts that have one parent, and differ at this depth only in their numbers.

    Each comes with its level there, split into text and numbers by turns.
    """
    siblings: dict[object, list[tuple[_Draft, list[str]]]] = defaultdict(list)
    for draft in drafts:
        if depth < len(draft.levels):
            parts = _NUMBER.split(draft.levels[depth])
            siblings[draft.parent, *parts[::2]].append((draft, parts))
    return siblings


def _varying_parts(siblings: list[list[str]]) -> set[int]:
    """Return the places of the numbers in which these split levels differ, if enough do."""
    first = siblings[0]
    if len(first) == 1 or len(set(map(tuple, siblings))) < _LEAST_SIBLINGS:
        return set()
    numbers_at = range(1, len(first), 2)
    return {at for at in numbers_at if any(parts[at] != first[at] for parts in siblings)}


def _levels_of(pieces: Pieces) -> list[str]:
    """Return a pattern's levels, with `_GAP` in each gap."""
    escaped = (piece.replace(_GAP, "\\x00") for piece in pieces)
    levels = _LEVEL.findall(_GAP.join(escaped))
    if len(levels) > MAX_DEPTH:
        levels[MAX_DEPTH:] = ["".join(levels[MAX_DEPTH:])]
    return levels


def as_ranges(numbers: Iterable[int]) -> Ranges:
    """Return distinct numbers as runs of consecutive ones."""
    ranges: Ranges = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1] = (ranges[-1][0], number)
        else:
            ranges.append((number, number))
    return ranges


def combinations_of(indexes: Sequence[Ranges]) -> int:
    """Return how many names a label with these indexes stands for."""
    return prod(sum(last - first + 1 for first, last in ranges) for ranges in indexes)


def ranges_text(ranges: Ranges, width: int = 1) -> str:
    """Return ranges as `{0..3,7}`, or a single number as it is. Zeros pad each to `width`."""
    runs = [_run_text(first, last, width) for first, last in ranges]
    if len(runs) == 1 and ranges[0][0] == ranges[0][1]:
        return runs[0]
    if len(runs) > _MOST_RUNS:
        runs = [*runs[: _MOST_RUNS - 2], "…", runs[-1]]
    return "{" + ",".join(runs) + "}"


def _run_text(first: int, last: int, width: int) -> str:
    if first == last:
        return f"{first:0{width}}"
    return f"{first:0{width}}..{last:0{width}}"
