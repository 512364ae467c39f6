"""The saves in fixtures/sharded, which the real libraries wrote on several processes."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

import ckptscope

SHARDED = Path(__file__).parents[1] / "fixtures" / "sharded"

# The folder of each save whose weights are known, with its layout and its number of ranks.
SAVES = {
    "zero1": ("DeepSpeed ZeRO-1", 3),
    "zero2": ("DeepSpeed ZeRO-2", 4),
    "zero2_round_robin": ("DeepSpeed ZeRO-2", 3),
    "zero3": ("DeepSpeed ZeRO-3", 3),
    "zero3_bf16": ("DeepSpeed ZeRO-3", 4),
    "dtensor": ("DTensor files", 3),
    "dtensor_hsdp": ("DTensor files", 4),
    "dtensor_tp": ("DTensor files", 4),
    "sharded_tensor": ("ShardedTensor files", 3),
    "hf_writer": ("HuggingFaceStorageWriter", 3),
    "hf_writer_tp": ("HuggingFaceStorageWriter", 4),
    "accelerate_fsdp": ("torch.distributed.checkpoint", 3),
    "titan/step-4": ("torch.distributed.checkpoint", 3),
    "megatron": ("Megatron tensor parallel", 3),
    "megatron_gated": ("Megatron tensor parallel", 4),
    "megatron_dist": ("Megatron torch_dist", 3),
    "llama2": ("tensor parallel", 3),
    "llama3": ("tensor parallel", 4),
}


def truth(name, suffix=""):
    return load_file(SHARDED / f"{name.partition('/')[0]}{suffix}.safetensors")


def copy_of(name, folder):
    return shutil.copytree(SHARDED / name, folder / "save")


def assert_bit_for_bit(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def converted(source, folder, **options):
    ckptscope.convert(source, folder / "out.safetensors", force=True, **options)
    return load_file(folder / "out.safetensors")


def fault_codes(target, **options):
    checkpoints = ckptscope.check(target, **options).checkpoints
    return {item.code for checked in checkpoints for item in checked.faults}
