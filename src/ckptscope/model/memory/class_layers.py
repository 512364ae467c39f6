"""Works out what each layer keeps between tokens, from a config whose class is known.

The class gives each layer's kind and settings. `architectures.toml` has the formulas for its sizes,
since those follow from a forward pass, which the tables don't cover.
"""

from typing import Any

from ckptscope.architectures.configs import Config
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.core.formatting import clip
from ckptscope.model.memory.records import (
    FULL,
    SLIDING,
    LayerCache,
    Traits,
    UnknownCacheError,
    not_understood,
    refuse_too_many_layers,
    traits_by_name,
    unknown_layer_type,
)

_CHUNKED = "chunked_attention"
# The kinds of layer that keep keys and values, each with the setting that limits its tokens.
_WINDOWS = {
    FULL: None,
    "indexed_attention": None,
    "hybrid": None,
    SLIDING: "sliding_window",
    "hybrid_sliding": "sliding_window",
    _CHUNKED: "attention_chunk_size",
}
_WITH_STATE = ("conv", "linear_attention", "hybrid", "hybrid_sliding")
_WITHOUT_CACHE = ("mlp", "moe")
_SHARES = "kv_sharing_modes[i] == 'reuse'"  # an earlier layer's keys and values
_HEAD_SIZE = "(has(config, 'head_dim') and head_dim or hidden_size // num_attention_heads)"
_LARGEST_SIZE = 1 << 40


def class_layers(config: Config) -> list[LayerCache]:
    """Return what each layer of a language model keeps in transformers.

    Raises:
        UnknownCacheError: `architectures.toml` doesn't list the model, or its config is unusual.
    """
    name = config.entry["name"]
    traits = traits_by_name("class").get(name)
    if traits is None or config.get("add_cross_attention"):
        raise not_understood(name)
    try:
        count = _size(config, "num_hidden_layers")
        refuse_too_many_layers(count)
        return [_layer(config, traits, number) for number in range(count)]
    except (NotKnownError, RefusedError) as error:
        raise UnknownCacheError(str(error)) from None


def _layer(model: Config, traits: Traits, number: int) -> LayerCache:
    config = model.of_layer(number) if _optional(model, "per_layer_config") else model
    kind = _kind(config, number)
    sharing = _optional(model, "kv_sharing_modes")
    if kind in _WITHOUT_CACHE or (sharing and _value(model, _SHARES, number)):
        return LayerCache()

    formulas: dict[str, str | None] = {}
    if kind in _WINDOWS:
        formulas["per_token"] = traits.get(
            "indexed" if kind == "indexed_attention" else "per_token"
        )
    if window := _WINDOWS.get(kind):
        formulas["window"] = window
    if kind in _WITH_STATE:
        formulas |= {size: traits.get(size) for size in ("channels", "kernel", "recurrent")}
    if not formulas or None in formulas.values():
        raise unknown_layer_type(kind)
    return LayerCache(**{size: _size(config, str(own), number) for size, own in formulas.items()})


def _kind(config: Config, number: int) -> str:
    """Return a layer's kind, as transformers' cache finds it for any model."""
    if _optional(config, "layer_types") is not None:
        return str(_value(config, "layer_types[i]", number))
    if _optional(config, "sliding_window") is not None:
        return SLIDING
    if _optional(config, "attention_chunk_size") is not None:
        return _CHUNKED
    return FULL


def _size(config: Config, formula: str, number: int = 0) -> int:
    size = _value(config, formula, number)
    if type(size) is not int or not 0 <= size < _LARGEST_SIZE:
        raise UnknownCacheError(f"its settings give {clip(repr(size), 40)} as {clip(formula, 60)}")
    return size


def _value(config: Config, formula: str, number: int) -> Any:
    return config.scope.evaluate(formula.replace("head_size", _HEAD_SIZE), {"i": number})


def _optional(config: Config, name: str) -> Any:
    """Return a setting, or None if the config has none. Raise if it can't be worked out."""
    return config.attribute(name) if config.has(name) else None
