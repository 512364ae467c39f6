"""Small random language models, and the cache that transformers allocates as it runs them."""

import copy
import dataclasses
import re
from contextlib import suppress
from importlib import import_module
from unittest.mock import patch

import torch
import transformers

TOKENS = 21  # more than any window below

_MOST_DRAWS = 60
_MOST_PARAMETERS = 5_000_000
# The values that a setting may take, by the first pattern that fits its name. Few of them are
# equal, so that a formula with the wrong setting shows.
_SIZES = {
    r".*token_(id|index)": [1],
    r"(num_hidden|num|n|decoder)_layers?|num_layers_per_stack": [6, 7],
    r".*vocab_size.*": [50],
    r"hidden_size|d_model|n_embd|word_embed_proj_dim": [48, 96],
    r".*(key_value|kv|key)_heads": [1, 2],
    r".*_heads?": [4],
    r"qk_rope_head_dim|rotary_dim": [4],
    r"v_head_dim|.*value_head_dim": [6, 10],
    r".*(head_dim|d_head)|kv_channels": [16, 32],
    r".*(window|window_size|window_size_left|attention_chunk_size|local_attention)": [8, 12],
    r".*(conv|kernel|kernel_dim|kernel_size|L_cache)": [3, 5],
    r".*(state|state_size)": [7, 9],
    r"(mamba_)?n_?groups": [1, 2],
    r".*_group|first_k_dense_replace|num_dense_layers|.*shared_experts|.*_cycles": [1],
    r".*(per_tok|per_token|top_?k|top_k_experts|moe_k)": [2],
    r".*experts": [4],
    r"num_kv_shared_layers": [0, 1],
    r"max_window_layers|attn_layer_period|.*_pattern|.*_interval": [2, 3],
    r"attn_layer_offset": [1],
    r"max_.*|n_positions": [64],
    r".*(_size|_dim|_rank|_inner|dff|_size_mlp|_size_per_layer_input)": [24, 40],
}
_LEFT_ALONE = re.compile(
    r"use_cache|is_.*|add_cross_attention|output_.*|return_dict|use_\w*kernels"
)


def _sections(*sizes):
    return {"rope_parameters": {"rope_theta": 1e4, "mrope_section": list(sizes)}}


_MAMBA_2 = {"hidden_size": 48, "mamba_n_heads": 6, "mamba_d_head": 16}
_ONE_HEAD_SIZE = {"hidden_size": 96, "head_dim": 24}
# What a type needs of its settings, beyond what a few draws hit on.
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_TOWER |= {"num_attention_heads": 2}
_FIXED = {
    "axk2": {"n_group": 1, "topk_group": 1},
    "chameleon": {
        "vocabulary_map": {"<image>": 1},
        "vq_config": {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 8},
    },
    "cosmos3_edge_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "dbrx": {
        "d_model": 48,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 2},
    },
    "deepseek_ocr2_text": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]},
    "longcat_flash": {"head_dim": 4},
    "zamba2": {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "mamba"]},
    "evolla": {"protein_encoder_config": _TOWER, "resampler_depth": 1, "resampler_dim_head": 4},
    "git": {"vision_config": _TOWER},
    "helium": _ONE_HEAD_SIZE,
    "phi4_multimodal": {
        "vision_config": _TOWER,
        "audio_config": _TOWER
        | {"num_blocks": 1, "nemo_conv_channels": 16}
        | {"ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16},
    },
    "step3p5": {
        "num_sliding_attention_heads": 8,
        "per_layer_config": {"1": {"num_attention_heads": 8}},
    },
    "bamba": _MAMBA_2 | {"attn_layer_indices": [1, 4]},
    "falcon_h1": _MAMBA_2 | {"mamba_n_heads": 4, "mamba_d_ssm": 64},
    "granitemoehybrid": _MAMBA_2
    | {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "mamba2": {"hidden_size": 48, "num_heads": 6, "head_dim": 16},
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]]},
    "lfm2": {"full_attn_idxs": [1, 4]},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "mllama_text_model": {"cross_attention_layers": [1, 4]},
    "qwen2_vl_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "qwen2_5_vl_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "qwen2_5_omni_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "glm4v_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "glm_ocr_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "glm4v_moe_text": _ONE_HEAD_SIZE | _sections(2, 2, 2),
    "paddleocr_vl_text": _ONE_HEAD_SIZE | _sections(4, 4, 4),
    "ernie4_5_vl_moe_text": _ONE_HEAD_SIZE | _sections(4, 4, 4) | {"moe_intermediate_size": [8, 8]},
}


@patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some modules seek kernels on import
def measured(model_type, random):
    """Return a random config that transformers can run, and the bytes of its bfloat16 cache."""
    for _ in range(_MOST_DRAWS - 1):
        stated = _drawn(model_type, random)
        with suppress(Exception):  # most classes refuse some mixtures of settings
            return stated, _allocated(stated)
    stated = _drawn(model_type, random)
    return stated, _allocated(stated)


def _drawn(model_type, random):
    """Return a config with small sizes, and with some of its flags changed."""
    stated = {"model_type": model_type}
    for field in dataclasses.fields(transformers.CONFIG_MAPPING[model_type]):
        name, default = field.name, field.default
        patterns = (sizes for pattern, sizes in _SIZES.items() if re.fullmatch(pattern, name))
        sizes = next(patterns, None)
        is_optional_size = default is None and re.search(r"\bint\b(?!\])", str(field.type))
        if _LEFT_ALONE.fullmatch(name) or name == "chunk_size_feed_forward":
            continue
        if type(default) is bool and random.random() < 0.3:
            stated[name] = not default
        elif sizes and (type(default) is int or (is_optional_size and random.random() < 0.5)):
            stated[name] = random.choice(sizes)
    # A class that lacks these may still read them.
    for name, value in {"head_dim": 16, "num_key_value_heads": 2, "sliding_window": 12}.items():
        if name not in stated and random.random() < 0.2:
            stated[name] = value
    if "kv_lora_rank" in stated:  # latent attention has no groups of heads
        stated["num_key_value_heads"] = stated["num_attention_heads"]
    return stated | _FIXED.get(model_type, {})


def _allocated(stated):
    """Return the bytes behind the cache, once the last of `TOKENS` tokens was generated."""
    config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(stated))
    cls = _base_class(stated["model_type"])
    with torch.device("meta"):
        assert cls(config).num_parameters() < _MOST_PARAMETERS
    model = cls._from_config(config, dtype=torch.bfloat16).eval()
    tokens = torch.arange(2, TOKENS + 2)[None]
    with torch.no_grad():
        cache = model(input_ids=tokens[:, :-1], use_cache=True).cache
        cache = model(input_ids=tokens[:, -1:], use_cache=True, cache=cache).cache
    storages = (tensor.untyped_storage() for tensor in _floats_in(vars(cache)))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _base_class(model_type):
    """Return the class of a type's model without a head. No Auto class has some of them."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    if config_class in transformers.MODEL_MAPPING:
        return transformers.MODEL_MAPPING[config_class]
    module = import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    return next(
        cls
        for name, cls in vars(module).items()
        if re.fullmatch(r"\w+(?<!PreTrained)(?<!Pretrained)Model", name)
        and getattr(cls, "config_class", None) is config_class
    )


def _floats_in(value):
    if torch.is_tensor(value):
        yield from [value] if value.is_floating_point() else []
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _floats_in(item)
    elif isinstance(value, dict):
        yield from _floats_in(list(value.values()))
    elif "Layer" in type(value).__name__:
        yield from _floats_in(vars(value))
