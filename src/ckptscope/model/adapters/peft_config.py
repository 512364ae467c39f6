"""Reads PEFT's config as PEFT does: each module's rank and alpha, and options we can't follow."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ckptscope.core.formatting import clip, some_of
from ckptscope.model.quantization.statement import json_table, table_in
from ckptscope.model.settings.config import pattern_matches

_DEFAULTS = {"r": 8, "lora_alpha": 8}  # LoraConfig's
_PATTERN_TABLES = {"r": "rank_pattern", "lora_alpha": "alpha_pattern"}
_PLAIN_NAME = re.compile(r"[\w.]+", re.ASCII)
_ANCHORED_NAME = re.compile(r"\^?(?P<name>(?:[\w.]|\\\.)+)\$?", re.ASCII)  # its dots may be escaped
# With any of these a merge is more than weight + B × A.
_BEYOND_PLAIN_LORA = re.compile(
    r"layer_replication|alora_invocation_tokens"
    r"|use_(?!dora|rslora)\w+|(?!loftq|eva|corda|megatron|lora_ga|runtime)\w+_config"
)
# The values of `init_lora_weights` that leave the base as it is. Most others, as PiSSA, subtract
# the first update from it.
_PLAIN_INITIALIZATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_LARGEST_NUMBER = 1e30


def config_in_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that llama.cpp or diffusers put in a file's header, in PEFT's words."""
    if "adapter.lora.alpha" in metadata:
        return {"lora_alpha": metadata["adapter.lora.alpha"]}
    return json_table(metadata.get("lora_adapter_metadata"))


def why_not_applied(config: Mapping[str, Any]) -> str | None:
    """Describe the options with which a merge is more than adding updates, if there are any."""
    initialization = str(config.get("init_lora_weights")).lower()
    if initialization not in _PLAIN_INITIALIZATIONS:
        return (
            f"its initialization, {clip(initialization, 40)}, may have changed the base's weights"
        )
    options = [key for key, value in config.items() if value and _BEYOND_PLAIN_LORA.fullmatch(key)]
    if options:
        return f"ckptscope can't apply its {some_of(options)}"
    return None


def trained_class(config: Mapping[str, Any]) -> str | None:
    """Return the class of the model that the adapter was trained on, where PEFT recorded it."""
    if name := table_in(config, "auto_mapping").get("base_model_class"):
        return str(name)
    return None


def as_number(value: object) -> float | None:
    """Return a setting if it is a number that an update can be scaled by."""
    if isinstance(value, int | float) and abs(value) < _LARGEST_NUMBER:
        return value
    return None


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
            prefix = f"{component}."
            module = inner
        if key in _PATTERN_TABLES:
            table = self._table(prefix + _PATTERN_TABLES[key])
            if (pattern := table.first_match(module)) is not None:
                return table.values[pattern]
        default = None
        if prefix or "peft_type" in self._config:
            default = _DEFAULTS.get(key)
        return self._config.get(prefix + key, default)

    def _table(self, name: str) -> "_PatternTable":
        if name not in self._tables:
            self._tables[name] = _PatternTable(table_in(self._config, name))
        return self._tables[name]


class _PatternTable:
    """Regular expressions, each of which must match an ending of a module's name.

    Most tables have a name for every module, perhaps anchored. Trying each on each would take
    quadratic time, so those are looked up. Their dots may match any character, as they do in PEFT.
    """

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._positions = {pattern: position for position, pattern in enumerate(values)}
        self._expressions = []
        self._patterns_by_name: dict[str, list[str]] = defaultdict(list)
        self._dots_by_length: dict[int, set[tuple[int, ...]]] = defaultdict(set)
        for pattern in values:
            if found := _ANCHORED_NAME.fullmatch(pattern):
                name = found["name"].replace("\\", "")
                dots = tuple(at for at, character in enumerate(name) if character == ".")
                self._patterns_by_name[name].append(pattern)
                self._dots_by_length[len(name)].add(dots)
            else:
                self._expressions.append(pattern)

    def first_match(self, module: str) -> str | None:
        """Return the earliest of the table's patterns that matches a module, if any does."""
        named = self._patterns_named_like(module)
        matches = [pattern for pattern in named if _PLAIN_NAME.fullmatch(pattern)]
        others = sorted({*named, *self._expressions} - {*matches}, key=self._positions.__getitem__)
        for pattern in others:
            if pattern_matches(rf"(.*\.)?({pattern})$", module):
                matches.append(pattern)
                break
        return min(matches, key=self._positions.__getitem__, default=None)

    def _patterns_named_like(self, module: str) -> list[str]:
        """Return the patterns that would match a module if they had no anchors or escapes."""
        patterns: list[str] = []
        for ending in endings(module):
            for dots in self._dots_by_length.get(len(ending), ()):
                patterns += self._patterns_by_name.get(_with_dots(ending, dots), ())
        return patterns


def _with_dots(text: str, positions: tuple[int, ...]) -> str:
    characters = list(text)
    for position in positions:
        characters[position] = "."
    return "".join(characters)
