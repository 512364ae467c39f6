"""Works out what each layer of a language model keeps between tokens."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ckptscope.core.formatting import clip
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings

_FULL = "full_attention"
_SLIDING = "sliding_attention"
_MOST_LAYERS = 10_000
_WINDOW_IGNORED = ("llama", "phi3")  # by llama.cpp, whatever their metadata says


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps for one sequence, in elements.

    Attributes:
        per_token: Its keys and values, for each token.
        window: The most tokens that it attends to, if there is a limit.
        channels: The channels of its convolution.
        kernel: The length of its convolution.
        recurrent: The size of its recurrent state.
    """

    per_token: int = 0
    window: int | None = None
    channels: int = 0
    kernel: int = 0
    recurrent: int = 0


class UnknownCacheError(Exception):
    """The settings don't say what a layer keeps, or say it in a way that we don't know."""


def layer_caches(settings: Settings) -> list[LayerCache]:
    """Return what each layer with a cache of its own keeps.

    Raises:
        UnknownCacheError: `architectures.toml` doesn't list the model, or a setting is lacking.
    """
    text = settings.text
    traits = _traits_of(settings)
    count = _needed(text, "num_hidden_layers")
    if ARCHITECTURE in text.values:  # only a GGUF counts its prediction layers among the others
        count -= text.number("num_nextn_predict_layers") or 0
    if count > _MOST_LAYERS:
        raise UnknownCacheError(f"it states {count:,} layers")
    count -= text.number("num_kv_shared_layers") or 0
    return [_layer(text, _layer_type(text, traits, number), number) for number in range(count)]


def _traits_of(settings: Settings) -> Mapping[str, Any]:
    """Return what `architectures.toml` says of a model, if that is a decoder alone."""
    text = settings.text
    name = text.model_type or settings.model_type or str(text.values.get(ARCHITECTURE, ""))
    if not name:
        raise UnknownCacheError("no config says what model it is")
    traits = _traits_by_name().get(name)
    is_encoder = text.values.get("attention.causal") is False
    if traits is None or is_encoder or text.values.get("add_cross_attention"):
        raise UnknownCacheError(f"the cache of {clip(name, 60)} is not understood")
    return traits


@cache
def _traits_by_name() -> dict[str, dict[str, Any]]:
    """Return the groups of `architectures.toml`, by model type or GGUF architecture."""
    document = tomllib.loads(Path(__file__).with_name("architectures.toml").read_text("utf-8"))
    return {name: group for group in document["group"] for name in group["names"]}


def _layer_type(settings: Settings, traits: Mapping[str, Any], number: int) -> str:
    """Return a layer's type: one of attention in transformers' words, or a hybrid's other type."""
    other_type = str(traits.get("other_layers", ""))
    stated_types = settings.values.get("layer_types")
    if isinstance(stated_types, list) and number < len(stated_types):
        stated = str(stated_types[number])
        if other_type and stated not in (_FULL, _SLIDING):
            return other_type
        return stated
    if other_type:
        return _FULL if _attends(settings, number) else other_type
    if _has_window(settings) and _slides(settings, traits, number):
        return _SLIDING
    return _FULL


def _has_window(settings: Settings) -> bool:
    """Return whether a sliding window is stated, and is in use."""
    if settings.values.get("use_sliding_window") is False:
        return False
    if settings.values.get(ARCHITECTURE) in _WINDOW_IGNORED:
        return False
    return settings.number("sliding_window") is not None


def _slides(settings: Settings, traits: Mapping[str, Any], number: int) -> bool:
    """Return whether a layer uses its model's sliding window."""
    values = settings.values
    pattern = values.get("attention.sliding_window_pattern") or values.get("sliding_window_pattern")
    if isinstance(pattern, list) and number < len(pattern):
        return bool(pattern[number])
    period: int | None = traits.get("full_every")
    if type(pattern) is int and pattern > 0:
        period = pattern
    if period:
        return (number + 1) % period != 0
    if ARCHITECTURE in values:
        raise UnknownCacheError("it has a sliding window, and doesn't say which layers use it")
    if values.get("use_sliding_window"):
        return number >= (settings.number("max_window_layers") or 0)
    return True


def _attends(settings: Settings, number: int) -> bool:
    """Return whether a hybrid's layer is one of attention."""
    heads = _own_kv_heads(settings, number)
    if heads is not None:
        return heads > 0
    if period := settings.number("attn_layer_period"):
        return number % period == (settings.number("attn_layer_offset") or 0)
    if period := settings.number("full_attention_interval"):
        return (number + 1) % period == 0
    return number in settings.ids("full_attn_idxs") + settings.ids("attn_layer_indices")


def _own_kv_heads(settings: Settings, number: int) -> int | None:
    """Return a layer's key and value heads, where the settings list those layer by layer."""
    by_layer = settings.ids("num_key_value_heads")
    if len(by_layer) > 1 and number < len(by_layer):
        return by_layer[number]
    return None


def _layer(settings: Settings, layer_type: str, number: int) -> LayerCache:
    if layer_type == _FULL:
        return LayerCache(_per_token(settings, number))
    if layer_type == _SLIDING:
        window = _needed(settings, "sliding_window")
        return LayerCache(_per_token(settings, number), window)
    if layer_type == "mamba":
        return _mamba(settings)
    if layer_type == "delta net":
        return _delta_net(settings)
    if layer_type == "convolution":
        return _convolution(settings)
    raise UnknownCacheError(f"its layers of the type {clip(layer_type, 40)} are not understood")


def _per_token(settings: Settings, number: int) -> int:
    """Return the elements that a layer of attention keeps for each token."""
    rank = settings.number("kv_lora_rank")
    if rank and _caches_latents(settings):
        return rank + _needed(settings, "qk_rope_head_dim", "rope.dimension_count")
    heads = _own_kv_heads(settings, number)
    if heads is None:
        heads = settings.kv_heads
    key_size = settings.head_size
    if heads is None or key_size is None:
        raise UnknownCacheError("its settings don't give the number and size of its heads")
    if not 0 <= heads < 1 << 32:
        raise UnknownCacheError("its number of heads makes no sense")
    value_size = settings.number("v_head_dim") or key_size
    return heads * (key_size + value_size)


def _caches_latents(settings: Settings) -> bool:
    """Return whether latent attention is cached as such, and not as whole keys and values."""
    if ARCHITECTURE not in settings.values:
        return True
    # Older conversions have `attn_kv_b` in one piece, and don't state these.
    lengths = ("attention.key_length_mla", "attention.value_length_mla")
    return all(settings.number(name) for name in lengths)


def _mamba(settings: Settings) -> LayerCache:
    inner = settings.number("ssm.inner_size")
    if inner is None:
        inner = _needed(settings, "expand") * _needed(settings, "hidden_size")
    state = _needed(settings, "state_size", "ssm.state_size")
    groups = settings.number("n_groups", "ssm.group_count") or 0
    return LayerCache(
        channels=inner + 2 * groups * state,  # Mamba-2 also convolves each group's B and C
        kernel=_needed(settings, "conv_kernel", "ssm.conv_kernel"),
        recurrent=inner * state,
    )


def _delta_net(settings: Settings) -> LayerCache:
    if ARCHITECTURE in settings.values:  # llama.cpp describes it in Mamba's terms
        return _mamba(settings)
    key_size = _needed(settings, "linear_key_head_dim")
    keys = key_size * _needed(settings, "linear_num_key_heads")
    value_heads = _needed(settings, "linear_num_value_heads")
    values = value_heads * _needed(settings, "linear_value_head_dim")
    return LayerCache(
        channels=2 * keys + values,
        kernel=_needed(settings, "linear_conv_kernel_dim"),
        recurrent=values * key_size,
    )


def _convolution(settings: Settings) -> LayerCache:
    return LayerCache(
        channels=_needed(settings, "hidden_size"),
        kernel=_needed(settings, "conv_L_cache", "shortconv.l_cache"),
    )


def _needed(settings: Settings, *names: str) -> int:
    """Return the first of these settings that is stated. Raise UnknownCacheError if none is."""
    value = settings.number(*names)
    if value is None:
        raise UnknownCacheError(f"its settings lack {names[0]}")
    return value
