"""Matches and fills the wildcards of a name map, and refuses placeholders that it doesn't know.

A map knows `*`, `{i}`, in a new name arithmetic such as `{i-2}`, and with steps `{q,k,v}`. All
other text is literal, since a tensor's name may hold any character. So a rule is refused only for
the names that it would write, or that it was meant to match.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.userfiles.arithmetic import Formula, parse_formula

# The arithmetic in one name, each formula after its place among that name's wildcards.
Formulas = tuple[tuple[int, Formula], ...]

MOST_WILDCARDS = 5  # each multiplies the ways that a name can fail to match

_WILDCARD = re.compile(r"(\*|\{i\})")
_WILDCARD_PATTERNS = {"*": "(.*)", "{i}": r"(\d+)"}
_CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")

_INNERMOST_BRACES = re.compile(r"\{([^{}]*)\}")
_BRACES = re.compile(r"\{(?!i\})[^{}]*(?:\{i\}[^{}]*)?\}")  # any but those of {i}
_VARIABLE = re.compile(r"\{(?!i\})[A-Za-z_]\w*\}")  # such as {n} or {layer}
_INDEX = re.compile(r"\bi\b")
_ARITHMETIC = re.compile(r"\bi\s*[-+*/%]\s*\d|\d\s*[-+*]\s*i\b")
_BACKREFERENCE = re.compile(
    r"""
      \$\d+ | \$[a-z]\b                     # a shell's, or an editor's
    | \\\d+ | \\g<\w+>                      # a regular expression's
    | %(?:\(\w+\))?\d*[dis]\b | <[ijkn]>    # printf's, and prose's
    | \{i\b(?!\}) | (?<!\{)\bi\}            # {i} with a brace missing
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class UnknownVariable:
    """A word in braces on both sides of a rule, as in `layers.{n}.* -> blocks.{n}.*`.

    Attributes:
        text: The word, with its braces.
        meant: The names that the rule would match, were that a wildcard.
        error: What to raise for such a name.
    """

    text: str
    meant: re.Pattern[str]
    error: UsageError

    def refuse_if_meant_for(self, name: str) -> None:
        """Raise UsageError if the rule misses a name only because the word is taken literally."""
        if self.text not in name and self.meant.fullmatch(name):
            raise self.error


def unknown_variable(old: str, new: str, where: str) -> UnknownVariable | None:
    """Return the first word in braces that both sides of a rule have, if there is one."""
    shared = [text for text in _VARIABLE.findall(old) if text in new]
    as_wildcards = _VARIABLE.sub("*", old)
    if not shared or wildcard_count(as_wildcards) > MOST_WILDCARDS:
        return None
    error = _unknown_placeholder(shared[0], old, where)
    return UnknownVariable(shared[0], wildcard_pattern(as_wildcards), error)


def has_wildcard(name: str) -> bool:
    """Return whether a name holds `*` or `{i}`."""
    return _WILDCARD.search(name) is not None


def wildcard_count(name: str) -> int:
    """Return how many times a name holds `*` or `{i}`."""
    return len(_WILDCARD.findall(name))


def wildcard_pattern(name: str) -> re.Pattern[str]:
    """Return the pattern that a name stands for, with a group for each wildcard."""
    pieces = _WILDCARD.split(name)
    return re.compile("".join(_WILDCARD_PATTERNS.get(piece, re.escape(piece)) for piece in pieces))


def fill_wildcards(name: str, captured: Sequence[str]) -> str:
    """Return a name with the captured texts in place of its wildcards, in order."""
    texts = iter(captured)
    return _WILDCARD.sub(lambda wildcard: next(texts, wildcard[0]), name)


def expand_choices(side: str) -> tuple[str, ...]:
    """Return a name for each choice in a side's braces, as in `{q,k,v}`."""
    choices = _CHOICES.search(side)
    if choices is None:
        return (side,)
    before = side[: choices.start()]
    after = side[choices.end() :]
    return tuple(before + choice.strip() + after for choice in choices[1].split(","))


def expand_numbers(side: str) -> tuple[str, ...]:
    """Return a name for each choice of a number, as in `{i,i+4}`; none without such choices."""
    found = _CHOICES.search(side)
    if found is None:
        return ()
    choices = [choice.strip() for choice in found[1].split(",")]
    formulas = [choice for choice in choices if choice != "i"]
    if not formulas or not all(map(parse_formula, formulas)):
        return ()
    return tuple(f"{side[: found.start()]}{{{choice}}}{side[found.end() :]}" for choice in choices)


def without_formulas(new: str, old: str) -> tuple[str, Formulas]:
    """Return a new name with `{i}` in place of each formula, and those formulas.

    Text that the old side has too is part of a real name, and stays.
    """
    pieces = _INNERMOST_BRACES.split(new)
    plain = pieces[0]
    formulas = []
    for inside, after in zip(pieces[1::2], pieces[2::2], strict=True):
        formula = parse_formula(inside)
        if formula and str(formula) not in old:
            formulas.append((wildcard_count(plain), formula))
            inside = "i"
        plain += f"{{{inside}}}{after}"
    return plain, tuple(formulas)


def join_choices(names: Sequence[str]) -> str:
    """Return the side that stands for these names: `{q,k}.weight` for `q.weight` and `k.weight`."""
    if len(names) == 1:
        return names[0]
    # The braces hold whole words, which end at a dot or an underscore.
    before = re.sub(r"[^._]*$", "", _common_prefix(names))
    rests = [name.removeprefix(before) for name in names]
    after = re.sub(r"^[^._]*", "", _common_suffix(rests))
    choices = ",".join(rest.removesuffix(after) for rest in rests)
    return before + "{" + choices + "}" + after


def require_wildcard_counts(old_names: Sequence[str], new_names: Sequence[str], where: str) -> None:
    """Raise UsageError if a rule has too many wildcards, or more in a new name than in an old."""
    old = min(old_names, key=wildcard_count)
    new = max(new_names, key=wildcard_count)
    if wildcard_count(new) > wildcard_count(old):
        message = f"{where}: {clip(new)} has more wildcards than {clip(old)}"
        raise UsageError(message, "give both the same ones")

    for name in old_names:
        if wildcard_count(name) > MOST_WILDCARDS:
            message = f"{where}: {clip(name)} has too many wildcards"
            raise UsageError(message, f"use at most {MOST_WILDCARDS}")


def require_known_placeholders(old: str, new: str, has_steps: bool, where: str) -> None:
    """Raise UsageError if a rule's new side has a placeholder that would be written as it stands.

    The old side must have matched a tensor. Text that it holds too is thus part of a real name.
    """
    choices = _CHOICES.search(new)
    if choices and choices[0] not in old:
        if _ARITHMETIC.search(choices[1]):
            raise _unknown_placeholder(choices[0], new, where)
        if not has_steps:
            raise UsageError(
                f"{where}: {clip(choices[0], 40)} in {clip(new)} stands for several names, "
                "and the rule has no step",
                "end it in `| split` or `| copy`, or write a rule for each name",
            )

    for new_name in expand_choices(new):
        placeholders = _unfilled_placeholders(old, new_name)
        if placeholders:
            raise _unknown_placeholder(placeholders[0], new, where)


def require_wildcards_in_order(old: str, new: str, captured: Sequence[str], where: str) -> None:
    """Raise UsageError if a new name's wildcard would take the text that is meant for another."""
    given = _WILDCARD.findall(old)
    taken = _WILDCARD.findall(new)
    drops_text = "*" in given[len(taken) :]
    for old_wildcard, new_wildcard, text in zip(given, taken, captured, strict=False):
        # In `layers.{i}.* -> head.*`, the `*` would take the number, and the text would be lost.
        if old_wildcard == "{i}" and new_wildcard == "*" and drops_text:
            raise UsageError(
                f"{where}: a `*` of {clip(new)} would take the number that `{{i}}` matches in "
                f"{clip(old)}, since wildcards are filled in order",
                "give both the same ones, or write the number out",
            )
        if new_wildcard == "{i}" and "{i}" in given and not text.isdecimal():
            raise UsageError(
                f"{where}: `{{i}}` in {clip(new)} would take {clip(text, 60)!r}, which is not "
                "a number",
                "wildcards are filled in order, so give both names the same ones in one order",
            )


def _unfilled_placeholders(old: str, new: str) -> list[str]:
    """Return the pieces of a new name that were written to be filled, and won't be."""
    placeholders = []
    for braces in _BRACES.findall(new):
        is_placeholder = has_wildcard(old) or _INDEX.search(braces) or _CHOICES.search(braces)
        if is_placeholder and braces not in old:
            placeholders.append(braces)

    # `$1` and its like may be part of a name, unless a wildcard is left over for them to stand for.
    if wildcard_count(new) < wildcard_count(expand_choices(old)[0]):
        literal = _BACKREFERENCE.findall(old)
        placeholders += [text for text in _BACKREFERENCE.findall(new) if text not in literal]
    return placeholders


def _common_prefix(texts: Sequence[str]) -> str:
    prefix = texts[0]
    while not all(text.startswith(prefix) for text in texts):
        prefix = prefix[:-1]
    return prefix


def _common_suffix(texts: Sequence[str]) -> str:
    backwards = [text[::-1] for text in texts]
    return _common_prefix(backwards)[::-1]


def _unknown_placeholder(placeholder: str, side: str, where: str) -> UsageError:
    return UsageError(
        f"{where}: {clip(placeholder, 40)} in {clip(side)} is an unknown placeholder",
        "a map knows `*` for any text, `{i}` for a number, and arithmetic such as `{i-2}` on a "
        "number that the old name gives; else write each name on its own line",
    )
