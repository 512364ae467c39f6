"""Folds links between tensors into the few rules of a name map, and writes those as text."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from functools import partial
from itertools import product, takewhile
from typing import NamedTuple

from ckptscope.core.formatting import natural_order
from ckptscope.userfiles.placeholders import (
    MOST_WILDCARDS,
    expand_choices,
    fill_wildcards,
    wildcard_pattern,
)
from ckptscope.userfiles.renames import Link

_TOKEN = re.compile(r"\d+|[^\d.]+")
_MOST_SHARED_RUNS = 4
_MOST_TOKENS = 24
_LEAST_COVERED = 2
_UNWRITABLE = re.compile(r"""[*{}|\t\r\n]|->|\s#|^[#\s"']|[\s"']$""")


_Token = re.Match[str]


class _Run(NamedTuple):
    """Text that an old and a new name share, and where it starts in each."""

    text: str
    old: int
    new: int


def map_text(
    links: Sequence[Link], others: Iterable[str], comments: Iterable[str], suffix: str
) -> str:
    """`others` are the old names that no rule may touch. Each rule is proved on every name.

    The file's `suffix` may ask for JSON or TOML. A map can't be empty, so it may restate a name.
    """
    rules = _Folder(links, others).rules() or links[:1]
    table = {
        _braced(rule.old): " | ".join([_braced(rule.new), *map(str, rule.steps)]) for rule in rules
    }
    if suffix == ".json":
        return json.dumps(table, indent=2) + "\n"
    quoted = partial(json.dumps, ensure_ascii=False)
    lines = (
        f"{quoted(old)} = {quoted(new)}" if suffix == ".toml" else f"{old} -> {new}"
        for old, new in table.items()
    )
    return "".join(
        f"{line}\n" for line in (*(f"# {_on_one_line(text)}" for text in comments), *lines)
    )


def _on_one_line(text: str) -> str:
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def can_write(link: Link) -> bool:
    """Whether its names would read back as they are."""
    names = (*link.old, *link.new)
    has_comma = link.steps and any("," in name for name in names)
    return not (
        has_comma
        or any(_UNWRITABLE.search(name) or not name.isprintable() or not name for name in names)
    )


class _Folder:
    def __init__(self, links: Sequence[Link], others: Iterable[str]) -> None:
        self._links = links
        self._by_old = {name: Link((name,), (name,)) for name in others} | {
            name: link for link in links for name in link.old
        }
        self._with_level: dict[str, list[str]] = defaultdict(list)
        for name in self._by_old:
            for level in set(name.split(".")):
                self._with_level[level].append(name)

    def rules(self) -> list[Link]:
        """Takes the rule that covers the most, for each link that none covers yet."""
        left = {link for link in self._links if link.old != link.new or link.steps}
        covers: dict[Link, set[Link]] = {}
        for link in sorted(self._links, key=_repeated_numbers):
            if link in left:
                found = {rule: self._covered_by(rule) for rule in _generalisations(link)}
                best = max(found, key=lambda rule: len(found[rule] & left), default=link)
                is_worth_it = (
                    len(found.get(best, set()) & left) >= _LEAST_COVERED and link in found[best]
                )
                rule = best if is_worth_it else link
                covers[rule] = found[best] if is_worth_it else {link}
                left -= covers[rule]
        uses = Counter(link for covered in covers.values() for link in covered)
        for rule in sorted(covers, key=lambda rule: len(covers[rule])):
            if all(uses[link] > 1 for link in covers[rule]):  # a later rule has made it needless
                uses.subtract(covers.pop(rule))
        return sorted(covers, key=lambda rule: natural_order(rule.old[0]))

    def _covered_by(self, rule: Link) -> set[Link]:
        """Nothing, if it would give any name a wrong one."""
        covered = set()
        for old in rule.old:
            pattern = wildcard_pattern(old)
            levels = (
                self._with_level[level] for level in old.split(".") if not re.search("[*{]", level)
            )
            for name in min(levels, key=len, default=self._by_old.keys()):
                if found := pattern.fullmatch(name):
                    sides = (
                        tuple(fill_wildcards(item, found.groups()) for item in side)
                        for side in (rule.old, rule.new)
                    )
                    if Link(next(sides), next(sides), rule.steps) != self._by_old[name]:
                        return set()
                    covered.add(self._by_old[name])
        return covered


def _repeated_numbers(link: Link) -> int:
    """In `layers.0.experts.0` it can't be told which number goes where, so such links come last."""
    numbers = [re.findall(r"\d+", side[0]) for side in (link.old, link.new)]
    return sum(len(side) - len(set(side)) for side in numbers)


def _generalisations(link: Link) -> list[Link]:
    """With wildcards for what the old and the new names share; the most literal first."""
    names, rules = (_braced(link.old), _braced(link.new)), {}
    for runs in _alignments(*names):
        for choice in product(*map(_wildcards_for, runs)):
            old, new = names
            for run, text in reversed(list(zip(runs, choice, strict=True))):
                old, new = (
                    side[:at] + text + side[at + len(run.text) :]
                    for side, at in ((old, run.old), (new, run.new))
                )
            if 0 < (count := old.count("*") + old.count("{i}")) <= MOST_WILDCARDS:
                rule = (
                    Link(expand_choices(old), expand_choices(new), link.steps)
                    if link.steps
                    else Link((old,), (new,))
                )
                rules[rule] = old.count("*"), count
    return sorted(rules, key=rules.__getitem__)


def _alignments(old: str, new: str) -> list[tuple[_Run, ...]]:
    """The longest matches may pair the wrong numbers, so each two equal ones are tried as well."""
    a, b = _tokens(old, "\0"), _tokens(new, "\1")
    found = [_matching(a, b)]
    for (i, mine), (j, theirs) in product(enumerate(a[:_MOST_TOKENS]), enumerate(b[:_MOST_TOKENS])):
        if mine[0] == theirs[0] and mine[0].isdecimal():
            found.append(
                [*_matching(a[:i], b[:j]), (mine, theirs), *_matching(a[i + 1 :], b[j + 1 :])]
            )
    return list(
        dict.fromkeys(tuple(_runs(tokens, old, new)[-_MOST_SHARED_RUNS:]) for tokens in found)
    )


def _matching(a: Sequence[_Token], b: Sequence[_Token]) -> list[tuple[_Token, _Token]]:
    matcher = SequenceMatcher(
        None, [token[0] for token in a], [token[0] for token in b], autojunk=False
    )
    return [
        (a[i + at], b[j + at]) for i, j, size in matcher.get_matching_blocks() for at in range(size)
    ]


def _runs(tokens: Iterable[tuple[_Token, _Token]], old: str, new: str) -> list[_Run]:
    runs: list[_Run] = []
    for mine, theirs in tokens:
        joined = old[runs[-1].old : mine.end()] if runs else ""
        if runs and joined == new[runs[-1].new : theirs.end()] and "{" not in joined:
            runs[-1] = runs[-1]._replace(text=joined)
        else:
            runs.append(_Run(mine[0], mine.start(), theirs.start()))
    return runs


def _tokens(name: str, mask: str) -> list[_Token]:
    """No wildcard can stand inside braces, so what is there is masked."""
    return list(_TOKEN.finditer(re.sub(r"\{.*\}", lambda found: mask * len(found[0]), name)))


def _shared_start(texts: Sequence[str]) -> str:
    columns = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in columns)


def _wildcards_for(run: _Run) -> list[str]:
    numbered = re.sub(r"\d+", "{i}", run.text)
    parent, dot, _ = numbered.rpartition(".")
    return list(
        dict.fromkeys(
            (run.text, numbered, *(() if run.text.isdecimal() else (f"{parent}{dot}*", "*")))
        )
    )


def _braced(names: Sequence[str]) -> str:
    """`q.weight` and `k.weight` as `{q,k}.weight`."""
    if len(names) == 1:
        return names[0]
    start = re.sub(r"[^._]*$", "", _shared_start(names))
    end = re.sub(
        r"^[^._]*", "", _shared_start([name.removeprefix(start)[::-1] for name in names])[::-1]
    )
    return (
        start
        + "{"
        + ",".join(name[len(start) : len(name) - len(end)] for name in names)
        + "}"
        + end
    )
