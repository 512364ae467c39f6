"""Lists some of a model's names briefly, with labels that stand for those names and no others."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from operator import itemgetter

from ckptscope.core.formatting import clip
from ckptscope.model.collapsing import (
    NameFamily,
    Pattern,
    as_ranges,
    collapse_names,
    combinations_of,
)

_DOT_BETWEEN_LEVELS = re.compile(r"(?<!\.)\.(?!\.)")  # and not in a range, such as {0..3}
_SHORT_WORDS = re.compile(r"[\w,]{1,47}")
_MOST_JOINED = 1000
_MOST_ONE_BY_ONE = 10
_MOST_ROWS_OF_A_ROLE = 3

Row = tuple[str, list[int]]  # a label, and the positions of the names that it stands for
Levels = tuple[str, ...]  # of a label
Numbers = tuple[int, ...]
Block = tuple[Numbers, ...]  # the numbers in each gap, which stand for all their combinations


def collapsed_names(names: Sequence[str]) -> list[str]:
    """Return labels that stand for exactly these names. A name that is alone stays as it is."""
    return [family.label_among(names) for family in _exact_families(names)]


def names_text(names: Iterable[str], most: int = 3) -> str:
    """Return a few of some names, with those that differ only in a layer's number as one."""
    return _first_labels(_counted_labels(list(names)), most)


def are_worth_condensing(names: Sequence[str]) -> bool:
    """Return whether names repeat over layers, or are too many for a line each."""
    return len(names) > _MOST_ONE_BY_ONE or len(collapse_names(names)) < len(names)


def condensed_names(names: Iterable[str], most: int = 3) -> str:
    """Return a few of some names, for a message: `layers.{0..3}.{q,k}.weight and 2 more`."""
    return _first_labels(joined_names(names), most)


def joined_names(names: Iterable[str]) -> Counter[str]:
    """Return labels such as `layers.{0..3}.{q,k}.weight`, and how many names each stands for."""
    return _siblings_joined(_counted_labels(list(names)))


def rows_of_names(names: Sequence[str]) -> Iterator[Row]:
    """Yield a table's rows: a role's exact parts if they are few, or else one for `some of` it."""
    for family in collapse_names(names):
        parts = _exact_parts(family, names)
        if len(parts) > _MOST_ROWS_OF_A_ROLE:
            yield f"some of {family.label_among(names)}", family.members
        else:
            yield from ((part.label_among(names), part.members) for part in parts)


def _counted_labels(names: Sequence[str]) -> Counter[str]:
    counts = Counter[str]()
    for family in _exact_families(names):
        counts[family.label_among(names)] += len(family.members)
    return counts


def _first_labels(counts: Counter[str], most: int) -> str:
    """Return the first few labels, and how many names the others stand for."""
    shown = list(counts)[:most]
    text = ", ".join(map(clip, shown))
    if left_out := counts.total() - sum(counts[label] for label in shown):
        text += f" and {left_out:,} more"
    return text


def _exact_families(names: Sequence[str]) -> list[NameFamily]:
    """Return families that have every name that their labels spell.

    `h.0.expert.1` and `h.2.expert.3` stay apart, since `h.{0,2}.expert.{1,3}` spells four names.
    Each role has its first part before any has its second, so that one can't crowd out the rest.
    """
    parts_by_role = [_exact_parts(family, names) for family in collapse_names(names)]
    in_turns = [turn for parts in parts_by_role for turn in enumerate(parts)]
    return [part for _, part in sorted(in_turns, key=itemgetter(0))]


def _exact_parts(family: NameFamily, names: Sequence[str]) -> list[NameFamily]:
    """Split a family into parts that each have every combination of their indexes."""
    distinct = {names[at] for at in family.members}
    if len(distinct) == combinations_of(family.indexes):
        return [family]

    parts = []
    expression = family.pattern.expression
    positions: dict[Numbers, list[int]] = defaultdict(list)
    for at in family.members:
        if found := expression.fullmatch(names[at]):
            positions[tuple(map(int, found.groups()))].append(at)
        else:  # it has a NUL, which the pattern spells out
            parts.append(NameFamily(Pattern((names[at],)), [at], []))

    blocks: list[Block] = [tuple((number,) for number in row) for row in sorted(positions)]
    for gap in reversed(range(len(family.indexes))):
        blocks = _merged_at(gap, blocks)
    for block in blocks:
        members = [at for numbers in product(*block) for at in positions[numbers]]
        parts.append(NameFamily(family.pattern, sorted(members), list(map(as_ranges, block))))
    return parts


def _merged_at(gap: int, blocks: list[Block]) -> list[Block]:
    """Merge the blocks that are equal except in one gap."""
    merged: dict[tuple[Block, Block], list[int]] = defaultdict(list)
    for block in blocks:
        merged[block[:gap], block[gap + 1 :]] += block[gap]
    return [(*before, tuple(numbers), *after) for (before, after), numbers in merged.items()]


def _siblings_joined(counts: Counter[str]) -> Counter[str]:
    """Return the labels with those that differ in one short level as `attn.{q,v}.weight`."""
    if len(counts) > _MOST_JOINED:
        return counts
    split = {tuple(_DOT_BETWEEN_LEVELS.split(label)): count for label, count in counts.items()}
    for depth in reversed(range(max(map(len, split), default=0))):
        split = _joined_at(depth, split)
    return Counter({".".join(levels): count for levels, count in split.items()})


def _joined_at(depth: int, counts: dict[Levels, int]) -> dict[Levels, int]:
    """Join the labels that are equal except for the level at `depth`, and add up their counts."""
    siblings = defaultdict(list)
    for levels in counts:
        siblings[len(levels), levels[:depth], levels[depth + 1 :]].append(levels)
    joined = Counter[Levels]()
    for (length, before, after), family in siblings.items():
        words = ""
        if length > max(depth, 1) and len(family) > 1:
            words = ",".join(levels[depth] for levels in family)
        for levels in family:
            if _SHORT_WORDS.fullmatch(words):
                joined[*before, "{" + words + "}", *after] += counts[levels]
            else:
                joined[levels] += counts[levels]
    return joined
