"""Builds or downloads what the benchmarks read: `python benchmarks/inputs.py FOLDER`."""

import argparse
import shutil
import sys
from pathlib import Path

import gguf
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

import ckptscope

PUBLISHED = {
    "gpt2.safetensors": ("openai-community/gpt2", "model.safetensors"),
    "smollm2.safetensors": ("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"),
    "kokoro.onnx": ("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
}


def lightning_checkpoint(path):
    """GPT-2's weights with Adam's two moments, in Lightning's layout: 1.6 GB."""
    weights = load_file(path.with_name("gpt2.safetensors"))
    moments = {
        number: {"step": torch.tensor(9.0), "exp_avg": value / 10, "exp_avg_sq": value**2}
        for number, value in enumerate(weights.values())
    }
    checkpoint = {
        "epoch": 1,
        "global_step": 9,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": weights,
        "optimizer_states": [{"state": moments, "param_groups": [{"lr": 1e-4}]}],
        "hyper_parameters": argparse.Namespace(lr=1e-4),
    }
    torch.save(checkpoint, path)


def tuned_gpt2(path):
    """Every tensor differs, so that none can be passed over as equal bytes."""
    weights = load_file(path.with_name("gpt2.safetensors"))
    save_file({k: v + 1e-3 * torch.randn_like(v) for k, v in weights.items()}, path)


def gguf_with_vocabulary(path):
    """SmolLM2's shapes in Q8_0, with 49,152 tokens and their merges."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{number}" for number in range(49_152)])
    writer.add_token_types([1] * 49_152)
    writer.add_token_merges([f"tok en{number}" for number in range(48_900)])
    names, kind = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 30),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, value in load_file(path.with_name("smollm2.safetensors")).items():
        data = gguf.quantize(value.float().numpy().astype(np.float32), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def many_tensors(path):
    """A mixture of experts with tiny weights. The file's stem is their number."""
    roles = ("gate", "up", "down", "norm")
    names = (
        f"model.layers.{n // 1000}.experts.{n // 4 % 250}.{roles[n % 4]}.weight"
        for n in range(int(path.stem))
    )
    weights = {name: torch.ones(4, 4) for name in names}
    (torch.save if path.suffix == ".pt" else save_file)(weights, path)


def shards(path):
    ckptscope.convert(path.with_name("lightning.ckpt"), path, all=True, max_shard_size="210MB")


MAKERS = {
    "lightning.ckpt": lightning_checkpoint,
    "gpt2-tuned.safetensors": tuned_gpt2,
    "vocabulary.gguf": gguf_with_vocabulary,
    **{f"{n}.{kind}": many_tensors for n in (10_000, 100_000) for kind in ("safetensors", "pt")},
    "shards": shards,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, (repo, file) in PUBLISHED.items():
        if not (folder / name).exists():
            shutil.copy(hf_hub_download(repo, file), folder / name)
    for name, make in MAKERS.items():
        if not (folder / name).exists():
            make(folder / name)
