"""The rank and alpha that PEFT's config gives each module."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckptscope.model.quantization.weight import table_in
from ckptscope.model.settings.config import pattern_matches

_DEFAULTS = {"r": 8, "lora_alpha": 8}  # LoraConfig's
_PATTERN_TABLES = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
_PLAIN_NAME = re.compile(r"[\w.]+", re.ASCII)


def endings(module: str) -> list[str]:
    """Return a module's name, and what is left of it after each dot."""
    levels = module.split(".")
    return [".".join(levels[start:]) for start in range(len(levels))]


class ModuleSettings:
    """Looks up a setting for one module, as PEFT does."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._tables: dict[str, _PatternTable] = {}

    def get(self, module: str, key: str) -> object:
        """Return the value of the first pattern that matches, else the general one, else None."""
        prefix = ""
        component, _, inner = module.partition(".")
        if f"{component}.r" in self._config:  # diffusers puts a component before each key
            prefix, module = f"{component}.", inner
        if key in _PATTERN_TABLES:
            table = self._table(prefix + _PATTERN_TABLES[key])
            if (pattern := table.first_match(module)) is not None:
                return table.values[pattern]
        is_peft_config = bool(prefix) or "peft_type" in self._config
        return self._config.get(prefix + key, _DEFAULTS.get(key) if is_peft_config else None)

    def _table(self, name: str) -> "_PatternTable":
        if name not in self._tables:
            self._tables[name] = _PatternTable(table_in(self._config, name))
        return self._tables[name]


class _PatternTable:
    """Regular expressions, each of which must match an ending of a module's name.

    Most tables have a plain name for every module. Trying each on each would take quadratic time,
    so those are looked up. Their dots still match any character, as they do in PEFT.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._positions = {pattern: position for position, pattern in enumerate(values)}
        self._expressions = []
        self._dots_by_length: dict[int, set[tuple[int, ...]]] = defaultdict(set)
        for pattern in values:
            if _PLAIN_NAME.fullmatch(pattern):
                dots = tuple(at for at, character in enumerate(pattern) if character == ".")
                self._dots_by_length[len(pattern)].add(dots)
            else:
                self._expressions.append(pattern)

    def first_match(self, module: str) -> str | None:
        matches = [
            name
            for ending in endings(module)
            for dots in self._dots_by_length.get(len(ending), ())
            if (name := _with_dots(ending, dots)) in self.values
        ]
        for pattern in self._expressions:
            if pattern_matches(rf"(.*\.)?({pattern})$", module):
                matches.append(pattern)
                break
        return min(matches, key=self._positions.__getitem__, default=None)


def _with_dots(text: str, positions: tuple[int, ...]) -> str:
    characters = list(text)
    for position in positions:
        characters[position] = "."
    return "".join(characters)
