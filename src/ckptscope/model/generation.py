"""The settings with which a model's loader generates text, and the tokens at which it stops."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptscope.layouts.names import GENERATION_CONFIG
from ckptscope.model.model import Model
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer

_END = "eos_token_id"


class Stops(NamedTuple):
    """Where a loader ends an answer.

    Attributes:
        source: Where it takes that from, for messages.
        ids: The stop tokens.
        texts: Any texts at which it stops too.
    """

    source: str
    ids: frozenset[int]
    texts: tuple[str, ...] = ()


def stops_of(model: Model) -> Stops:
    """Return a model's stop tokens. `generate` never asks the tokenizer for one.

    Nor does it ask `config.json`, once there is a `generation_config.json`.
    """
    if isinstance(model.tokenizer, GgufTokenizer):
        return Stops("llama.cpp", frozenset(model.tokenizer.stop_ids))
    if not model.companions.has(GENERATION_CONFIG):
        return Stops("config.json", frozenset(_end_ids_in_config(model)))
    generation = model.generation_config
    stated = generation.get(_END)
    listed = stated if isinstance(stated, list) else [stated]
    ids = [
        int(own) for own in listed if type(own) is int or (type(own) is float and own.is_integer())
    ]
    return Stops(GENERATION_CONFIG, frozenset(ids), _stop_strings(generation))


def _end_ids_in_config(model: Model) -> list[int]:
    """Return the end tokens of a model's config, or else of its language model's."""
    return model.settings.ids(_END) or model.settings.text.ids(_END)


def _stop_strings(generation: Mapping[str, Any]) -> tuple[str, ...]:
    stated = generation.get("stop_strings")
    texts = stated if isinstance(stated, list) else [stated]
    return tuple(text for text in texts if text and isinstance(text, str))
