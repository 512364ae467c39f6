"""Finds the names that differ only in their numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

from ckptscope.core.limits import MAX_DEPTH

_WHOLE_NUMBER = re.compile(r"(?<![^./])([0-9]{1,18})(?![^./])")
_NUMBER = re.compile(r"([0-9]{1,18})")
_SEGMENT = re.compile(r"[./]*[^./]+[./]*|[./]+")
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_LEAST_SIBLINGS = 4  # fewer are roles, such as fc1 and fc2, not repeats
_MOST_RUNS = 6

Ranges = list[tuple[int, int]]


class Pattern(NamedTuple):
    """Text with a number between each two pieces of it."""

    pieces: tuple[str, ...]

    def __str__(self) -> str:
        return "{i}".join(self.pieces)

    def filled(self, indexes: Sequence[Ranges]) -> str:
        numbers = [*map(ranges_text, indexes), ""]
        return "".join(piece + number for piece, number in zip(self.pieces, numbers, strict=True))


class NameFamily(NamedTuple):
    pattern: Pattern
    members: list[int]  # positions among the names
    indexes: list[Ranges]

    @property
    def label(self) -> str:
        return self.pattern.filled(self.indexes)


class _Members(NamedTuple):
    positions: list[int]
    numbers: list[set[int]]  # those seen in each gap


def collapse_names(names: Iterable[str]) -> list[NameFamily]:
    """In the order of first appearance."""
    found = _fold_segments(list(names))
    folds: dict[tuple[str, ...], _Members] = {}
    for members, (pieces, numbers) in zip(found.values(), _fold_words(list(found)), strict=True):
        positions, seen = folds.setdefault(pieces, _Members([], [set() for _ in numbers]))
        positions += members.positions
        whole = iter(members.numbers)
        for values, number in zip(seen, numbers, strict=True):
            values.update(next(whole) if number is None else (number,))
    return [
        NameFamily(Pattern(pieces), sorted(positions), [as_ranges(values) for values in seen])
        for pieces, (positions, seen) in sorted(
            folds.items(), key=lambda item: min(item[1].positions)
        )
    ]


def _fold_segments(names: list[str]) -> dict[tuple[str, ...], _Members]:
    """Folds the numbers that are whole segments.

    Names that are equal once every digit is 0 have their numbers in the same places, so one
    search serves them all.
    """
    by_mask: dict[bytes, list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        by_mask[name.encode(errors="surrogatepass").translate(_ZEROS)].append(position)
    found: dict[tuple[str, ...], _Members] = {}
    for positions in by_mask.values():
        edges = (
            at for number in _WHOLE_NUMBER.finditer(names[positions[0]]) for at in number.span()
        )
        parts = [slice(*pair) for pair in pairwise([0, *edges, None])]
        texts, gaps = parts[::2], parts[1::2]
        for pieces, alike in _by_pieces(names, positions, texts).items():
            members = found.setdefault(pieces, _Members([], [set() for _ in gaps]))
            members.positions.extend(alike)
            for numbers, gap in zip(members.numbers, gaps, strict=True):
                numbers.update(map(int, {names[position][gap] for position in alike}))
    return found


def _by_pieces(
    names: list[str], positions: list[int], texts: list[slice]
) -> dict[tuple[str, ...], list[int]]:
    """Names of one mask may still differ in the digits within their words."""
    first = tuple(names[positions[0]][text] for text in texts)
    if not any(map(_NUMBER.search, first)):
        return {first: positions}
    pieces_of = itemgetter(*texts, slice(0))  # the spare one makes it give a tuple
    found: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for position in positions:
        found[pieces_of(names[position])].append(position)
    return {pieces[:-1]: alike for pieces, alike in found.items()}


def _fold_words(patterns: list[tuple[str, ...]]) -> list[tuple[tuple[str, ...], list[int | None]]]:
    """Also folds numbers inside words, level by level.

    Gives each pattern's new pieces, and for each gap the word's number; None for a whole segment.
    """
    segments = [_segments(pieces) for pieces in patterns]
    parents = [0] * len(patterns)
    pieces = [[""] for _ in patterns]
    numbers: list[list[int | None]] = [[] for _ in patterns]
    for level in range(max(map(len, segments), default=0)):
        siblings: dict[tuple[object, ...], list[tuple[int, list[str]]]] = defaultdict(list)
        for at, path in enumerate(segments):
            if level < len(path):
                parts = _NUMBER.split(path[level])
                siblings[parents[at], *parts[::2]].append((at, parts))
        identities: dict[object, int] = {}
        for key, members in siblings.items():
            varying = _varying([parts for _, parts in members])
            for at, parts in members:
                _append(parts, varying, pieces[at], numbers[at])
                parents[at] = identities.setdefault(
                    key if varying else (key, *parts), len(identities)
                )
    return [(tuple(text), gaps) for text, gaps in zip(pieces, numbers, strict=True)]


def _varying(words: list[list[str]]) -> set[int]:
    if len(words[0]) == 1 or len(set(map(tuple, words))) < _LEAST_SIBLINGS:
        return set()
    return {
        at for at in range(1, len(words[0]), 2) if any(word[at] != words[0][at] for word in words)
    }


def _append(
    parts: list[str], varying: set[int], pieces: list[str], numbers: list[int | None]
) -> None:
    for at, part in enumerate(parts):
        if at in varying:
            numbers.append(int(part))
            pieces.append("")
        else:
            first, *rest = part.split("\0")
            pieces[-1] += first
            pieces += rest
            numbers += [None] * len(rest)


def _segments(pieces: tuple[str, ...]) -> list[str]:
    """With NUL in place of each whole number."""
    segments = _SEGMENT.findall("\0".join(piece.replace("\0", "\\x00") for piece in pieces))
    if len(segments) > MAX_DEPTH:
        segments[MAX_DEPTH:] = ["".join(segments[MAX_DEPTH:])]
    return segments


def as_ranges(numbers: Iterable[int]) -> Ranges:
    ranges: Ranges = []
    for number in sorted(numbers):
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1] = (ranges[-1][0], number)
        else:
            ranges.append((number, number))
    return ranges


def ranges_text(ranges: Ranges) -> str:
    runs = [str(first) if first == last else f"{first}..{last}" for first, last in ranges]
    if len(runs) == 1 and ranges[0][0] == ranges[0][1]:
        return runs[0]
    if len(runs) > _MOST_RUNS:
        runs = [*runs[: _MOST_RUNS - 2], "…", runs[-1]]
    return "{" + ",".join(runs) + "}"


def collapsed_names(names: Sequence[str]) -> list[str]:
    """One label for each family of names."""
    return [
        found.label if len(found.members) > 1 else names[found.members[0]]
        for found in collapse_names(names)
    ]
