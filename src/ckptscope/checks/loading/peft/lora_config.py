"""Reads `adapter_config.json` as peft does: what it refuses, and which modules it picks."""

import json
import re
from collections.abc import Mapping
from types import NoneType
from typing import Any

from ckptscope.architectures.errors import NotKnownError
from ckptscope.core.formatting import clip
from ckptscope.model.adapters.peft_config import endings
from ckptscope.model.adapters.tasks import TASKS
from ckptscope.model.adapters.token_rows import OPTION as TOKENS_OPTION
from ckptscope.model.settings.config import pattern_matches

RELEASE = "peft 0.22"
ALL_LINEAR = "all-linear"

# peft raises on a value of any other type.
_TYPES: Mapping[str, tuple[type, ...]] = {
    "r": (int,),
    "lora_alpha": (int, float),
    "lora_dropout": (int, float),
    "rank_pattern": (dict,),
    "alpha_pattern": (dict,),
}
_CHOICES: Mapping[str, tuple[object, ...]] = {
    "task_type": (None, *TASKS),
    "bias": ("none", "all", "lora_only"),
}
_PATTERNS = ("target_modules", "exclude_modules")  # where they are texts
# The types that an option's own value and its items are known to work with.
_USUAL_TYPES: Mapping[str, tuple[tuple[type, ...], tuple[type, ...]]] = {
    "target_modules": ((str, list), (str,)),
    "exclude_modules": ((str, list, NoneType), (str,)),
    "target_parameters": ((list, NoneType), (str,)),
    "modules_to_save": ((list, NoneType), (str,)),
    "layers_pattern": ((str, list, NoneType), (str,)),
    "layers_to_transform": ((int, list, NoneType), (int,)),
    "rank_pattern": ((dict,), (int,)),
    "alpha_pattern": ((dict,), (int, float)),
}
_VARIANT = re.compile(r"\w+_config|use_bdlora")
_EMPTY: Mapping[str, object] = {"loftq_config": {}}  # as peft saves it
_PLAIN_NAME = re.compile(r"[\w.-]+")
_ANY_STACK = r".*?\.[^.]*"


def refusal_of(config: Mapping[str, Any]) -> str | None:
    """Return what peft raises on in a LoRA's config, whatever the base, if anything."""
    wrong = [
        key for key, types in _TYPES.items() if not isinstance(config.get(key, types[0]()), types)
    ]
    wrong += [
        key for key, choices in _CHOICES.items() if config.get(key, choices[0]) not in choices
    ]
    if not wrong and config.get("lora_dropout", 0) > 1:
        wrong.append("lora_dropout")
    wrong += [key for key in _PATTERNS if _is_bad_pattern(config.get(key))]
    if wrong:
        return f"{wrong[0]} = {clip(json.dumps(config[wrong[0]]), 40)}"

    has_layers = config.get("layers_to_transform") is not None
    has_pattern = config.get("layers_pattern") is not None
    if isinstance(config.get("target_modules"), str) and (has_layers or has_pattern):
        return "a choice of layers, where target_modules is a pattern"
    if config.get("layers_pattern") and not has_layers:
        return "layers_pattern without layers_to_transform"
    if config.get("lora_bias") and config.get("use_dora"):
        return "lora_bias with use_dora"
    if config.get("lora_bias") and config.get("init_lora_weights", True) not in (True, False):
        return "lora_bias with this init_lora_weights"
    return None


def _is_bad_pattern(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError):
        return True
    return False


class LoraConfig:
    """The choices of a config that peft doesn't refuse.

    Its methods raise DamageError for a pattern that isn't valid.

    Attributes:
        stated: The contents of its file.
        task: None if it names none.
        targets: A pattern, or a list of the ends of names.
        parameters: The ends of the names of the parameters that get an update.
        saved: The ends of the names of the modules that are saved whole.

    Raises:
        NotKnownError: It has an option of an unusual type, or one for a variant of LoRA.
    """

    def __init__(self, stated: Mapping[str, Any]) -> None:
        if stated.get("target_modules") is None:
            raise NotKnownError("its config leaves target_modules to peft's defaults")
        for key, (types, item_types) in _USUAL_TYPES.items():
            if key in stated and not _has_types(stated[key], types, item_types):
                raise NotKnownError(f"its {key} has a type that peft may refuse")
        for key, value in stated.items():
            if _VARIANT.fullmatch(key) and value not in (None, _EMPTY.get(key)):
                raise NotKnownError(f"what peft does with its {clip(key, 40)} is not checked")
        tokens = stated.get(TOKENS_OPTION)
        has_unlike_tokens = isinstance(tokens, dict) and len(set(map(str, tokens.values()))) > 1
        if has_unlike_tokens and stated.get("ensure_weight_tying"):
            raise NotKnownError("peft may refuse to tie layers that train different tokens")
        self.stated = stated
        self.task = TASKS.get(stated.get("task_type") or "")
        self.targets: str | list[str] = stated["target_modules"]
        self.parameters = set(stated.get("target_parameters") or ())
        self.saved = {
            *(stated.get("modules_to_save") or ()),
            *(self.task.heads if self.task else ()),
        }
        if not all(map(_PLAIN_NAME.fullmatch, self.saved)):
            raise NotKnownError("its modules_to_save has a pattern, which peft reads in two ways")
        self._listed = set(_as_list(self.targets))

    @property
    def targets_all_linear(self) -> bool:
        """Whether it has peft's shorthand for every linear layer but the head."""
        return isinstance(self.targets, str) and self.targets.lower() == ALL_LINEAR

    def saves(self, module: str) -> bool:
        """Return whether a module is saved whole, by itself or within another."""
        levels = module.split(".")
        around = (".".join(levels[:count]) for count in range(1, len(levels) + 1))
        return any(self.saved.intersection(endings(own)) for own in around)

    def spares(self, module: str) -> bool:
        """Return whether a module gets no update, even if it is among the targets."""
        excluded = self.stated.get("exclude_modules") or []
        if isinstance(excluded, str):
            return _is_full_match(excluded, module) or self.saves(module)
        return any(ending in excluded for ending in endings(module)) or self.saves(module)

    def names(self, module: str) -> bool:
        """Return whether `target_modules` has a module, in a layer that the config allows."""
        if isinstance(self.targets, str):
            return _is_full_match(self.targets, module)
        if module in self._listed:
            return True
        return not self._listed.isdisjoint(endings(module)) and self._is_in_chosen_layer(module)

    def _is_in_chosen_layer(self, module: str) -> bool:
        numbers = _as_list(self.stated.get("layers_to_transform"))
        if not numbers:
            return True
        stacks = [
            rf"(?:^|.*?\.){own}" for own in _as_list(self.stated.get("layers_pattern") or None)
        ]
        for stack in stacks or [_ANY_STACK]:
            # The group is atomic, since peft takes the first number that follows such a stack.
            first_number = rf"(?>{stack}\.(?=\d+\.))"
            if pattern_matches(first_number, module):
                return pattern_matches(rf"{first_number}({'|'.join(map(str, numbers))})\.", module)
        return False


def _has_types(value: object, types: tuple[type, ...], item_types: tuple[type, ...]) -> bool:
    items: list[object] = []
    if isinstance(value, dict):
        items = list(value.values())
    elif isinstance(value, list):
        items = value
    return type(value) in types and all(type(item) in item_types for item in items)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _is_full_match(pattern: str, module: str) -> bool:
    return pattern_matches(f"(?:{pattern})$", module)
