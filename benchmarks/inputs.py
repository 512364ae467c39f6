"""Builds or downloads what the benchmarks read: `python benchmarks/inputs.py FOLDER`."""

import argparse
import re
import shutil
import subprocess
import sys
from functools import partial
from math import isqrt
from pathlib import Path

import billion
import experts
import gguf
import numpy as np
import sharded
import torch
from cases import FRAMEWORKS, PORTS
from huggingface_hub import hf_hub_download, snapshot_download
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


def gguf_with_vocabulary(path, large_tensors=0):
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
    large = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    for number in range(large_tensors):
        writer.add_tensor(f"large.{number}.weight", large)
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


def folder_of_files(path):
    """A folder of small files. Its name ends in their number."""
    path.mkdir()
    for number in range(int(path.name.partition("-")[2])):
        save_file({"w": torch.ones(4)}, path / f"{number}.safetensors")


def many_shards(path):
    """To be replaced by `convert --force`."""
    count = int(path.name.partition("-")[2])
    save_file(
        {f"w{number}": torch.ones(4) for number in range(count)},
        source := path.with_suffix(".safetensors"),
    )
    ckptscope.convert(source, path, max_shard_size=16)


def transposed(path):
    """One tensor, of as many MiB as the name says."""
    side = 512 * isqrt(int(path.stem.partition("-")[2]))
    torch.save({"w": torch.randn(side, side).T}, path)


def smollm2_with_adapter(path):
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(path.with_name("smollm2"))
    config = peft.LoraConfig(
        r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False
    )
    peft.get_peft_model(model, config).save_pretrained(path)


def smollm2_with_added_tokens(path):
    """Saved again by transformers, so that no file of its tokenizer is the base's."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(path.with_name("smollm2"))
    model = transformers.AutoModelForCausalLM.from_pretrained(path.with_name("smollm2"))
    tokenizer.add_tokens(["<|tool|>", "<|end_tool|>"], special_tokens=True)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)


def smollm2_nf4(path):
    import transformers

    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    transformers.AutoModelForCausalLM.from_pretrained(
        path.with_name("smollm2"), quantization_config=config, device_map="cpu"
    ).save_pretrained(path)


def smollm2_fp8(path):
    """With a scale for each block of 64 × 64, as transformers stores them."""
    weights = load_file(path.with_name("smollm2.safetensors"))
    for name in [name for name in weights if "_proj" in name]:
        blocks = weights[name].float().unflatten(1, (-1, 64)).unflatten(0, (-1, 64))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scales).reshape(weights[name].shape).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales.squeeze((1, 3))
    save_file(weights, path)


def port(path):
    """A model under other names, with its matrices transposed, and beside it under its own."""
    source = load_file(path.with_name(path.name.removeprefix("port-")))
    turned = {
        name: value.T.contiguous() if "proj" in name else value for name, value in source.items()
    }
    save_file(
        {
            re.sub("[a-z]+", lambda word: word[0][::-1], name): value
            for name, value in turned.items()
        },
        path,
    )


def distinct_tensors(path):
    count = int(path.stem.partition("-")[2])
    save_file(
        {
            f"layers.{n // 2}.{('up', 'down')[n % 2]}_proj.weight": torch.randn(8, 16)
            for n in range(count)
        },
        path,
    )


def training_run(path):
    """Ten saves of GPT-2's size."""
    path.mkdir()
    weights = load_file(path.with_name("gpt2.safetensors"))
    for step in range(1, 11):
        weights = {name: value + 1e-4 * torch.randn_like(value) for name, value in weights.items()}
        save_file(weights, path / f"step-{step}.safetensors")


def saved_by(framework, path):
    subprocess.run(
        [*FRAMEWORKS, f"make_{framework.lower()}", path.name], cwd=path.parent, check=True
    )


MAKERS = {
    "lightning.ckpt": lightning_checkpoint,
    "gpt2-tuned.safetensors": tuned_gpt2,
    "vocabulary.gguf": gguf_with_vocabulary,
    "2GB.gguf": partial(gguf_with_vocabulary, large_tensors=28),
    **{f"{n}.{kind}": many_tensors for n in (10_000, 100_000) for kind in ("safetensors", "pt")},
    "shards": shards,
    **dict.fromkeys(("files-300", "files-3000"), folder_of_files),
    **dict.fromkeys(("shards-200", "shards-2000"), many_shards),
    **dict.fromkeys(("turned-256.pt", "turned-1024.pt"), transposed),
    "smollm2-lora": smollm2_with_adapter,
    "smollm2-tuned": smollm2_with_added_tokens,
    "smollm2-nf4": smollm2_nf4,
    "smollm2-fp8.safetensors": smollm2_fp8,
    **dict.fromkeys(("distinct-1000.safetensors", "distinct-10000.safetensors"), distinct_tensors),
    **{f"port-{name}.safetensors": port for name in ("smollm2", "distinct-1000", "distinct-10000")},
    "run": training_run,
    **{file: partial(saved_by, framework) for framework, (file, _) in PORTS.items()},
    **billion.MAKERS,
    **experts.MAKERS,
    **sharded.MAKERS,
}

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    for name, (repo, file) in PUBLISHED.items():
        if not (folder / name).exists():
            shutil.copy(hf_hub_download(repo, file), folder / name)
    if not (folder / "smollm2").exists():
        repo, file = PUBLISHED["smollm2.safetensors"]
        shutil.copytree(
            snapshot_download(
                repo,
                allow_patterns=[file, "config.json", "generation_config.json", "tokenizer*.json"],
            ),
            folder / "smollm2",
        )
    for name, make in MAKERS.items():
        if not (folder / name).exists():
            make(folder / name)
