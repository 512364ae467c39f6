"""Mixtures of experts, with about 100,000 tensors each."""

import json
import struct
from functools import partial
from math import ceil, prod

import torch
from safetensors.torch import load_file, save_file

ROLES = ("gate_proj", "up_proj", "down_proj")
SHARDS = 160
BLOCK = 128  # values along each axis, which share one scale
ITEM_BYTES = {"F8_E4M3": 1, "BF16": 2, "F32": 4}


def small_experts(path):
    """100,800 matrices of 16 × 32. Each file's values are drawn anew."""
    names = [
        f"model.layers.{layer}.mlp.experts.{expert}.{role}.weight"
        for layer in range(56)
        for expert in range(600)
        for role in ROLES
    ]
    save_file({name: torch.randn(16, 32).bfloat16() for name in names}, path)


def tuned_experts(path):
    weights = load_file(path.with_name("experts.safetensors"))
    save_file({name: own + torch.randn_like(own) / 50 for name, own in weights.items()}, path)


def frontier(path, layers, is_fp8):
    """A deeper DeepSeek-V3, in 160 sparse files that have only their headers."""
    from transformers import DeepseekV3Config

    config = DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", num_hidden_layers=layers
    )
    tensors = list(frontier_tensors(config))
    if is_fp8:
        tensors = list(quantized(tensors))
        config.quantization_config = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    config.save_pretrained(path)
    per_shard = ceil(len(tensors) / SHARDS)
    weight_map = {}
    for number in range(SHARDS):
        file = f"model-{number + 1:05}-of-{SHARDS:05}.safetensors"
        own = tensors[number * per_shard : (number + 1) * per_shard]
        sparse_safetensors(path / file, own)
        weight_map |= {name: file for name, _, _ in own}
    index = {"metadata": {}, "weight_map": weight_map}
    (path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def sparse_safetensors(path, tensors):
    header = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + ITEM_BYTES[dtype] * prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + end)


def frontier_tensors(config):
    """Yield the name, dtype and shape of each tensor."""
    width = config.hidden_size
    yield "model.embed_tokens.weight", "BF16", [config.vocab_size, width]
    for layer in range(config.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        yield f"{prefix}.input_layernorm.weight", "BF16", [width]
        yield f"{prefix}.post_attention_layernorm.weight", "BF16", [width]
        yield from attention(f"{prefix}.self_attn", config)
        if layer < config.first_k_dense_replace:
            yield from feed_forward(f"{prefix}.mlp", width, config.intermediate_size)
        else:
            yield from mixture(f"{prefix}.mlp", config)
    yield "model.norm.weight", "BF16", [width]
    yield "lm_head.weight", "BF16", [config.vocab_size, width]


def attention(prefix, config):
    width, heads = config.hidden_size, config.num_attention_heads
    q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
    plain, rotated, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    yield f"{prefix}.q_a_layernorm.weight", "BF16", [q_rank]
    yield f"{prefix}.kv_a_layernorm.weight", "BF16", [kv_rank]
    yield linear(f"{prefix}.q_a_proj", q_rank, width)
    yield linear(f"{prefix}.q_b_proj", heads * (plain + rotated), q_rank)
    yield linear(f"{prefix}.kv_a_proj_with_mqa", kv_rank + rotated, width)
    yield linear(f"{prefix}.kv_b_proj", heads * (plain + value), kv_rank)
    yield linear(f"{prefix}.o_proj", width, heads * value)


def mixture(prefix, config):
    width, inner = config.hidden_size, config.moe_intermediate_size
    yield f"{prefix}.gate.weight", "BF16", [config.n_routed_experts, width]
    yield f"{prefix}.gate.e_score_correction_bias", "F32", [config.n_routed_experts]
    yield from feed_forward(f"{prefix}.shared_experts", width, inner)
    for expert in range(config.n_routed_experts):
        yield from feed_forward(f"{prefix}.experts.{expert}", width, inner)


def feed_forward(prefix, width, inner):
    yield linear(f"{prefix}.gate_proj", inner, width)
    yield linear(f"{prefix}.up_proj", inner, width)
    yield linear(f"{prefix}.down_proj", width, inner)


def linear(layer, rows, columns):
    return f"{layer}.weight", "BF16", [rows, columns]


def quantized(tensors):
    for name, dtype, shape in tensors:
        if "_proj" in name:
            yield name, "F8_E4M3", shape
            yield f"{name}_scale_inv", "F32", [ceil(size / BLOCK) for size in shape]
        else:
            yield name, dtype, shape


MAKERS = {
    "experts.safetensors": small_experts,
    "experts-tuned.safetensors": tuned_experts,
    "experts-unrelated.safetensors": small_experts,
    "frontier-FP8": partial(frontier, layers=68, is_fp8=True),
    "frontier-bfloat16": partial(frontier, layers=132, is_fp8=False),
}
