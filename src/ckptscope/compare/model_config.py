"""Gathers all that a model says of itself into one flat table, to compare with another's."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from ckptscope.core.errors import CkptscopeError
from ckptscope.layouts.companions import UNREADABLE
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.model import Model
from ckptscope.model.settings.config import from_config, with_changes
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings
from ckptscope.model.settings.tokenizer import Tokenizer

ROPE_DEFAULTS = {"rope_theta": 10_000.0, "rope_type": "default"}  # llama.cpp's
_GENERATION_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "num_beams": 1,
}
_ONLY_THE_TOKENIZERS = ("tokens", "chat_template")  # a config's own has no effect
# transformers takes these from the whole model's config, before its language model's.
_OUTERMOST_FIRST = re.compile(r"\w+_token_id|tie_word_embeddings")
# What changes from one save to the next, and changes no output.
_NOISE = re.compile(
    r"(.*\.)?(_(?!class_name).*|\w*_version|(torch_)?dtype|use_cache|gradient_checkpointing"
    r"|name_or_path|auto_map|return_dict|output_(attentions|hidden_states))"
)
# What a config and its GGUF must agree on. The converter reworks other settings, such as sizes.
_CONVERTED_AS_IT_IS = re.compile(
    r"num_(hidden_layers|attention_heads|key_value_heads|experts|experts_per_tok)|hidden_size"
    r"|(original_)?max_position_embeddings|rms_norm_eps|layer_norm_epsilon|sliding_window"
    r"|rope_(theta|local_base_freq|type|factor)|(bos|eos|pad|unk)_token_id|add_[be]os_token"
    r"|tokens|chat_template"
)

Part = TypeVar("Part")


@dataclass(frozen=True)
class ModelConfig:
    """All that a model says of itself.

    Attributes:
        settings: Those of its config, with its class's defaults; or those of its metadata.
        stated: Only those that its config states. None where that is all of them.
        tokenizer: The one in the files beside it.
        generation: Its generation config.
        unread: An error for each file that is there, and can't be read.
        component_tokenizers: Those of a pipeline, by name.
    """

    settings: Settings
    stated: Settings | None = None
    tokenizer: Tokenizer | None = None
    generation: Mapping[str, Any] = field(default_factory=dict)
    unread: Sequence[CkptscopeError] = ()
    component_tokenizers: Mapping[str, Tokenizer] = field(default_factory=dict)

    @property
    def is_gguf(self) -> bool:
        """Whether the settings come from a GGUF's metadata."""
        return ARCHITECTURE in self.settings.values

    def flattened(self, across_formats: bool) -> dict[str, Any]:
        """Return every setting that matters under one name. The language model's have no prefix.

        Args:
            across_formats: Whether one of the two models is a GGUF, and the other is not.
        """
        values = self._model_values()
        if self.tokenizer:
            for name, value in _tokenizer_values(self.tokenizer).items():
                # The converter takes the tokenizer's ids before the config's. Otherwise both count.
                if name in values and name not in _ONLY_THE_TOKENIZERS and not across_formats:
                    name = f"tokenizer.{name}"
                values[name] = value
        for component, tokenizer in self.component_tokenizers.items():
            own = _tokenizer_values(tokenizer)
            values |= {f"{component}.{name}": value for name, value in own.items()}
        if self.generation:
            generation = {**_GENERATION_DEFAULTS, **self.generation}
            values |= {f"generation_config.{name}": value for name, value in generation.items()}
        for name, value in values.items():
            if name.endswith("_id") and isinstance(value, list) and len(value) == 1:
                values[name] = value[0]

        if across_formats:
            return {name: value for name, value in values.items() if self._converts(name, value)}
        return {name: value for name, value in values.items() if not _NOISE.fullmatch(name)}

    def stated_names(self, across_formats: bool) -> list[str]:
        """Return the names of the `flattened` settings that its files state, in their order."""
        return list(replace(self, settings=self.stated or self.settings).flattened(across_formats))

    def _model_values(self) -> dict[str, Any]:
        text = self.settings.text
        values = {**_with_parts(self.settings, text, ""), **text.values}
        for name, value in self.settings.values.items():
            if _OUTERMOST_FIRST.fullmatch(name) and value is not None:
                values[name] = value
        if ARCHITECTURE in values:
            heads = {"num_key_value_heads": values.get("num_attention_heads")}
            values = ROPE_DEFAULTS | heads | values
            tokens = values.get("tokens")
            if isinstance(tokens, list):
                values["tokens"] = dict(enumerate(tokens))
        return values

    def _converts(self, name: str, value: Any) -> bool:
        """Return whether llama.cpp's converter carries a setting over as it is."""
        if not _CONVERTED_AS_IT_IS.fullmatch(name):
            return False
        text = self.settings.text
        has_one_cached_head = text.number("kv_lora_rank") or "multi_query" in text.values
        if name == "num_key_value_heads" and has_one_cached_head:
            return False
        if name == "num_hidden_layers" and text.number("num_nextn_predict_layers"):
            return False
        if name.endswith(("_id", "_token")):
            return value is not None
        return bool(value) and not isinstance(value, list)


def read_model_config(model: Model, config_changes: Mapping[str, Any] | None = None) -> ModelConfig:
    """Return a model's settings, tokenizer and generation config, and what is unreadable.

    `config_changes` are those that merging an adapter makes.
    """
    unread: list[CkptscopeError] = []

    def attempt(read: Callable[[], Part]) -> Part | None:
        try:
            return read()
        except UNREADABLE as error:
            unread.append(error)
            return None

    if model.adapter:
        attempt(model.adapter_config)
        return ModelConfig(_adapter_settings(model.adapter), unread=unread)

    config = attempt(lambda: with_changes(model.config, config_changes or {}))
    settings = model.convention.settings(model.contents, config or {}, with_tokens=True)
    if model.convention.is_converted:  # its settings hold its tokenizer
        return ModelConfig(settings)
    tokenizer = attempt(lambda: model.tokenizer)
    generation = attempt(lambda: model.generation_config)
    component_tokenizers = attempt(lambda: model.component_tokenizers)
    return ModelConfig(
        settings,
        from_config(config or {}),
        tokenizer,
        generation or {},
        unread,
        component_tokenizers or {},
    )


def _tokenizer_values(tokenizer: Tokenizer) -> dict[str, Any]:
    values: dict[str, Any] = {**tokenizer.special_ids, **tokenizer.flags}
    if tokenizer.has_vocabulary:
        values["tokens"] = tokenizer.tokens
    if tokenizer.chat_template:
        values["chat_template"] = tokenizer.chat_template
    return values


def _adapter_settings(adapter: Adapter) -> Settings:
    summary = adapter.summary
    scales = [float(f"{scale:.6g}") for scale in summary.scales]
    facts = {"method": summary.method, "lora_alpha": summary.alpha, "scales": scales}
    return from_config({name: value for name, value in facts.items() if value})


def _with_parts(settings: Settings, left_out: Settings, prefix: str) -> dict[str, Any]:
    """Return the values of these settings and of all their parts but one, under dotted names."""
    values = {}
    if settings is not left_out:
        values = {prefix + name: value for name, value in settings.values.items()}
    for key, part in settings.parts.items():
        values |= _with_parts(part, left_out, f"{prefix}{key}.")
    return values
