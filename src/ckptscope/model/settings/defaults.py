"""Gives a config's settings as its class has them: with defaults, and without stray sizes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.architectures import tables
from ckptscope.architectures.configs import Config
from ckptscope.model.classes import class_config
from ckptscope.model.settings.config import (
    PIPELINE_PART,
    SYNONYMS,
    from_config,
    names_library_class,
)
from ckptscope.model.settings.record import Settings

# A class that has such a size builds its model with it, so the tables show whether it does.
_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "intermediate_size", "vocab_size", "num_experts", "num_experts_per_tok"),
)
_SIZE_KEYS = {
    *_SIZES,
    *(synonym for name in _SIZES for synonym in SYNONYMS.get(name, ())),
    *("multi_query", "kv_lora_rank", "v_head_dim", "num_kv_shared_layers"),
}
# Every class has these, and None says only that a file doesn't record them.
_RECORDS = ("architectures", "label2id", "problem_type", "dtype", "transformers_version")
_MOST_LABELS = 100_000


def with_defaults(stated: Mapping[str, Any]) -> Settings:
    """Return a config's settings as its class has them; or as stated, if the class isn't known."""
    if names_library_class(stated) and (config := class_config(stated)):
        return _from_class(config, stated)
    settings = from_config(stated)
    if PIPELINE_PART not in settings.parts:
        return settings
    components = {key: with_defaults(stated[key]) for key in settings.parts if key != PIPELINE_PART}
    return settings._replace(parts={**settings.parts, **components})


def _from_class(config: Config, stated: Mapping[str, Any]) -> Settings:
    values = {key: _as_in_json(value) for key, value in config.values.items()}
    # The class leaves the settings of generation to `generate`, which still reads them.
    kept_as_stated = {*tables.common(config.library).get("dropped", ()), *config.unknown}
    values = {key: stated[key] for key in stated if key in kept_as_stated} | values

    for key in values.keys() & _SIZE_KEYS:
        if not _is_known_to(config, key):
            del values[key]
    for key in _RECORDS:
        if values.get(key) is None:
            values.pop(key, None)
    if values.get("id2label", {}) is None:
        labels = range(min(values["num_labels"], _MOST_LABELS))
        values["id2label"] = {str(number): f"LABEL_{number}" for number in labels}

    if config.library == "transformers" and values.get("per_layer_config"):
        values["per_layer_config"] = _real_changes(values["per_layer_config"], values)

    settings = from_config(values)
    parts = dict(settings.parts)
    for key in parts:
        if isinstance(part := config.values.get(key), Config):
            own = stated.get(key)
            parts[key] = _from_class(part, own if isinstance(own, dict) else {})
    return settings._replace(parts=parts, config=config, implied=dict(_implied(config)))


def _real_changes(by_layer: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return each layer's settings that differ from the model's, however a file spells them."""
    found = {}
    for layer, own in by_layer.items():
        if changes := {key: value for key, value in own.items() if value != values.get(key)}:
            found[str(int(layer))] = changes
    return found


def _is_known_to(config: Config, key: str) -> bool:
    """Return whether a config's class has a setting, or reads it as it builds its model."""
    entry = config.entry
    section = entry["config"]
    if any(key in fields for fields in section.get("defaults", {}).values()):
        return True
    if "blocks" not in entry:  # it is a part, and its model's rows are in another entry
        return True
    # Its checks are left out, since those that all classes share name settings that few have.
    formulas = (
        *(section.get(name) for name in ("aliases", "derived", "definitions")),
        *(entry.get(name) for name in ("properties", "blocks", "definitions")),
    )
    return key in re.findall(r"\w+", repr(formulas))


def _implied(config: Config) -> Iterator[tuple[str, Any]]:
    for name in ("vocab_size", *SYNONYMS):
        if name not in config.values and (value := config.get(name)) is not None:
            yield name, _as_in_json(value)


def _as_in_json(value: Any) -> Any:
    """Return a setting as a file would give it, so that a default equals the same value stated."""
    if isinstance(value, Config):
        value = value.values
    if isinstance(value, dict):
        return {str(key): _as_in_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_in_json(item) for item in value]
    return value
