"""Works out what each layer keeps between tokens, from stated settings alone.

That is all there is for a GGUF, and for a config whose class is not known.
"""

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
from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings

_WINDOW_IGNORED = ("llama", "phi3")  # by llama.cpp, whatever their metadata says


def stated_layers(settings: Settings) -> list[LayerCache]:
    """Return what each layer with a cache of its own keeps.

    Raises:
        UnknownCacheError: `architectures.toml` doesn't list the model, or a setting is lacking.
    """
    text = settings.text
    traits = stated_traits(settings)
    count = _needed(text, "num_hidden_layers")
    if ARCHITECTURE in text.values:  # only a GGUF counts its prediction layers among the others
        count -= text.number("num_nextn_predict_layers") or 0
    refuse_too_many_layers(count)
    count -= text.number("num_kv_shared_layers") or 0
    return [_layer(text, _layer_type(text, traits, number), number) for number in range(count)]


def stated_traits(settings: Settings) -> Traits:
    """Return what `architectures.toml` says of a model, if that is a decoder alone.

    Raises:
        UnknownCacheError: It isn't, or its stated settings would not tell its cache.
    """
    text = settings.text
    model_type = text.model_type or settings.model_type
    name = model_type or str(text.values.get(ARCHITECTURE, ""))
    if not name:
        raise UnknownCacheError("no config says what model it is")
    traits = traits_by_name("stated").get(name)
    if traits is None and traits_by_name("class").get(model_type, {}).get("is_ordinary"):
        traits = {}
    is_encoder = text.values.get("attention.causal") is False
    if traits is None or is_encoder or text.values.get("add_cross_attention"):
        raise not_understood(name)
    return traits


def _layer_type(settings: Settings, traits: Traits, number: int) -> str:
    """Return a layer's type: one of attention in transformers' words, or a hybrid's other type."""
    other_type = str(traits.get("other_layers", ""))
    stated_types = settings.values.get("layer_types")
    if isinstance(stated_types, list) and number < len(stated_types):
        stated = str(stated_types[number])
        if other_type and stated not in (FULL, SLIDING):
            return other_type
        return stated
    if other_type:
        return FULL if _attends(settings, number) else other_type
    if _has_window(settings) and _slides(settings, traits, number):
        return SLIDING
    return FULL


def _has_window(settings: Settings) -> bool:
    """Return whether a sliding window is stated, and is in use."""
    if settings.values.get("use_sliding_window") is False:
        return False
    if settings.values.get(ARCHITECTURE) in _WINDOW_IGNORED:
        return False
    return settings.number("sliding_window") is not None


def _slides(settings: Settings, traits: Traits, number: int) -> bool:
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
    if values.get("use_sliding_window"):
        return number >= (settings.number("max_window_layers") or 0)
    if ARCHITECTURE in values or not traits.get("all_slide"):
        raise UnknownCacheError("it has a sliding window, and doesn't say which layers use it")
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
    if layer_type == FULL:
        return LayerCache(_per_token(settings, number))
    if layer_type == SLIDING:
        window = _needed(settings, "sliding_window")
        return LayerCache(_per_token(settings, number), window)
    if layer_type == "mamba":
        return _mamba(settings)
    if layer_type == "delta net":
        return _delta_net(settings)
    if layer_type == "convolution":
        return _convolution(settings)
    raise unknown_layer_type(layer_type)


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
