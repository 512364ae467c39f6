"""What each layer of a language model keeps between tokens."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings

_MOST_LAYERS = 10_000
_WINDOW_IGNORED = ("llama", "phi3")  # by llama.cpp, whatever their metadata says


class LayerCache(NamedTuple):
    """In elements, for one sequence."""

    per_token: int = 0
    window: int | None = None  # the most tokens that it attends to
    channels: int = 0  # of its convolution
    kernel: int = 0
    recurrent: int = 0


class UnknownCacheError(Exception):
    """The settings don't say what a layer keeps, or say it in a way that we don't know."""


def layer_caches(settings: Settings) -> list[LayerCache]:
    """Raises UnknownCacheError for any architecture that isn't listed as understood."""
    text = settings.text
    name = text.model_type or settings.model_type or str(text.values.get(ARCHITECTURE, ""))
    habits = _habits().get(name)
    if (
        habits is None
        or text.values.get("add_cross_attention")
        or text.values.get("attention.causal") is False
    ):
        raise UnknownCacheError(
            f"the cache of {clip(name, 60)} is not understood"
            if name
            else "no config says what model it is"
        )
    count = _needed(text, "num_hidden_layers")
    if ARCHITECTURE in text.values:  # only a GGUF counts its prediction layers among the others
        count -= text.number("num_nextn_predict_layers") or 0
    if count > _MOST_LAYERS:
        raise UnknownCacheError(f"it states {count:,} layers")
    kept = count - (text.number("num_kv_shared_layers") or 0)
    return [_layer(text, _kind(text, habits, number), number) for number in range(kept)]


@cache
def _habits() -> dict[str, dict[str, Any]]:
    """By model type or GGUF architecture."""
    document = tomllib.loads(Path(__file__).with_name("architectures.toml").read_text("utf-8"))
    return {name: group for group in document["group"] for name in group["names"]}


def _kind(settings: Settings, habits: Mapping[str, Any], number: int) -> str:
    """In transformers' words, such as `sliding_attention`."""
    values, other = settings.values, str(habits.get("other_layers", ""))
    stated = values.get("layer_types")
    if isinstance(stated, list) and number < len(stated):
        return (
            str(stated[number])
            if stated[number] in ("full_attention", "sliding_attention")
            else other or str(stated[number])
        )
    if other:
        return "full_attention" if _attends(settings, number) else other
    if (
        not settings.number("sliding_window")
        or values.get("use_sliding_window") is False
        or values.get(ARCHITECTURE) in _WINDOW_IGNORED
    ):
        return "full_attention"
    pattern = values.get("attention.sliding_window_pattern") or values.get("sliding_window_pattern")
    if isinstance(pattern, list) and number < len(pattern):
        slides = bool(pattern[number])
    elif period := (pattern if type(pattern) is int and pattern > 0 else habits.get("full_every")):
        slides = (number + 1) % period != 0
    elif ARCHITECTURE in values:
        raise UnknownCacheError("it has a sliding window, and doesn't say which layers use it")
    else:
        slides = number >= (
            (values.get("use_sliding_window") and settings.number("max_window_layers")) or 0
        )
    return "sliding_attention" if slides else "full_attention"


def _attends(settings: Settings, number: int) -> bool:
    """In a hybrid, whether a layer is one of attention."""
    if len(by_layer := settings.ids("num_key_value_heads")) > max(1, number):
        return by_layer[number] > 0
    if period := settings.number("attn_layer_period"):
        return number % period == (settings.number("attn_layer_offset") or 0)
    if period := settings.number("full_attention_interval"):
        return (number + 1) % period == 0
    return number in settings.ids("full_attn_idxs") + settings.ids("attn_layer_indices")


def _layer(settings: Settings, kind: str, number: int) -> LayerCache:
    if kind in ("full_attention", "sliding_attention"):
        window = _needed(settings, "sliding_window") if kind == "sliding_attention" else None
        return LayerCache(_per_token(settings, number), window)
    if kind not in _STATES:
        raise UnknownCacheError(f"its layers of the type {clip(kind, 40)} are not understood")
    return _STATES[kind](settings)


def _per_token(settings: Settings, number: int) -> int:
    if rank := settings.number("kv_lora_rank"):  # latent attention
        return rank + _needed(settings, "qk_rope_head_dim", "rope.dimension_count")
    by_layer = settings.ids("num_key_value_heads")
    heads = by_layer[number] if len(by_layer) > max(1, number) else settings.kv_heads
    if heads is None or settings.head_size is None:
        raise UnknownCacheError("its settings don't give the number and size of its heads")
    if not 0 <= heads < 1 << 32:
        raise UnknownCacheError("its number of heads makes no sense")
    return heads * (settings.head_size + (settings.number("v_head_dim") or settings.head_size))


def _mamba(settings: Settings) -> LayerCache:
    """Mamba-2 also convolves its B and C, a pair for each group."""
    inner = settings.number("ssm.inner_size") or _needed(settings, "expand") * _needed(
        settings, "hidden_size"
    )
    state, groups = (
        _needed(settings, "state_size", "ssm.state_size"),
        settings.number("n_groups", "ssm.group_count") or 0,
    )
    kernel = _needed(settings, "conv_kernel", "ssm.conv_kernel")
    return LayerCache(channels=inner + 2 * groups * state, kernel=kernel, recurrent=inner * state)


def _delta_net(settings: Settings) -> LayerCache:
    if ARCHITECTURE in settings.values:  # llama.cpp describes it in Mamba's terms
        return _mamba(settings)
    key_size = _needed(settings, "linear_key_head_dim")
    keys = key_size * _needed(settings, "linear_num_key_heads")
    values = _needed(settings, "linear_num_value_heads") * _needed(
        settings, "linear_value_head_dim"
    )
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
    if (value := settings.number(*names)) is None:
        raise UnknownCacheError(f"its settings lack {names[0]}")
    return value


_STATES = {"mamba": _mamba, "delta net": _delta_net, "convolution": _convolution}
