"""A name map's rules, and what they make of a model's tensors."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.steps import Step
from ckptscope.core.tensors import Tensor
from ckptscope.userfiles.map_steps import apply_step, parse_step
from ckptscope.userfiles.placeholders import (
    expand_choices,
    fill_wildcards,
    has_wildcard,
    require_known_placeholders,
    require_wildcard_counts,
    require_wildcards_in_order,
    wildcard_pattern,
)

STEP_SEPARATOR = re.compile(r"\s+\|\s*|\|\s+")


class MapRule(NamedTuple):
    """With steps, either side may be several names, written as `{q,k,v}`."""

    text: str  # the old side, as it was written
    new_text: str  # the new side, without its steps
    old: tuple[str, ...]
    new: tuple[str, ...]
    steps: tuple[Step, ...]
    where: str


class Found(NamedTuple):
    """A rule that a name matches, and what its wildcards stood for."""

    rule: MapRule
    captured: tuple[str, ...]

    def filled(self, names: Sequence[str]) -> list[str]:
        """Return the names with their wildcards filled. Raises UsageError where one can't be."""
        rule = self.rule
        require_known_placeholders(rule.text, rule.new_text, bool(rule.steps), rule.where)
        for new in rule.new:
            require_wildcards_in_order(rule.old[0], new, self.captured, rule.where)
        return [fill_wildcards(name, self.captured) for name in names]


class Link(NamedTuple):
    """Which tensors become which, and how: a rule without wildcards."""

    old: tuple[str, ...]
    new: tuple[str, ...]
    steps: tuple[Step, ...] = ()


class Made(NamedTuple):
    """A tensor that a rule with steps gives."""

    name: str
    tensor: Tensor
    link: Link


class Renames:
    """`*` stands for any text and `{i}` for a number, and the new name takes them in order."""

    def __init__(
        self,
        table: Mapping[str, Any] | None = None,
        where: object = "the name map",
        line_of: Callable[[str, str], int | None] = lambda old, new: None,
    ) -> None:
        """`line_of` gives the line of the file on which an old name is given its new one."""
        self._rules: list[MapRule] = []
        self._exact: dict[str, MapRule] = {}
        self._patterns: list[tuple[re.Pattern[str], MapRule]] = []
        self._used: set[str] = set()
        for old, new in _flattened(table or {}, where):
            line = line_of(old, new)
            place = f"line {line}" if line else f"at {clip(old)}"
            self._add(old, new, f"{where}, {place}")

    def __bool__(self) -> bool:
        return bool(self._rules)

    def find(self, name: str, graph: str = "") -> Found | None:
        """Exact names come first. A table named after a graph applies to that graph's tensors."""
        qualified = [f"{graph}.{name}"] if graph else []
        exact = (Found(self._exact[item], ()) for item in (*qualified, name) if item in self._exact)
        matched = (
            Found(rule, found.groups())
            for pattern, rule in self._patterns
            for item in (name, *qualified)
            if (found := pattern.fullmatch(item))
        )
        result = next(chain(exact, matched), None)
        if result:
            self._used.add(result.rule.text)
        return result

    def apply(self, name: str, graph: str = "") -> str | None:
        """The new name, where a rule without steps gives one."""
        found = self.find(name, graph)
        return found.filled(found.rule.new)[0] if found and not found.rule.steps else None

    def stepped(self, tensors: Mapping[str, Tensor]) -> Iterator[Made]:
        """What the rules with steps make. Raises UsageError where one doesn't fit."""
        for found in dict.fromkeys(filter(None, map(self.find, tensors))):
            if found.rule.steps:
                yield from _made(found, tensors)

    @property
    def has_steps(self) -> bool:
        return any(rule.steps for rule in self._rules)

    @property
    def unused(self) -> list[str]:
        return [rule.text for rule in self._rules if rule.text not in self._used]

    def _add(self, old: str, value: str, where: str) -> None:
        new, *steps = STEP_SEPARATOR.split(value)
        parsed_steps = tuple(parse_step(step, where) for step in steps)
        old_names: tuple[str, ...] = (old,)
        new_names: tuple[str, ...] = (new,)
        if steps:
            old_names = expand_choices(old)
            new_names = expand_choices(new)
        require_wildcard_counts(old_names, new_names, where)
        rule = MapRule(old, new, old_names, new_names, parsed_steps, where)
        self._rules.append(rule)
        for name in rule.old:
            if has_wildcard(name):
                self._patterns.append((wildcard_pattern(name), rule))
            else:
                self._exact[name] = rule


def _made(found: Found, tensors: Mapping[str, Tensor]) -> Iterator[Made]:
    rule, sources = found.rule, found.filled(found.rule.old)
    if absent := [name for name in sources if name not in tensors]:
        raise UsageError(
            f"{rule.where}: there is no {some_of(absent)} to go with the others",
            "correct that name",
        )
    parts = [tensors[name] for name in sources]
    for step in rule.steps:
        try:
            parts = apply_step(step, parts, len(rule.new))
        except ValueError as error:
            shapes = " and ".join(shape_text(part.value_shape) for part in parts)
            message = (
                f"{rule.where}: `{step}` doesn't fit {some_of(sources)}, of shape {shapes}: {error}"
            )
            raise UsageError(message, "correct that step") from None
    if len(parts) != len(rule.new):
        message = (
            f"{rule.where}: its steps give {plural(len(parts), 'tensor')}, for "
            f"{plural(len(rule.new), 'name')}"
        )
        raise UsageError(
            message, "several old names need `concat`, and several new ones `split` or `copy`"
        )
    link = Link(tuple(sources), tuple(found.filled(rule.new)), rule.steps)
    return (Made(name, part, link) for name, part in zip(link.new, parts, strict=True))


def _flattened(
    table: Mapping[str, Any], where: object, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    for old, new in table.items():
        if isinstance(new, Mapping):
            yield from _flattened(new, where, f"{prefix}{old}.")
        elif isinstance(new, str) and new.strip():
            yield prefix + old, new
        else:
            raise UsageError(
                f"{where}: the new name of {prefix}{old} is {new!r}", "make it a name in quotes"
            )
