"""Gathers all that a model says of itself, to compare with another's."""

import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from ckptscope.architectures import tables
from ckptscope.core.errors import CkptscopeError
from ckptscope.layouts.companions import UNREADABLE, Companions
from ckptscope.layouts.names import CONFIG, GENERATION_CONFIG
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.model import Model
from ckptscope.model.settings import embedders, processors
from ckptscope.model.settings.config import from_config, with_changes
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings
from ckptscope.model.tokenizer import config as tokenizer_config
from ckptscope.model.tokenizer.tokenizer import Tokenizer

TOKENIZER = "tokenizer"  # its vocabulary, in whichever files
PROCESSOR = "preprocessor_config.json"
PROCESSORS_TEMPLATE = "processor.chat_template"  # in a file that a processor reads
ROPE_TENSOR = "rope_freqs"  # a GGUF holds some kinds of RoPE scaling as a tensor
ROPE_DEFAULTS = {"rope_theta": 10_000.0, "rope_type": "default"}  # llama.cpp's
GENERATION_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "num_beams": 1,
}
# The same for rarer settings. They count only where they have another value.
_RARE_DEFAULTS = {
    **dict.fromkeys(("length_penalty", "typical_p", "encoder_repetition_penalty"), 1.0),
    **dict.fromkeys(("num_return_sequences", "num_beam_groups"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("diversity_penalty", "epsilon_cutoff", "eta_cutoff"), 0.0),
    **dict.fromkeys(("early_stopping", "output_scores", "remove_invalid_values"), False),
    "return_dict_in_generate": False,
    "return_dict": True,
    "max_length": 20,
}
_CAUSAL = "attention.causal"
IDS_IN_CONFIG = ("bos_token_id", "eos_token_id", "pad_token_id")
# transformers takes these from the whole model's config, before its language model's.
_OUTERMOST_FIRST = re.compile(r"\w+_token_id|tie_word_embeddings")
# What changes from one save to the next, and changes no output.
_NOISE = re.compile(
    r"(.*\.)?(_(?!class_name).*|\w*_version|(torch_)?dtype|use_cache|gradient_checkpointing"
    r"|name_or_path|output_(attentions|hidden_states)|unsloth_\w+"
    r"|transformers_weights)"
)
# A GGUF has these among its settings, and they are compared as a part of its tokenizer.
_OF_TOKENIZER = re.compile(r"tokens|(tokenizer\.)?chat_template.*")
# What a config and its GGUF must agree on. The converter reworks other settings, such as sizes.
_CONVERTED_AS_IT_IS = re.compile(
    r"num_(hidden_layers|attention_heads|key_value_heads|experts|experts_per_tok)|hidden_size"
    r"|(original_)?max_position_embeddings|rms_norm_eps|layer_norm_epsilon|sliding_window"
    r"|rope_(theta|local_base_freq|type|factor)|(bos|eos|pad|unk)_token_id|add_[be]os_token"
    r"|pooling|attention\.causal"
)
_OTHER_READERS = {PROCESSOR: processors.settings_in, embedders.MODULES_FILE: embedders.settings_in}

Part = TypeVar("Part")
Values = dict[str, Any]


@dataclass(frozen=True)
class ModelConfig:
    """All that a model says of itself.

    Attributes:
        settings: Those of its config, with its class's defaults; or those of its metadata.
        stated: Only those that its config states. None where that is all of them.
        files: The files that it has and a release must keep, each under its usual name.
        tokenizers: Its own under "", or a pipeline's under `NAME.`. Only those that it has.
        generation: Its generation config.
        others: The settings of its processor, and of sentence-transformers.
        unread: The error for each of `files` that is there, and can't be read.
        has_own_head: Whether it stores a head that is not tied to the embedding.
        is_adapter: Whether it is one, and so has none of a whole model's files.
    """

    settings: Settings
    stated: Settings | None = None
    files: Sequence[str] = ()
    tokenizers: Mapping[str, Tokenizer] = field(default_factory=dict)
    generation: Mapping[str, Any] = field(default_factory=dict)
    others: Mapping[str, Any] = field(default_factory=dict)
    unread: Mapping[str, CkptscopeError] = field(default_factory=dict)
    has_own_head: bool = False
    is_adapter: bool = False

    @property
    def is_gguf(self) -> bool:
        """Whether the settings come from a GGUF's metadata."""
        return ARCHITECTURE in self.settings.values

    @property
    def tokenizer(self) -> Tokenizer | None:
        """Its own tokenizer, if it has one."""
        return self.tokenizers.get("")

    def flattened(self, across_formats: bool) -> dict[str, Values]:
        """Return every setting that matters, under the file that it comes from.

        The language model's settings have no prefix.

        Args:
            across_formats: Whether one of the two models is a GGUF, and the other is not.
        """
        model = self._model_values()
        if across_formats and "ForCausalLM" in str(model.get("architectures")):
            model[_CAUSAL] = True
        by_file = {
            CONFIG: model,
            TOKENIZER: self._tokenizer_values(model, across_formats or self.is_gguf),
            GENERATION_CONFIG: self._generation_values(model),
            **self.others,
        }
        return {file: self._significant(own, across_formats) for file, own in by_file.items()}

    def stated_names(self, across_formats: bool) -> list[str]:
        """Return the names of the `flattened` settings that its files state, in their order."""
        by_file = replace(self, settings=self.stated or self.settings).flattened(across_formats)
        if GENERATION_CONFIG not in self.files:
            del by_file[GENERATION_CONFIG]
        return [name for values in by_file.values() for name in values]

    def _significant(self, values: Values, across_formats: bool) -> Values:
        values = {name: _as_one_id(name, value) for name, value in values.items()}
        if across_formats:
            return {name: value for name, value in values.items() if self._converts(name, value)}
        return {name: value for name, value in values.items() if not _is_noise(name, value)}

    def _model_values(self) -> Values:
        text = self.settings.text
        values = {**_with_parts(self.settings, text, ""), **text.values}
        for name, value in self.settings.values.items():
            if _OUTERMOST_FIRST.fullmatch(name) and value is not None:
                values[name] = value
        if isinstance(classes := values.get("auto_map"), dict):  # a save may move their files
            values["auto_map"] = sorted(classes)
        return _with_gguf_defaults(values) if self.is_gguf else values

    def _tokenizer_values(self, model: Values, as_in_gguf: bool) -> Values:
        """Return the tokenizers' settings. The converter takes those before the config's."""
        values = {}
        for prefix, tokenizer in self.tokenizers.items():
            if not tokenizer.has_vocabulary:
                continue
            for name, value in {**tokenizer.special_ids, **tokenizer.settings}.items():
                if value is None:
                    continue
                is_apart = not (prefix or as_in_gguf) and (name in IDS_IN_CONFIG or name in model)
                values[f"tokenizer.{name}" if is_apart else prefix + name] = value
        if embedders.MODULES_FILE in self.others:  # which has the length that counts
            values.pop("model_max_length", None)
        return values

    def _generation_values(self, model: Values) -> Values:
        """Return the settings of `generate`, which without a file of their own are the config's."""
        if self.is_gguf or CONFIG not in self.files:
            return {}
        keys = (*generation_keys(), *IDS_IN_CONFIG, "decoder_start_token_id")
        stated = self.generation
        if GENERATION_CONFIG not in self.files:
            stated = {key: model[key] for key in keys if key in model}
        values = {**GENERATION_DEFAULTS, **stated}
        return {f"generation_config.{name}": value for name, value in values.items()}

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
        if name.endswith(("_id", "_token", _CAUSAL)):
            return value is not None
        return bool(value) and not isinstance(value, list)


def generation_keys() -> Sequence[str]:
    """Return the settings of `generate` that older configs have, and a save moves elsewhere."""
    keys: Sequence[str] = tables.common("transformers")["dropped"]
    return keys


def read_model_config(model: Model, config_changes: Mapping[str, Any] | None = None) -> ModelConfig:
    """Return all that a model says of itself, and what of that is unreadable.

    `config_changes` are those that merging an adapter makes.
    """
    unread: dict[str, CkptscopeError] = {}

    def attempt(file: str, read: Callable[[], Part]) -> Part | None:
        try:
            return read()
        except UNREADABLE as error:
            unread[file] = error
            return None

    by_prefix = attempt(TOKENIZER, lambda: _tokenizers(model)) or {}
    if model.adapter:
        attempt("adapter_config.json", model.adapter_config)
        settings = _adapter_settings(model.adapter)
        return ModelConfig(settings, tokenizers=by_prefix, unread=unread, is_adapter=True)

    config = attempt(CONFIG, lambda: with_changes(model.config, config_changes or {})) or {}
    settings = model.convention.settings(model.contents, config, with_tokens=True)
    files = [prefix + TOKENIZER for prefix, own in by_prefix.items() if own.has_vocabulary]
    if model.convention.is_converted:
        settings = _with_rope_tensor(settings, model)
        return ModelConfig(settings, files=[CONFIG, *files], tokenizers=by_prefix, unread=unread)

    companions = attempt(CONFIG, model.companions.of_whole_model) or model.companions
    generation = attempt(GENERATION_CONFIG, lambda: model.generation_config) or {}
    others = {}
    if config:  # without one, these lookups would only cost requests to a server
        for file, read in _OTHER_READERS.items():
            if values := attempt(file, partial(read, companions)):
                others[file] = values
        files += [CONFIG, *others]
        files += attempt(TOKENIZER, lambda: list(_further_files(companions, others))) or ()
    return ModelConfig(
        settings,
        stated=from_config(config),
        files=files,
        tokenizers=by_prefix,
        generation=generation,
        others=others,
        unread=unread,
        has_own_head=model.is_head_tied is False and model.head is not None,
    )


def _further_files(companions: Companions, others: Container[str]) -> Iterator[str]:
    yield from filter(companions.has, (GENERATION_CONFIG, tokenizer_config.CONFIG))
    has_own_file = companions.has(tokenizer_config.TEMPLATE_FILE)
    if PROCESSOR in others and (has_own_file or tokenizer_config.processors_template(companions)):
        yield PROCESSORS_TEMPLATE


def _tokenizers(model: Model) -> dict[str, Tokenizer]:
    by_prefix = {"": model.tokenizer}
    by_prefix |= {f"{name}.": own for name, own in model.component_tokenizers.items()}
    return {prefix: own for prefix, own in by_prefix.items() if own.has_vocabulary or own.templates}


def _with_gguf_defaults(values: Values) -> Values:
    """Return a GGUF's settings with what llama.cpp takes for those that are absent."""
    defaults = ROPE_DEFAULTS | {"num_key_value_heads": values.get("num_attention_heads")}
    if values.get("rope_factor", values.get("rope.scale_linear")) not in (None, 0, 1):
        defaults["rope_type"] = "linear"
    return defaults | {name: values[name] for name in values if not _OF_TOKENIZER.fullmatch(name)}


def _with_rope_tensor(settings: Settings, model: Model) -> Settings:
    if not any(tensor.name.startswith("rope_f") for tensor in model.contents.tensors):
        return settings
    return settings._replace(values={**settings.values, ROPE_TENSOR: "present"})


def _is_noise(name: str, value: Any) -> bool:
    key = name.rpartition(".")[2]
    is_default = key in _RARE_DEFAULTS and value == _RARE_DEFAULTS[key]
    return is_default or _NOISE.fullmatch(name) is not None


def _as_one_id(name: str, value: Any) -> Any:
    """Return a list of one token id as that id, which means the same."""
    is_one_id = name.endswith("_id") and isinstance(value, list) and len(value) == 1
    return value[0] if is_one_id else value


def _adapter_settings(adapter: Adapter) -> Settings:
    summary = adapter.summary
    scales = [float(f"{scale:.6g}") for scale in summary.scales]
    facts = {"method": summary.method, "lora_alpha": summary.alpha, "scales": scales}
    return from_config({name: value for name, value in facts.items() if value})


def _with_parts(settings: Settings, left_out: Settings, prefix: str) -> Values:
    """Return the values of these settings and of all their parts but one, under dotted names."""
    values = {}
    if settings is not left_out:
        values = {prefix + name: value for name, value in settings.values.items()}
    for key, part in settings.parts.items():
        values |= _with_parts(part, left_out, f"{prefix}{key}.")
    return values
