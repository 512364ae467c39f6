"""Turns a name map round, so that it leads from its new names back to its old ones."""

import re
from collections.abc import Iterator
from dataclasses import replace

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.core.steps import Step, StepKind
from ckptscope.userfiles.placeholders import (
    fill_wildcards,
    has_wildcard,
    require_known_placeholders,
    wildcard_count,
    wildcard_pattern,
)
from ckptscope.userfiles.renames import MapRule, Renames, RuleMatch

_WRITE_ANOTHER = "write a map for the way back"
_LOST_BY_STEP = {
    StepKind.COPY: "the copies need no longer be equal",
    StepKind.SQUEEZE: "it doesn't say which axes it removed",
    StepKind.RESHAPE: "it doesn't say what the shape was",
    StepKind.SLICE: "what it cut off is lost",
    StepKind.PAD: "it doesn't say what the length was",
}


class ReversedRenames(Renames):
    """The inverse of a name map.

    A name goes back by a rule that would have made it. Where several would, the one with the
    narrowest new name is taken, as `head.*` is narrower than `*`.

    Raises:
        UsageError: One of the map's rules has no inverse.
    """

    def __init__(self, forward: Renames) -> None:
        super().__init__()
        self._forward = forward
        self.rules = [_reversed_rule(rule) for rule in forward.rules]
        self._by_exact_name: dict[str, list[MapRule]] = {}
        self._by_pattern: list[tuple[re.Pattern[str], int, MapRule]] = []
        for rule in self.rules:
            for position, name in enumerate(rule.old):
                if has_wildcard(name):
                    self._by_pattern.append((wildcard_pattern(name), position, rule))
                else:
                    self._by_exact_name.setdefault(name, []).append(rule)

    def _find_rule(self, name: str) -> RuleMatch | None:
        found = list(self._matches(name))
        narrowest = [
            match
            for side, match in found
            if all(_covers(other_side, side) for other_side, _ in found)
        ]
        if len(narrowest) == 1:
            return narrowest[0]
        if not found:
            return None
        first, second = (clip(match.new_names()[0]) for _, match in found[:2])
        where = found[0][1].rule.where
        message = f"{where} can't be reversed: the map makes {name} of {first}, and of {second}"
        raise UsageError(message, _WRITE_ANOTHER)

    def _find_among(self, spellings: list[str]) -> RuleMatch | None:
        return next(filter(None, map(self._find_rule, spellings)), None)

    def _matches(self, name: str) -> Iterator[tuple[str, RuleMatch]]:
        """Yield each way in which the map makes a name, after the pattern that the name fits."""
        for rule in self._by_exact_name.get(name, ()):
            yield name, RuleMatch(rule, ())
        for pattern, position, rule in self._by_pattern:
            found = pattern.fullmatch(name)
            if found is None:
                continue
            captured = _before_arithmetic(found.groups(), rule, position)
            if captured is not None and self._leads_back(RuleMatch(rule, captured)):
                yield rule.old[position], RuleMatch(rule, captured)

    def _leads_back(self, match: RuleMatch) -> bool:
        """Return whether the map would take the old name by this rule, and not an earlier one."""
        forward = self._forward.find(fill_wildcards(match.rule.new[0], match.captured))
        return forward is not None and forward.rule.text == match.rule.new_text


def _covers(pattern: str, other: str) -> bool:
    """Return whether a pattern matches every name that another does."""
    return wildcard_pattern(pattern).fullmatch(other.replace("{i}", "0")) is not None


def _before_arithmetic(
    texts: tuple[str, ...], rule: MapRule, position: int
) -> tuple[str, ...] | None:
    """Return what the wildcards stood for in the old name; None if no number gives these."""
    captured = list(texts)
    for place, formula in rule.old_formulas[position]:
        argument = formula.argument(texts[place])
        if argument is None:
            return None
        captured[place] = argument
    return tuple(captured)


def _reversed_rule(rule: MapRule) -> MapRule:
    require_known_placeholders(rule.text, rule.new_text, bool(rule.steps), rule.where)
    if len({wildcard_count(name) for name in (*rule.old, *rule.new)}) > 1:
        raise _no_inverse(rule, "its new name lacks a wildcard of the old one")
    for formulas in rule.new_formulas:
        for _, formula in formulas:
            if not formula.has_inverse:
                raise _no_inverse(rule, f"{formula} may give one result for several numbers")
    kinds = [step.kind for step in rule.steps]
    if StepKind.SPLIT in kinds and len(rule.old) > 1 and StepKind.CONCAT not in kinds:
        raise _no_inverse(rule, "it splits several tensors")
    return replace(
        rule,
        text=rule.new_text,
        new_text=rule.text,
        old=rule.new,
        new=rule.old,
        old_formulas=rule.new_formulas,
        new_formulas=rule.old_formulas,
        steps=tuple(_reversed_step(step, rule) for step in reversed(rule.steps)),
    )


def _reversed_step(step: Step, rule: MapRule) -> Step:
    match step.kind, step.numbers:
        case StepKind.TRANSPOSE, _:
            return step
        case StepKind.PERMUTE, numbers:
            axes = [number % len(numbers) for number in numbers]
            if len(set(axes)) < len(axes):
                raise _no_inverse(rule, f"`{step}` names an axis twice")
            return step._replace(numbers=tuple(map(axes.index, range(len(axes)))))
        case StepKind.SQUEEZE, (_,):
            return step._replace(kind=StepKind.UNSQUEEZE)
        case StepKind.UNSQUEEZE, _:
            return step._replace(kind=StepKind.SQUEEZE)
        case StepKind.SPLIT, _:
            return step._replace(kind=StepKind.CONCAT)
        case StepKind.CONCAT, (axis,):  # equal parts would be a guess, and wrong for Q, K and V
            cause = f"`{step}` doesn't say how long its parts are"
            raise _no_inverse(rule, cause, f"add their lengths, as in `concat {axis} 64,16,16`")
        case StepKind.CONCAT, _:
            return step._replace(kind=StepKind.SPLIT)
    raise _no_inverse(rule, f"`{step}` has no inverse, since {_LOST_BY_STEP[step.kind]}")


def _no_inverse(rule: MapRule, cause: str, remedy: str = _WRITE_ANOTHER) -> UsageError:
    return UsageError(f"{rule.where} can't be reversed: {cause}", remedy)
