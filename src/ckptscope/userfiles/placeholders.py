"""The placeholders that a name map knows, and the errors for all others."""

import re
from collections.abc import Sequence

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip

MOST_WILDCARDS = 5  # each multiplies the ways that a name can fail to match
WILDCARD = re.compile(r"(\*|\{i\})")
CHOICES = re.compile(r"\{([^{}]*,[^{}]*)\}")

_UNKNOWN = re.compile(
    r"""
      \$\{[^{}]*\} | \$\d+ | \$[a-z]\b          # a shell's, or an editor's
    | \{(?!i\})[^{}]*(?:\{i\}[^{}]*)?\}?        # any braces but those of {i}
    | (?<!\{i)\}
    | %(?:\(\w+\))?\d*[dis]\b | <[ijkn]>        # printf's, and prose's
    | \\(?:\d+|g<\w+>|[dw.]) | \(\.[*+]\)       # a regular expression's
    | \*\* | \? | \[\w-\w\]                     # a glob's
    """,
    re.VERBOSE,
)
_ARITHMETIC = re.compile(r"\bi\s*[-+*/%]\s*\d|\d\s*[-+*]\s*i\b")
_KNOWN = "a map knows `*` for any text and `{i}` for a number; else write each name on its own line"


def has_unknown_placeholder(name: str) -> bool:
    """Return whether a map would refuse this name."""
    return _UNKNOWN.search(name) is not None


def spelled_out(side: str) -> tuple[str, ...]:
    """Return a name for each choice in a side's braces, as in `{q,k,v}`."""
    found = CHOICES.search(side)
    if found is None:
        return (side,)
    return tuple(
        side[: found.start()] + choice.strip() + side[found.end() :]
        for choice in found[1].split(",")
    )


def names_of_side(side: str, has_steps: bool, where: str) -> tuple[str, ...]:
    """Return the names on one side of a rule. Raises UsageError for an unknown placeholder."""
    choices = CHOICES.search(side)
    if choices and _ARITHMETIC.search(choices[1]):
        raise _unknown_placeholder(choices[0], side, where)
    if choices and not has_steps:
        raise UsageError(
            f"{where}: {clip(choices[0], 40)} in {clip(side)} stands for several names, "
            "and the rule has no step",
            "end it in `| split`, `| concat` or `| copy`, or write a rule for each name",
        )
    names = spelled_out(side)
    for name in names:
        if unknown := _UNKNOWN.search(name):
            raise _unknown_placeholder(unknown[0], side, where)
    return names


def require_fillable(old_names: Sequence[str], new_names: Sequence[str], where: str) -> None:
    """Raise UsageError unless any one old name gives what all the rule's wildcards stand for."""
    old = old_names[0]
    given = WILDCARD.findall(old)
    if len(given) > MOST_WILDCARDS:
        raise UsageError(
            f"{where}: {clip(old)} has too many wildcards", f"use at most {MOST_WILDCARDS}"
        )
    for other in old_names[1:]:
        if WILDCARD.findall(other) != given:
            raise UsageError(
                f"{where}: {clip(old)} and {clip(other)} have different wildcards",
                "give both the same ones",
            )
    for new in new_names:
        taken = WILDCARD.findall(new)
        if len(taken) > len(given):
            raise UsageError(
                f"{where}: {clip(new)} has more wildcards than {clip(old)}",
                "give both the same ones",
            )
        # In `layers.{i}.* -> head.*`, the `*` would take the number, and the text would be lost.
        if "*" in given[len(taken) :] and ("{i}", "*") in zip(given, taken, strict=False):
            raise UsageError(
                f"{where}: a `*` of {clip(new)} would take the number that `{{i}}` matches in "
                f"{clip(old)}, since wildcards are filled in order",
                "give both the same ones, or write the number out",
            )


def require_numbers(name: str, captured: Sequence[str], where: str) -> None:
    """Raise UsageError where a name's `{i}` would take text that a `*` matched."""
    for wildcard, text in zip(WILDCARD.findall(name), captured, strict=False):
        if wildcard == "{i}" and not text.isdecimal():
            raise UsageError(
                f"{where}: `{{i}}` in {clip(name)} would take {clip(text, 60)!r}, which is no "
                "number",
                "wildcards are filled in order, so give both names the same ones in one order",
            )


def _unknown_placeholder(placeholder: str, side: str, where: str) -> UsageError:
    return UsageError(
        f"{where}: {clip(placeholder, 40)} in {clip(side)} is an unknown placeholder", _KNOWN
    )
