"""Shortens names and paths by leaving out the parts that say least."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import islice

from ckptscope.core.limits import MAX_DEPTH
from ckptscope.layouts.names import loader_name

# Each part keeps the separator that follows it.
_PART_OF_A_PATH = re.compile(r"[^/\\]*[/\\]|[^/\\]+")
_PART_OF_A_NAME = re.compile(r"(?:\{[^}]*\}|[^.])*\.|.+")
_CACHE_FOLDER = re.compile(r"(snapshots|\.cache|huggingface|hub|[0-9a-f]{32,})[/\\]")
_BETWEEN_WORDS = re.compile(r"[./_]")
_INDEX = re.compile(r"(?:[0-9]+|\{[^}]*\})[./]")
_LEVEL_NUMBER = re.compile(r"(?<![^.])[0-9]+\.")
_MOST_INDEXES = 2
_GAP = "…"


def shortened(text: str, fits: Callable[[str], bool], others: Iterable[str] = ()) -> str:
    """Return a tensor's name or a path, with as few parts left out as make it fit.

    Args:
        text: The name or the path.
        fits: Says whether a text is short enough.
        others: Those that are shown with it, and from which it should stay distinct.
    """
    is_path = "/" in text or "\\" in text
    pattern = _PART_OF_A_PATH if is_path else _PART_OF_A_NAME
    parts = pattern.findall(text.replace("/models--", "/"))
    if len(parts) > MAX_DEPTH:  # too many to weigh one by one
        return _cut_in_the_middle(text, fits)
    other_parts = [pattern.findall(other) for other in others if other != text]
    last = len(parts) - 1

    order = sorted(range(last), key=lambda at: _importance(parts, at, other_parts))
    if is_path and order and loader_name(parts[last]):
        # Every model's file has this name, so its folder says more, if only one of them fits.
        best_folder = parts[order[-1]]
        if not fits(f"{_GAP}/{best_folder}{_GAP}/{parts[last]}"):
            order = [last, *order[:-1]]

    kept = list(parts)
    for position in _distinguishing_last(order, parts, other_parts):
        if fits(_joined(kept)):
            break
        kept[position] = _GAP
        if is_path and position < last:
            separator = parts[position][-1]
            kept[position] += separator
    return _cut_in_the_middle(_joined(kept), fits)


def layer_and_end(name: str, room: int) -> str:
    """Shorten a tensor's name to its layer, its expert, and as many of its last words as fit."""
    if len(name) <= room:
        return name
    indexes = list(islice(_LEVEL_NUMBER.finditer(name), _MOST_INDEXES))
    for separator in _BETWEEN_WORDS.finditer(name):
        start = separator.end()
        passed = [_GAP + index[0] for index in indexes if index.start() < start]
        short = "".join([*passed, _GAP, name[start:]])
        if len(short) <= room:
            return short
    return _GAP + name[-(room - 1) :]


def _importance(
    parts: list[str], position: int, others: list[list[str]]
) -> tuple[bool, bool, float]:
    """Return a sort key that puts first the parts that can best be left out."""
    part = parts[position]
    is_meaningful = not _CACHE_FOLDER.fullmatch(part)
    is_rare = any(part not in other for other in others)
    place: float = position  # names and paths say most at their ends
    if part.startswith("{"):  # a range says less than the word before it
        place -= 1.5
    return is_meaningful, is_rare, place


def _distinguishing_last(order: list[int], parts: list[str], others: list[list[str]]) -> list[int]:
    """Move to the end of `order` the parts without which the rest would fit another name too."""
    rivals = [other for other in others if not _has_in_order(other, parts)]
    # An index does tell two names apart, but a word that differs says more.
    words = _words_of(parts)
    in_other_words = [rival for rival in rivals if not _has_in_order(rival, words)]
    remaining = dict(enumerate(parts))
    spare, needed = [], []
    for position in order:
        rest = [part for at, part in remaining.items() if at != position]
        if _any_has(rivals, rest) or _any_has(in_other_words, _words_of(rest)):
            needed.append(position)
        else:
            spare.append(position)
            del remaining[position]
    return spare + needed


def _words_of(parts: list[str]) -> list[str]:
    return [part for part in parts if not _INDEX.fullmatch(part)]


def _any_has(names: list[list[str]], parts: list[str]) -> bool:
    return any(_has_in_order(name, parts) for name in names)


def _has_in_order(whole: list[str], parts: list[str]) -> bool:
    unread = iter(whole)
    return all(part in unread for part in parts)


def _joined(parts: list[str]) -> str:
    """Join the parts, with one gap for each run of them."""
    return re.sub(rf"(?:{_GAP}[/\\]?)+({_GAP})", r"\1", "".join(parts))


def _cut_in_the_middle(text: str, fits: Callable[[str], bool]) -> str:
    """Return a text that fits, keeping both ends of what may be one long word."""
    if fits(text):
        return text
    letters = text.replace(_GAP, "")

    def with_ends(count: int) -> str:
        tail = count // 2
        return letters[: count - tail] + _GAP + letters[len(letters) - tail :]

    too_many = bisect_left(range(len(letters)), True, key=lambda count: not fits(with_ends(count)))
    return with_ends(max(1, too_many - 1))
