"""Applies a name map: finds the rule for a tensor's name, and makes what the rule says."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.steps import Step
from ckptscope.core.tensors import Tensor
from ckptscope.userfiles.map_steps import apply_step, parse_step
from ckptscope.userfiles.placeholders import (
    Formulas,
    UnknownVariable,
    expand_choices,
    expand_numbers,
    fill_wildcards,
    has_wildcard,
    require_known_placeholders,
    require_wildcard_counts,
    require_wildcards_in_order,
    unknown_variable,
    wildcard_count,
    wildcard_pattern,
    without_formulas,
)

STEP_SEPARATOR = re.compile(r"\s+\|\s*|\|\s+")


@dataclass(frozen=True)
class MapRule:
    """One entry of a name map. With steps, either side may be several names, as in `{q,k,v}`."""

    text: str  # the old side, as it was written
    new_text: str  # the new side, without its steps
    old: tuple[str, ...]
    new: tuple[str, ...]
    old_formulas: tuple[Formulas, ...]  # each name's arithmetic; the name has `{i}` in its place
    new_formulas: tuple[Formulas, ...]
    steps: tuple[Step, ...]
    where: str  # the file and line, for messages


@dataclass(frozen=True)
class RuleMatch:
    """A rule that a name matches, and what its wildcards stood for."""

    rule: MapRule
    captured: tuple[str, ...]

    @property
    def has_numbers(self) -> bool:
        """Whether the rule's arithmetic gives a number for each new name."""
        formulas = chain.from_iterable(self.rule.new_formulas)
        return all(formula.result(self.captured[place]) for place, formula in formulas)

    def old_names(self) -> list[str]:
        """Return the names that the rule takes. Raises as `new_names` does."""
        return self._filled(self.rule.old, self.rule.old_formulas)

    def new_names(self) -> list[str]:
        """Return the names that the rule gives. Raises UsageError where one can't be filled."""
        return self._filled(self.rule.new, self.rule.new_formulas)

    def _filled(self, names: Sequence[str], formulas: Sequence[Formulas]) -> list[str]:
        rule = self.rule
        require_known_placeholders(rule.text, rule.new_text, bool(rule.steps), rule.where)
        for new in rule.new:
            require_wildcards_in_order(rule.old[0], new, self.captured, rule.where)
        pairs = zip(names, formulas, strict=True)
        return [fill_wildcards(name, self._after_arithmetic(own)) for name, own in pairs]

    def _after_arithmetic(self, formulas: Formulas) -> list[str]:
        texts = list(self.captured)
        for place, formula in formulas:
            result = formula.result(texts[place])
            if result is None:
                name = fill_wildcards(self.rule.old[0], self.captured)
                raise UsageError(
                    f"{self.rule.where}: {formula} gives no whole number of 0 or more for "
                    f"{clip(name)}",
                    "leave that layer out with --exclude, or give it a rule before this one",
                )
            texts[place] = result
        return texts


class Link(NamedTuple):  # a tuple, since writing a map hashes one for each tensor and trial rule
    """Which tensors become which, and by what steps."""

    old: tuple[str, ...]
    new: tuple[str, ...]
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class MappedTensor:
    """A tensor that a rule with steps makes, under its new name."""

    name: str
    tensor: Tensor
    link: Link


class Renames:
    """The rules of a name map, and a record of which have matched a name.

    `*` stands for any text and `{i}` for a number, and the new name takes them in order.

    Attributes:
        rules: In the map's order.
    """

    def __init__(
        self,
        table: Mapping[str, Any] | None = None,
        where: object = "the name map",
        line_of: Callable[[str, str], int | None] = lambda old, new: None,
    ) -> None:
        """Parse a map's entries, or raise UsageError.

        Args:
            table: The new name, with any steps, of each old name. A nested table's key is a prefix.
            where: The map's file, for messages.
            line_of: Gives the line of that file on which an old name has its new one.
        """
        self.rules: list[MapRule] = []
        self._exact: dict[str, MapRule] = {}
        self._patterns: list[tuple[re.Pattern[str], MapRule]] = []
        self._variables: list[UnknownVariable] = []
        self._used: set[str] = set()
        self._is_lenient = False
        for old, new in _flattened(table or {}, where):
            place = f"at {clip(old)}"
            if line := line_of(old, new):
                place = f"line {line}"
            self._add(_parse_rule(old, new, f"{where}, {place}"))

    def __bool__(self) -> bool:
        return bool(self.rules)

    @property
    def has_steps(self) -> bool:
        """Whether any rule does more than rename."""
        return any(rule.steps for rule in self.rules)

    @property
    def unused(self) -> list[str]:
        """The old side of each rule that has matched no name so far."""
        return [rule.text for rule in self.rules if rule.text not in self._used]

    def lenient(self) -> "Renames":
        """Return the same map, but with no rule for a name that its arithmetic can't number."""
        other = copy(self)
        other._is_lenient = True
        return other

    def find(self, name: str, graph: str = "") -> RuleMatch | None:
        """Return the rule for a name: an exact one, or else the first pattern that matches.

        A tensor of an ONNX `graph` also matches as `GRAPH.NAME`.

        Raises:
            UsageError: A rule was meant for the name, and has an unknown placeholder.
        """
        for variable in self._variables:
            variable.refuse_if_meant_for(name)
        spellings = [name]
        if graph:
            spellings.append(f"{graph}.{name}")
        match = self._find_among(spellings)
        if match and self._is_lenient and not match.has_numbers:
            return None
        if match:
            self._used.add(match.rule.text)
        return match

    def apply(self, name: str, graph: str = "") -> str | None:
        """Return the new name, where a rule without steps gives one."""
        match = self.find(name, graph)
        if match is None or match.rule.steps:
            return None
        [new_name] = match.new_names()
        return new_name

    def stepped(self, tensors: Mapping[str, Tensor]) -> Iterator[MappedTensor]:
        """Yield what the rules with steps make. Raises UsageError where a step doesn't fit."""
        # The tensors that a `concat` joins all give the same match, which must run once.
        matches = dict.fromkeys(self.find(name) for name in tensors)
        for match in matches:
            if match and match.rule.steps:
                yield from _run_rule(match, tensors)

    def _add(self, rule: MapRule) -> None:
        self.rules.append(rule)
        for name in rule.old:
            if variable := unknown_variable(name, rule.new_text, rule.where):
                self._variables.append(variable)
            if has_wildcard(name):
                self._patterns.append((wildcard_pattern(name), rule))
            else:
                self._exact[name] = rule

    def _find_among(self, spellings: list[str]) -> RuleMatch | None:
        return self._find_exact(spellings) or self._find_pattern(spellings)

    def _find_exact(self, spellings: Sequence[str]) -> RuleMatch | None:
        for name in reversed(spellings):  # an entry for one graph overrides one for all
            if name in self._exact:
                return RuleMatch(self._exact[name], ())
        return None

    def _find_pattern(self, spellings: Sequence[str]) -> RuleMatch | None:
        for pattern, rule in self._patterns:
            for name in spellings:
                if match := pattern.fullmatch(name):
                    return RuleMatch(rule, match.groups())
        return None


def _flattened(
    table: Mapping[str, Any], where: object, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    """Yield each old name and its new one, with a nested table's key before its old names."""
    for old, new in table.items():
        if isinstance(new, Mapping):
            yield from _flattened(new, where, f"{prefix}{old}.")
        elif isinstance(new, str) and new.strip():
            yield prefix + old, new
        else:
            message = f"{where}: the new name of {prefix}{old} is {new!r}"
            raise UsageError(message, "make it a name in quotes")


def _parse_rule(old: str, new_with_steps: str, where: str) -> MapRule:
    new, *step_texts = STEP_SEPARATOR.split(new_with_steps)
    steps = tuple(parse_step(text, where) for text in step_texts)
    old_names: tuple[str, ...] = (old,)
    new_names: tuple[str, ...] = (new,)
    if steps:
        old_names = expand_choices(old)
        new_names = expand_choices(new)
    rule = MapRule(
        text=old,
        new_text=new,
        old=old_names,
        new=new_names,
        old_formulas=((),) * len(old_names),
        new_formulas=((),) * len(new_names),
        steps=steps,
        where=where,
    )
    if "{" in new:
        rule = _with_arithmetic(rule)
    require_wildcard_counts(rule.old, rule.new, where)
    return rule


def _with_arithmetic(rule: MapRule) -> MapRule:
    """Return a rule with the formulas taken out of its new names, if it has numbers for them."""
    names, side = rule.new, rule.new_text
    if rule.steps and (numbered := expand_numbers(side)):
        names, side = numbered, numbered[0]
    plain, formulas = zip(*(without_formulas(name, rule.text) for name in names), strict=True)
    if max(map(wildcard_count, plain)) > min(map(wildcard_count, rule.old)):
        return rule  # which is refused once it matches a name
    plain_side, _ = without_formulas(side, rule.text)
    return replace(rule, new_text=plain_side, new=plain, new_formulas=formulas)


def _run_rule(match: RuleMatch, tensors: Mapping[str, Tensor]) -> Iterator[MappedTensor]:
    rule = match.rule
    old_names = match.old_names()
    absent = [name for name in old_names if name not in tensors]
    if absent:
        message = f"{rule.where}: there is no {some_of(absent)} to go with the others"
        raise UsageError(message, "correct that name")

    parts = _run_steps(rule, old_names, tensors)
    if len(parts) != len(rule.new):
        raise UsageError(
            f"{rule.where}: its steps give {plural(len(parts), 'tensor')}, for "
            f"{plural(len(rule.new), 'name')}",
            "several old names need `concat`, and several new ones `split` or `copy`",
        )

    link = Link(tuple(old_names), tuple(match.new_names()), rule.steps)
    for name, part in zip(link.new, parts, strict=True):
        yield MappedTensor(name, part, link)


def _run_steps(rule: MapRule, names: list[str], tensors: Mapping[str, Tensor]) -> list[Tensor]:
    parts = [tensors[name] for name in names]
    for step in rule.steps:
        try:
            parts = apply_step(step, parts, len(rule.new))
        except ValueError as error:
            shapes = " and ".join(shape_text(part.value_shape) for part in parts)
            misfit = f"`{step}` doesn't fit {some_of(names)}, of shape {shapes}"
            raise UsageError(f"{rule.where}: {misfit}: {error}", "correct that step") from None
    return parts
