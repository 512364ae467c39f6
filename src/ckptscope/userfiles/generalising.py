"""Generalises many links between tensors into the few wildcard rules of a name map.

A link's old and new name are aligned to find the text that they share. Each way to put wildcards
for that text is a candidate rule, and is tried on every name. The one that gives the most links,
and no wrong one, is kept.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import product

from ckptscope.core.formatting import natural_order
from ckptscope.userfiles.placeholders import (
    MOST_WILDCARDS,
    expand_choices,
    fill_wildcards,
    has_wildcard,
    join_choices,
    wildcard_count,
    wildcard_pattern,
)
from ckptscope.userfiles.renames import Link

_TOKEN = re.compile(r"\d+|[^\d.]+")  # a number, or the text between numbers and dots
_NUMBER = re.compile(r"\d+")
_FEWEST_LINKS = 2  # that are worth a rule with wildcards
# These two bound the number of candidates.
_MOST_SHARED_RUNS = 4
_MOST_TOKENS = 24

_Token = re.Match[str]
_TokenPair = tuple[_Token, _Token]  # the same text in the old name and in the new


@dataclass(frozen=True)
class _SharedRun:
    """Text that an old and a new name share, and where it starts in each."""

    text: str
    old_start: int
    new_start: int


def generalise(links: Sequence[Link], others: Iterable[str]) -> list[Link]:
    """Return few rules that give just these links, and leave the `others` names as they are.

    A rule is a link whose names may have wildcards. A link that changes nothing needs none.
    """
    index = _LinkIndex(links, others)
    uncovered = {link for link in links if link.old != link.new or link.steps}
    links_by_rule: dict[Link, set[Link]] = {}
    # In `layers.0.experts.0` it is unclear which number goes where, so such links come last.
    for link in sorted(links, key=_repeated_number_count):
        if link in uncovered:
            rule, covered = _best_rule(link, index, uncovered)
            links_by_rule[rule] = covered
            uncovered -= covered

    rules = _without_redundant(links_by_rule)
    return sorted(rules, key=lambda rule: natural_order(rule.old[0]))


class _LinkIndex:
    """What must become of each old name, indexed so that a rule is quick to try on all."""

    def __init__(self, links: Iterable[Link], others: Iterable[str]) -> None:
        self._link_of = {name: Link((name,), (name,)) for name in others}
        for link in links:
            self._link_of |= dict.fromkeys(link.old, link)

        self._names_with_level: dict[str, list[str]] = defaultdict(list)
        for name in self._link_of:
            for level in set(name.split(".")):
                self._names_with_level[level].append(name)

    def covered_by(self, rule: Link) -> set[Link]:
        """Return the links that a rule gives, or none if it would give any wrong one."""
        covered = set()
        for old in rule.old:
            pattern = wildcard_pattern(old)
            for name in self._names_that_may_match(old):
                match = pattern.fullmatch(name)
                if match is None:
                    continue
                if _filled(rule, match.groups()) != self._link_of[name]:
                    return set()
                covered.add(self._link_of[name])
        return covered

    def _names_that_may_match(self, old: str) -> Collection[str]:
        """Return the names that have the rarest of a pattern's literal levels."""
        levels = [level for level in old.split(".") if not has_wildcard(level)]
        if not levels:
            return self._link_of.keys()
        return min((self._names_with_level[level] for level in levels), key=len)


def _filled(rule: Link, captured: Sequence[str]) -> Link:
    old = tuple(fill_wildcards(name, captured) for name in rule.old)
    new = tuple(fill_wildcards(name, captured) for name in rule.new)
    return Link(old, new, rule.steps)


def _repeated_number_count(link: Link) -> int:
    count = 0
    for name in (link.old[0], link.new[0]):
        numbers = _NUMBER.findall(name)
        count += len(numbers) - len(set(numbers))
    return count


def _best_rule(link: Link, index: _LinkIndex, uncovered: set[Link]) -> tuple[Link, set[Link]]:
    """Return the rule for a link that covers the most uncovered links, and all that it covers."""
    links_by_rule = {rule: index.covered_by(rule) for rule in _candidate_rules(link)}
    if links_by_rule:
        best = max(links_by_rule, key=lambda rule: len(links_by_rule[rule] & uncovered))
        covered = links_by_rule[best]
        if link in covered and len(covered & uncovered) >= _FEWEST_LINKS:
            return best, covered
    return link, {link}


def _without_redundant(links_by_rule: dict[Link, set[Link]]) -> list[Link]:
    """Drop each rule whose links other rules give too, the narrowest first."""
    rule_counts: Counter[Link] = Counter()
    for covered in links_by_rule.values():
        rule_counts.update(covered)

    kept = dict(links_by_rule)
    for rule in sorted(links_by_rule, key=lambda rule: len(links_by_rule[rule])):
        if all(rule_counts[link] > 1 for link in links_by_rule[rule]):
            rule_counts.subtract(kept.pop(rule))
    return list(kept)


def _candidate_rules(link: Link) -> list[Link]:
    """Return the link with wildcards for what its names share, the most literal rule first."""
    old_name = join_choices(link.old)
    new_name = join_choices(link.new)
    looseness: dict[Link, tuple[int, int]] = {}
    for runs in _alignments(old_name, new_name):
        for texts in product(*map(_replacements_for, runs)):
            old, new = _with_runs_replaced(old_name, new_name, runs, texts)
            if not 0 < wildcard_count(old) <= MOST_WILDCARDS:
                continue
            if link.steps:
                rule = Link(expand_choices(old), expand_choices(new), link.steps)
            else:
                rule = Link((old,), (new,))
            looseness[rule] = (old.count("*"), wildcard_count(old))
    return sorted(looseness, key=lambda rule: looseness[rule])


def _replacements_for(run: _SharedRun) -> list[str]:
    """Return the ways to write a run: for `0.attn`, itself, `{i}.attn`, `{i}.*` and `*`."""
    numbered = _NUMBER.sub("{i}", run.text)
    texts = [run.text, numbered]
    if not run.text.isdecimal():
        parent, dot, _ = numbered.rpartition(".")
        texts += [f"{parent}{dot}*", "*"]
    return list(dict.fromkeys(texts))


def _with_runs_replaced(
    old: str, new: str, runs: Sequence[_SharedRun], texts: Sequence[str]
) -> tuple[str, str]:
    # From the right, so that the earlier runs stay where they are.
    for run, text in zip(reversed(runs), reversed(texts), strict=True):
        old = old[: run.old_start] + text + old[run.old_start + len(run.text) :]
        new = new[: run.new_start] + text + new[run.new_start + len(run.text) :]
    return old, new


def _alignments(old: str, new: str) -> list[tuple[_SharedRun, ...]]:
    """Return the ways to line up two names, each as the runs of text that they then share."""
    old_tokens = _tokens(old, mask="\0")
    new_tokens = _tokens(new, mask="\1")
    pairings = [_common_tokens(old_tokens, new_tokens)]

    # The longest matches may pair the wrong numbers, so each two equal numbers are paired too.
    for old_index, old_token in enumerate(old_tokens[:_MOST_TOKENS]):
        for new_index, new_token in enumerate(new_tokens[:_MOST_TOKENS]):
            if old_token.group().isdecimal() and old_token.group() == new_token.group():
                before = _common_tokens(old_tokens[:old_index], new_tokens[:new_index])
                after = _common_tokens(old_tokens[old_index + 1 :], new_tokens[new_index + 1 :])
                pairings.append([*before, (old_token, new_token), *after])

    alignments = [_joined_into_runs(pairs, old, new)[-_MOST_SHARED_RUNS:] for pairs in pairings]
    return list(dict.fromkeys(alignments))


def _tokens(name: str, mask: str) -> list[_Token]:
    """Split a name into tokens. No wildcard can stand in braces, so their text is masked."""
    masked = re.sub(r"\{.*\}", lambda braces: mask * len(braces.group()), name)
    return list(_TOKEN.finditer(masked))


def _common_tokens(old: Sequence[_Token], new: Sequence[_Token]) -> list[_TokenPair]:
    old_texts = [token.group() for token in old]
    new_texts = [token.group() for token in new]
    matcher = SequenceMatcher(None, old_texts, new_texts, autojunk=False)
    pairs: list[_TokenPair] = []
    for old_start, new_start, length in matcher.get_matching_blocks():
        for offset in range(length):
            pairs.append((old[old_start + offset], new[new_start + offset]))
    return pairs


def _joined_into_runs(pairs: Iterable[_TokenPair], old: str, new: str) -> tuple[_SharedRun, ...]:
    """Join neighbouring pairs of tokens where both names have the same text between them."""
    runs: list[_SharedRun] = []
    for old_token, new_token in pairs:
        if runs:
            last = runs[-1]
            old_text = old[last.old_start : old_token.end()]
            new_text = new[last.new_start : new_token.end()]
            if old_text == new_text and "{" not in old_text:
                runs[-1] = replace(last, text=old_text)
                continue
        runs.append(_SharedRun(old_token.group(), old_token.start(), new_token.start()))
    return tuple(runs)
