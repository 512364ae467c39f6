"""Finds the names that differ only in their numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ckptscope.model.limits import MAX_DEPTH

_WHOLE_NUMBER = re.compile(r"(?<![^./])([0-9]{1,18})(?![^./])")
_NUMBER = re.compile(r"([0-9]{1,18})")
_SEGMENT = re.compile(r"[./]*[^./]+[./]*|[./]+")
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


class Fold(NamedTuple):
    pattern: Pattern
    members: list[int]  # positions among the names
    indexes: list[Ranges]

    @property
    def label(self) -> str:
        return self.pattern.filled(self.indexes)


def fold(names: Iterable[str]) -> list[Fold]:
    """In the order of first appearance."""
    found: dict[tuple[str, ...], list[tuple[int, list[str]]]] = defaultdict(list)
    for position, name in enumerate(names):
        parts = _WHOLE_NUMBER.split(name)
        found[tuple(parts[::2])].append((position, parts))

    folds: dict[tuple[str, ...], tuple[list[int], list[set[int]]]] = {}
    for members, (pieces, numbers) in zip(found.values(), _fold_words(list(found)), strict=True):
        positions, seen = folds.setdefault(pieces, ([], [set() for _ in numbers]))
        positions += [position for position, _ in members]
        whole = iter(range(1, 2 * len(numbers), 2))
        for values, number in zip(seen, numbers, strict=True):
            if number is None:
                column = next(whole)
                values.update(map(int, {parts[column] for _, parts in members}))
            else:
                values.add(number)
    return [
        Fold(Pattern(pieces), sorted(positions), [as_ranges(values) for values in seen])
        for pieces, (positions, seen) in folds.items()
    ]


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
