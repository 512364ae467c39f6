"""What is timed. `ckptscope` is this checkout, `release` the last release, and `peers` peers.py."""

import os
from pathlib import Path
from typing import NamedTuple

FRAMEWORKS = [
    os.environ.get("CKPTSCOPE_FRAMEWORKS_PYTHON", "python"),
    Path(__file__).resolve().with_name("frameworks.py"),
]
# By framework, a save of 124 million parameters or so, and its loader.
PORTS = {
    "Flax": ("gpt2.msgpack", "`msgpack_restore`"),
    "Orbax": ("gpt2-orbax", "`restore`"),
    "Keras": ("dense.keras", "`load_model`"),
    "TensorFlow": ("gpt2-tensorflow", "`list_variables`"),
    "TFLite": ("dense.tflite", "`tf.lite.Interpreter`"),
}
OUTPUT, GGUF_OUTPUT = "out.safetensors", "out.gguf"
SHARDS = " ".join(f"shards/model-{n:05}-of-00009.safetensors" for n in range(1, 10))
CKPT, GGUF, SMOL = "inspect lightning.ckpt", "inspect vocabulary.gguf", "smollm2.safetensors"
MANY, BF16 = "manifest --collapse 100000", "billion-bfloat16.safetensors"
EXPERTS = "experts.safetensors"
FIVE_SAVES = " ".join(f"run/step-{step}.safetensors" for step in range(6, 11))
SCHEMES = ("FP8", "GPTQ", "GPTQ-act-order", "AWQ", "NF4", "compressed-tensors", "MXFP4", "MLX")
LINEAR = 1 / 12  # ten times the input may take twelve times as long
NO_SLOWER = 1 / 1.1  # a tenth is within the noise
NEARLY_AS_FAST = 1 / 1.5


class Case(NamedTuple):
    work: str
    ours: str
    peer_name: str
    peer: str
    goal: float | None  # the peer's time over ours


def against_release(work, arguments, goal=NO_SLOWER):
    return Case(work, arguments, "0.2.0", f"release {arguments}", goal)


def against_a_tenth(work, arguments, count):
    return Case(
        work.format(f"{count:,}"),
        arguments.format(count),
        f"ours, on {count // 10:,}",
        f"ckptscope {arguments.format(count // 10)}",
        LINEAR,
    )


LISTINGS = {
    "inspect SmolLM2": "inspect smollm2",
    "inspect a 1.6 GB `.ckpt`": CKPT,
    "inspect Kokoro, 326 MB ONNX": "inspect kokoro.onnx",
    "inspect GGUF, 49,152 tokens": GGUF,
    "collapse 100,000 tensors, safetensors": f"{MANY}.safetensors",
    "collapse 100,000 tensors, PyTorch": f"{MANY}.pt",
}
BY_CONTENT = "diff {0}.safetensors port-{0}.safetensors --write-map out.map --force"

TABLES = {
    # The table of docs/performance.md. The others are in README.md, in this folder.
    "Against other tools": [
        Case(
            "inspect a 1.6 GB `.ckpt`", CKPT, "`torch.load`", "peers torch_load lightning.ckpt", 15
        ),
        Case(
            "inspect Kokoro, 326 MB ONNX",
            "inspect kokoro.onnx",
            "`onnx.load`",
            "peers onnx_load kokoro.onnx",
            5,
        ),
        Case(
            "inspect GGUF, 49,152 tokens",
            GGUF,
            "`gguf-inspect`",
            "gguf-inspect vocabulary.gguf",
            1.2,
        ),
        Case("inspect SmolLM2", f"inspect {SMOL}", "`modelinfo`", f"modelinfo {SMOL}", 1.2),
        Case(
            "check `--quick` SmolLM2's folder",
            "check --quick smollm2",
            "transformers' load",
            "peers load_model smollm2",
            20,
        ),
        Case(
            "stats of GPT-2",
            "stats gpt2.safetensors",
            "torch loop",
            "peers stats_loop gpt2.safetensors",
            5,
        ),
        Case(
            "diff two GPT-2 files",
            "diff gpt2.safetensors gpt2-tuned.safetensors",
            "torch loop",
            "peers diff_loop gpt2.safetensors gpt2-tuned.safetensors",
            4,
        ),
        Case(
            "diff SmolLM2 and its NF4",
            "diff smollm2 smollm2-nf4",
            "bitsandbytes in a loop",
            f"peers nf4_loop {SMOL} smollm2-nf4/model.safetensors",
            2,
        ),
        Case(
            "convert the `.ckpt`",
            f"convert lightning.ckpt -o {OUTPUT}",
            "`torch.load`, `save_file`",
            f"peers load_and_save lightning.ckpt {OUTPUT}",
            3,
        ),
        Case(
            "merge a LoRA into SmolLM2",
            f"convert smollm2 --adapter smollm2-lora -o {OUTPUT}",
            "peft",
            "peers merge smollm2 smollm2-lora",
            3,
        ),
        Case(
            "consolidate ZeRO-3, 535 million parameters",
            f"convert zero-3 -o {OUTPUT}",
            "`zero_to_fp32.py`",
            "python zero-3/zero_to_fp32.py zero-3 out-fp32 --safe_serialization",
            2,
        ),
        Case(
            "hash 1.6 GB, one file",
            "hash lightning.ckpt",
            "`openssl dgst`",
            "openssl dgst -sha256 lightning.ckpt",
            1 / 1.2,
        ),
    ],
    "Listing": [
        *(against_release(work, arguments) for work, arguments in LISTINGS.items()),
        Case(
            "inspect a 1.6 GB `.ckpt`",
            CKPT,
            "with `mmap=True`",
            "peers torch_mmap lightning.ckpt",
            8,
        ),
        Case("inspect GGUF, 49,152 tokens", GGUF, "`gguf-dump`", "gguf-dump vocabulary.gguf", 12),
        Case(
            "collapse 100,000 tensors, safetensors",
            f"{MANY}.safetensors",
            "`modelinfo`",
            "modelinfo 100000.safetensors",
            1.2,
        ),
        Case(
            "collapse 100,000 tensors, PyTorch",
            f"{MANY}.pt",
            "`torch.load(mmap=True)`",
            "peers torch_mmap_safely 100000.pt",
            5,
        ),
        against_a_tenth(
            "collapse {} tensors, safetensors", "manifest --collapse {}.safetensors", 100_000
        ),
        against_a_tenth("collapse {} tensors, PyTorch", "manifest --collapse {}.pt", 100_000),
        against_a_tenth("inspect a folder of {} files", "inspect files-{}", 3000),
    ],
    "Listing other frameworks' files": [
        Case(
            f"inspect {name}",
            f"inspect {file}",
            loader,
            f"frameworks load_{name.lower()} {file}",
            5,
        )
        for name, (file, loader) in PORTS.items()
    ],
    "Whole jobs": [
        Case(
            "check GPT-2",
            "check gpt2.safetensors",
            "our `stats`",
            "ckptscope stats gpt2.safetensors",
            1,
        ),
        Case(
            "check `--quick --like` a fine-tune of SmolLM2",
            "check --quick smollm2-tuned --like smollm2",
            "transformers' load of one",
            "peers load_model smollm2",
            3,
        ),
        Case(
            "diff SmolLM2 and its FP8",
            f"diff {SMOL} smollm2-fp8.safetensors",
            "torch loop",
            f"peers fp8_loop {SMOL} smollm2-fp8.safetensors",
            2,
        ),
        Case(
            "average five saves of GPT-2",
            f"convert {FIVE_SAVES} --average -o {OUTPUT}",
            "torch loop",
            f"peers average_loop {OUTPUT} {FIVE_SAVES}",
            2,
        ),
        Case(
            "find the map to a port of SmolLM2",
            BY_CONTENT.format("smollm2"),
            "`diff` with that map",
            f"ckptscope diff {SMOL} port-{SMOL} --map out.map",
            1 / 3,
        ),
        against_a_tenth("find the map for {} tensors", BY_CONTENT.format("distinct-{0}"), 10_000),
        Case(
            "history of ten saves of GPT-2",
            "history run",
            "9 `diff`s and 10 `check`s",
            "peers save_by_save run",
            1,
        ),
        Case(
            "edit a 2 GB GGUF",
            f"edit 2GB.gguf --set general.name=Edited -o {GGUF_OUTPUT}",
            "a synced copy",
            f"peers synced_copy 2GB.gguf {GGUF_OUTPUT}",
            1 / 1.5,
        ),
        Case(
            "inspect ZeRO-3, 256 ranks",
            "inspect ranks-256",
            "ours, on 32",
            "ckptscope inspect ranks-32",
            1 / 9.6,  # eight times the ranks, as `LINEAR` has it
        ),
        Case(
            "report on SmolLM2",
            "report smollm2 -o out.html --force",
            "our `stats`",
            "ckptscope stats smollm2",
            1 / 4,
        ),
        against_a_tenth(
            "replace {} shards",
            "convert shards-{0}.safetensors -o shards-{0} --max-shard-size 16 --force",
            2000,
        ),
        Case(
            "convert a transposed 1 GiB",
            f"convert turned-1024.pt -o {OUTPUT}",
            "ours, on 256 MiB",
            f"ckptscope convert turned-256.pt -o {OUTPUT}",
            1 / 4.8,
        ),
        Case(
            "hash 1.6 GB, nine shards",
            "hash shards",
            "`openssl dgst`",
            f"openssl dgst -sha256 {SHARDS}",
            1.5,
        ),
    ],
    "Mixtures of experts": [
        against_release("stats of 100,800 small tensors", f"stats {EXPERTS}", 2.5),
        against_release("check them", f"check {EXPERTS}", 2.5),
        against_release("diff with a fine-tune", f"diff {EXPERTS} experts-tuned.safetensors", 4),
        Case(
            "diff with unrelated ones",
            f"diff {EXPERTS} experts-unrelated.safetensors",
            "ours, with a fine-tune",
            f"ckptscope diff {EXPERTS} experts-tuned.safetensors",
            NEARLY_AS_FAST,
        ),
        *(
            Case(
                f"check `--quick` 160 shards, {name}",
                f"check --quick frontier-{name}",
                "our `inspect`",
                f"ckptscope inspect frontier-{name}",
                1 / 2,
            )
            for name in ("bfloat16", "FP8")
        ),
    ],
    "A billion values": [
        Case("stats, bfloat16", f"stats {BF16}", "only reading it", f"peers read {BF16}", None),
        against_release("stats, bfloat16", f"stats {BF16}"),
        against_release("diff, bfloat16", f"diff {BF16} billion-tuned.safetensors"),
        against_release("diff, bfloat16, equal bytes", f"diff {BF16} {BF16}"),
        against_release("check, bfloat16", f"check {BF16}"),
        against_release("stats, Q4_K", "stats billion-Q4_K.gguf"),
        against_release("diff, Q4_K against bfloat16", f"diff {BF16} billion-Q4_K.gguf"),
        *(
            against_release(f"stats, {name}", f"stats billion-{name}.safetensors")
            for name in ("float16", "float8_e4m3fn")
        ),
        *(
            against_release(f"stats, {name}", f"stats billion-{name}.gguf")
            for name in ("Q8_0", "Q6_K")
        ),
        *(
            Case(
                f"stats, {name}",
                f"stats billion-{name} --dequantize",
                "ours, on bfloat16",
                f"ckptscope stats {BF16}",
                NEARLY_AS_FAST if name.startswith(("GPTQ", "AWQ")) else None,
            )
            for name in SCHEMES
        ),
        *(
            Case(
                f"check, {name}",
                f"check billion-{name}",
                "ours, on bfloat16",
                f"ckptscope check {BF16}",
                NEARLY_AS_FAST,
            )
            for name in ("GPTQ", "AWQ")
        ),
        *(
            Case(
                f"stats, {name}, two cores",
                f"stats {file} -j2",
                "two processes, half each",
                f"peers halves {file}",
                0.85,
            )
            for name, file in (("bfloat16", BF16), ("Q4_K", "billion-Q4_K.gguf"))
        ),
    ],
}
