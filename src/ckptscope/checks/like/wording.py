"""Puts the differences between a release and its base into words."""

import json

from ckptscope.compare.settings.difference import Example, SettingDifference, Topic
from ckptscope.compare.settings.model_config import PROCESSORS_TEMPLATE, TOKENIZER
from ckptscope.core.documents import plain
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.rules import Failed
from ckptscope.model.name_lists import names_text

REMEDY = "make it again from the whole base; `--allow like-tensors` accepts a deliberate change"
EXPECTED = "expected-change"
HEADING = "against its base"
_LONGEST_VALUE = 60
_IN_WORDS = {
    "chat_template": "a chat template",
    TOKENIZER: "a tokenizer",
    PROCESSORS_TEMPLATE: "a chat template that its processor reads",
}
_LIMITS = {"truncation": "cuts every text at", "padding": "pads every text to"}


def lost_tensors(names: list[str]) -> Failed:
    """Return the fault that a release lacks these tensors of its base."""
    return Failed(f"the base has {names_text(names)}, and this does not", remedy=REMEDY)


def described(difference: SettingDifference) -> str:
    """Return a difference as a sentence about the release."""
    if difference.example:
        return _by_example(difference, difference.example)
    if difference.topic is Topic.TOKENS:
        return _of_tokenizer(difference)
    name, old, new = difference.name, difference.a, difference.b
    if difference.topic is Topic.SETTINGS:
        return f"{name} is {_value(old)} in the base, and {_value(new)} here"
    what = _IN_WORDS.get(name, name)
    if new is None:
        return f"the base has {what}, and this has none"
    return f"this has {what}, and the base has none"


def _by_example(difference: SettingDifference, example: Example) -> str:
    name = difference.name
    contrast = f"{example.a} in the base, and {example.b} here"
    if difference.topic is Topic.PROMPTS:
        return f"its {name} gives another prompt for {example.given}: {contrast}"
    if not name.endswith("tokens"):
        return f"its {name} differs: {example.given} gives {contrast}"
    count, *_ = difference.lines
    return f"its {name} are not the base's ({count}): {example.given} is {contrast}"


def _of_tokenizer(difference: SettingDifference) -> str:
    old, new = difference.a, difference.b
    _, _, key = difference.name.rpartition(".")  # a pipeline's has its component's name first
    if action := _LIMITS.get(key):
        in_base = f"the base's {old:,}" if old else "the base's does not"
        return f"its tokenizer.json {action} {plural(new, 'token')}, and {in_base}"
    if key == "special_tokens":
        return f"it no longer marks {some_of(old)} as special, so decoding prints them"
    return f"it has {new}, where the base has {old}"


def _value(value: object) -> str:
    if value is None:
        return "not set"
    if isinstance(value, float) and value.is_integer():  # as a GGUF has a config's whole numbers
        value = int(value)
    return clip(json.dumps(plain(value), ensure_ascii=False), _LONGEST_VALUE)
