"""Files of a billion values: sixty matrices of 4,096 × 4,096.

The plain ones and the GGUFs repeat a small model's real weights and llama.cpp's quantization of
them. The other schemes have random codes, which cost the same to decode.
"""

from pathlib import Path

import gguf
import numpy as np
import torch
from cases import SCHEMES
from safetensors.torch import load_file, save_file

PAIR = Path(__file__).resolve().parents[1] / "fixtures/pairs/llama"
SIDE, LAYERS, GROUP = 4096, range(60), 128
# For each type, a tensor that the Q4_K_M fixture stores so.
STORED_AS = {"Q4_K": "blk.0.ffn_up.weight", "Q6_K": "output.weight"}


def matrix():
    return load_file(PAIR / "hf/model.safetensors")["model.layers.0.mlp.up_proj.weight"].tile(
        16, 16
    )


def in_each_layer(path, parts):
    save_file(
        {
            f"model.layers.{n}.mlp.up_proj.{leaf}": value.clone()
            for n in LAYERS
            for leaf, value in parts.items()
        },
        path,
    )


def plain(path):
    in_each_layer(path, {"weight": matrix().to(getattr(torch, path.stem.removeprefix("billion-")))})


def tuned(path):
    in_each_layer(path, {"weight": (matrix() + 1e-3 * torch.randn(SIDE, SIDE)).bfloat16()})


def ggml(path):
    kind = gguf.GGMLQuantizationType[path.stem.removeprefix("billion-")]
    if kind.name in STORED_AS:
        stored = next(
            t
            for t in gguf.GGUFReader(PAIR / "Q4_K_M.gguf").tensors
            if t.name == STORED_AS[kind.name]
        )
        data = np.tile(stored.data[:256], (16, 16))
    else:
        data = gguf.quantize(matrix().float().numpy(), kind)
    writer = gguf.GGUFWriter(path, "llama")
    for layer in LAYERS:
        writer.add_tensor(f"blk.{layer}.ffn_up.weight", data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def codes(*shape, dtype=torch.int32):
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(
        dtype
    )


def scheme(path):
    groups, state = (
        SIDE // GROUP,
        b'{"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": [4096, 4096]}',
    )
    by_column = {"qzeros": codes(groups, SIDE // 8), "scales": torch.rand(groups, SIDE).half()}
    parts = {
        "FP8": {
            "weight": (1000 * matrix()).to(torch.float8_e4m3fn),
            "weight_scale_inv": torch.rand(groups, groups),
        },
        "GPTQ": {
            "qweight": codes(SIDE // 8, SIDE),
            "g_idx": torch.arange(SIDE, dtype=torch.int32) // GROUP,
            **by_column,
        },
        "GPTQ-act-order": {
            "qweight": codes(SIDE // 8, SIDE),
            "g_idx": torch.randperm(SIDE, dtype=torch.int32) // GROUP,
            **by_column,
        },
        "AWQ": {"qweight": codes(SIDE, SIDE // 8), **by_column},
        "NF4": {
            "weight": codes(SIDE * SIDE // 2, 1, dtype=torch.uint8),
            "weight.absmax": torch.rand(SIDE * SIDE // 64),
            "weight.quant_map": torch.linspace(-1, 1, 16),
            "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
        },
        "compressed-tensors": {
            "weight_packed": codes(SIDE, SIDE // 8),
            "weight_scale": torch.rand(SIDE, groups).bfloat16(),
            "weight_shape": torch.tensor([SIDE, SIDE]),
        },
        "MXFP4": {
            "weight_blocks": codes(1, SIDE, SIDE // 32, 16, dtype=torch.uint8),
            "weight_scales": torch.full((1, SIDE, SIDE // 32), 120, dtype=torch.uint8),
        },
        "MLX": {
            "weight": codes(SIDE, SIDE // 8, dtype=torch.uint32),
            "scales": torch.rand(SIDE, groups).half(),
            "biases": torch.rand(SIDE, groups).half(),
        },
    }[path.name.removeprefix("billion-")]
    path.mkdir()
    in_each_layer(path / "model.safetensors", parts)
    if path.name.endswith("MLX"):
        (path / "config.json").write_text('{"quantization": {"bits": 4, "group_size": 128}}')
    if "GPTQ" in path.name:  # random zero points don't show its version
        (path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')


MAKERS = {
    **{f"billion-{dtype}.safetensors": plain for dtype in ("bfloat16", "float16", "float8_e4m3fn")},
    "billion-tuned.safetensors": tuned,
    **{f"billion-{kind}.gguf": ggml for kind in ("Q4_K", "Q6_K", "Q8_0")},
    **{f"billion-{name}": scheme for name in SCHEMES},
}
