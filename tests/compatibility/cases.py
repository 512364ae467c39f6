"""The command lines that are pinned, by topic. Each topic has a file in `recorded/`.

A case runs in the folder that samples.py lays out, and writes only under `out/`. Commands before
an `&&` prepare for the last one.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """A command line, and how much of its JSON is recorded."""

    line: str
    only: tuple[str, ...]  # the JSON fields that the case is about; none means all documented ones


def cases(*lines, only=""):
    """Return a case for each line, all about the same space-separated fields."""
    return [Case(line, tuple(only.split())) for line in lines]


def in_checkpoints(fields):
    return " ".join(f"checkpoints.{field}" for field in fields.split())


OLD = "stored/81f4cb6"
NEW = "stored/f9ee79e"

# One of each family. The bytes that they decode to are pinned.
SCHEMES = [
    "awq", "bitsandbytes-int8", "bitsandbytes-nested", "bitsandbytes-nf4", "compressed-int4",
    "fp8-blocks", "fp8-comfyui", "gptq-4", "gptq-reordered", "int8-channels", "mlx-4",
    "mxfp4-gpt-oss", "nvfp4",
]  # fmt: skip
ARCHITECTURES = ["bloom", "gemma2", "gemma3", "gpt2", "lfm2", "llama", "mamba", "mamba2", "mixtral"]

MERGE = "convert tuning/base --adapter tuning/lora -o out/"
WRITE_MAP = "diff model.safetensors port.safetensors --write-map out/port.map"
VERIFY_RUN = (
    "verify-run --output-dir speech --run-log speech/run.log --runtime-bin llm/config.json"
    " --model-dir . --model-revision abc --input-image llm.gguf --input-audio voice.ckpt"
    " --merged-wav out/reply.wav --report out/report.json"
)
STORED_RUN = f"{VERIFY_RUN} --preset {OLD}/run-preset.toml"

PAIRING = "verdict only_in_a only_in_b pairs.a pairs.b pairs.status pairs.transforms"
VERDICTS = in_checkpoints("path verdict findings")

CASES = {
    "inspect": [
        *cases(
            "inspect finetuned.ckpt --include 'head.*'",
            "inspect model.onnx --include '*mlp.0.weight'",
            "inspect llm.gguf --include '*ffn_up*'",
            "inspect absent.pt",
        ),
        *cases(
            "llm.gguf",
            "inspect finetuned.ckpt --all",
            "inspect finetuned.ckpt --state-key optimizer_states.0.state",
            "inspect model.safetensors --exclude '*.bias'",
            "inspect tied.pt",
            "inspect pairs/llama/split",
            "inspect pairs/mixtral/hf",
            "inspect pairs/mixtral/hf --markdown",
            "inspect broken",
            only=in_checkpoints("path format files state_key totals bits_per_weight")
            + " total_bytes",
        ),
        *cases(
            "inspect tuning/base --context 4096 --memory 400KiB",
            "inspect tuning/base --context 64 --batch 2 --runtime llama.cpp --cache-dtype q8_0",
            "inspect pairs/mixtral/BF16.gguf --context 128",
            "inspect model.safetensors --context 128",
            only=in_checkpoints("architecture model memory"),
        ),
        *cases(
            "inspect voice.ckpt",
            "inspect --checkpoint voice.ckpt",
            "inspect model.safetensors --diagnose voice",
            only="checkpoints.diagnostics",
        ),
    ],
    "manifest": [
        *cases(
            "manifest tied.pt",
            "manifest model.onnx --ops --include '*.0.mlp.0.weight'",
            "manifest llm --collapse --include '*.{0..1}.self_attn.{q,k}_proj.weight'",
            "manifest tied.pt --csv",
            "manifest llm.gguf --csv --collapse",
            "manifest model.onnx --csv --include 'head.*'",
        ),
        *cases(
            "manifest blocks.safetensors --sort name",
            "manifest blocks.safetensors --sort size",
            "manifest tied.pt --all",
            only="checkpoints.tensors.name",
        ),
        *cases(
            "manifest broken/cut.pt --include 'head.*'",
            only=in_checkpoints("tensors.name tensors.complete"),
        ),
        *cases(
            "manifest llm voice.ckpt",
            "manifest llm --expect conds.pt",
            "manifest llm absent.pt",
            only="totals failures checkpoints.path",
        ),
    ],
    "tree": [
        *cases("tree tied.pt", "browse stored-once.safetensors --against tied.pt"),
        *cases(
            "tree finetuned.ckpt --node backbone --collapse --depth 2",
            "tree llm.gguf --depth 1 --shape --full-name --number",
            "tree llm --node absent --trust-config",
            only="tree",
        ),
    ],
    "meta": cases(
        "meta llm",
        "meta llm.gguf",
        "meta llm.gguf tokenizer.chat_template",
        "meta finetuned.ckpt hyper_parameters",
        "meta finetuned.ckpt hyper_parameters.lr",
        "meta finetuned.ckpt absent",
    ),
    "values": [
        *cases(
            "show model.safetensors head.weight --slice 0:2,:4",
            "show model.onnx head.weight --slice 0:2,:4",
            "show llm.gguf token_embd.weight",
            "show llm absent",
            "stats tied.pt --include fc.weight --histogram",
        ),
        *cases(
            "stats broken/nan.safetensors --include '*.3.mlp.2.weight' --jobs 1",
            "stats finetuned.ckpt --all --include '*.0.exp_avg_sq' -j 2",
            "stats pairs/llama/Q4_K_M.gguf --include 'blk.0.ffn_*'",
            only=in_checkpoints("tensors.name tensors.stats"),
        ),
        *cases(
            "stats llm.gguf --collapse --histogram --include '*ffn_up*'", only="checkpoints.groups"
        ),
    ],
    "check": [
        *cases("check tuning/base", "check absent.pt"),
        *cases(
            "check model.safetensors",
            "check finetuned.ckpt",
            "check model.onnx",
            "check llm.gguf",
            "check broken/nan.safetensors",
            "check broken/nan.safetensors --quick",
            "check broken/nan.safetensors --include 'head.*'",
            "check broken/nan.safetensors --markdown",
            "check faulty/pointer.safetensors",
            "check faulty/page.safetensors",
            "check faulty/words.pt",
            "check faulty/trailing.safetensors",
            "check faulty/misnamed.gguf",
            "check faulty/unsafe.pt",
            "check faulty/shards",
            "check faulty/zeros.safetensors",
            "check faulty/zeros.safetensors --strict",
            "check faulty/wrapped.safetensors",
            "check faulty/deeper",
            "check faulty/unscaled",
            only=VERDICTS,
        ),
        *cases(
            "check broken llm",
            "check broken llm --verbose",
            "check llm voice.ckpt -v",
            only=in_checkpoints("path verdict findings.code findings.severity"),
        ),
    ],
    "history": [
        *cases("history run", "history run/step-20.pt absent.pt"),
        *cases(
            "history run --quick",
            "history run/step-20.pt run/step-40.pt",
            "history run --markdown",
            only="last_good last_resumable first_bad checkpoints.verdict checkpoints.drift",
        ),
    ],
    "report": cases(
        "report finetuned.ckpt --against model.safetensors -o out/change.html",
        "report broken/nan.safetensors --output out/page.html",
        "report broken/nan.safetensors -o out/page.html --quick",
        "report tuning/base -o out/page.html && report tuning/base -o out/page.html",
        "report tuning/base -o out/page.html && report tuning/base -o out/page.html --force",
    ),
    "diff": [
        *cases(
            "diff model.safetensors finetuned.ckpt --include 'head.*' --include '*.embed.*'",
            "diff model.safetensors broken/nan.safetensors --include '*.3.mlp.2.weight'",
            "diff model.safetensors model.onnx --include 'head.*'",
            "diff tuning/base pairs/llama/hf --structure --include lm_head.weight",
            "diff tied.pt stored-once.safetensors",
            "diff model.safetensors broken/cut.pt",
        ),
        *cases(
            "diff tied.pt tied.pt --state-key-a state_dict --state-key-b ema_state_dict",
            "diff tied.pt twins-a.safetensors",
            only=PAIRING,
        ),
        *cases(
            "diff model.safetensors model.safetensors",
            "diff model.safetensors finetuned.ckpt",
            "diff model.safetensors finetuned.ckpt --markdown",
            "diff model.safetensors finetuned.ckpt --structure",
            "diff model.safetensors finetuned.ckpt --expect-same '*.embed.*'",
            "diff model.safetensors finetuned.ckpt --expect-same 'head.*'",
            "diff model.safetensors model.onnx",
            "diff model.safetensors model.onnx --strict",
            "diff pairs/llama/Q4_K_M.gguf pairs/llama/split",
            only="verdict values_compared expect_same",
        ),
        *cases(
            "diff tuning/base faulty/deeper",
            "diff tuning/base faulty/deeper --expect-same-settings",
            only="verdict settings settings_compared settings_not_compared",
        ),
    ],
    "convert": [
        *cases(
            "convert tied.pt -o out/a.safetensors --dtype bf16 --strip-prefix lm_",
            "convert tied.pt -o out/a.npy --include fc.weight",
            "convert tied.pt -o out/a.safetensors --dry-run --state-key ema_state_dict",
            "convert broken/cut.pt -o out/a.safetensors",
        ),
        *cases(
            "convert finetuned.ckpt -o out/a.safetensors --dtype bf16 --strip-prefix backbone.",
            "convert finetuned.ckpt --output out/a.safetensors --all",
            "convert model.onnx -o out/a.safetensors --strict",
            "convert model.onnx -o out/a.safetensors --layout stored",
            "convert llm.gguf -o out/ --max-shard-size 50KB",
            "convert llm -o out/a.npz",
            "convert tuning/base -o out/ --dtype float32",
            "convert llm --output-dir out",
            "convert llm -o out/a.safetensors && convert tied.pt -o out/a.safetensors",
            "convert llm -o out/a.safetensors && convert tied.pt -o out/a.safetensors --force",
            "convert --preset supertonic --onnx-dir graphs --output-dir out",
            "convert --preset supertonic --onnx-dir llm --output-dir out",
            only="files summary companions",
        ),
    ],
    "adapters": [
        *cases("inspect tuning/lora", only=in_checkpoints("model.kind adapter")),
        *cases(
            "check tuning/lora --base tuning/base",
            "check tuning/lora --base pairs/llama/hf",
            only=VERDICTS,
        ),
        *cases(MERGE, f"{MERGE} --adapter-scale 2", only="files summary companions"),
        *cases(
            f"{MERGE} && diff tuning/base out --adapter tuning/lora",
            "diff tuning/base tuning/base --adapter tuning/lora",
            "diff tuning/base tuning/twice --adapter tuning/lora",
            "diff tuning/base tuning/twice --adapter tuning/lora --adapter-scale 2",
            only="verdict adapter",
        ),
    ],
    "quantization": [
        *cases(
            *(f"inspect quantized/{scheme}" for scheme in SCHEMES),
            only=in_checkpoints("quantization totals.parameters bits_per_weight"),
        ),
        *cases(
            *(f"convert quantized/{scheme} --dequantize -o out/a.npz" for scheme in SCHEMES),
            "convert quantized/bitsandbytes-nf4 --dequantize --dtype bf16 -o out/",
            "convert quantized/gptq-4 --dtype bf16 -o out/",
            "convert quantized/awq-gemv --dequantize -o out/",
            only="summary.dequantized",
        ),
        *cases(
            "show quantized/gptq-4 fc.weight --dequantize --slice 0,:4",
            "diff quantized/gptq-4 quantized/awq",
        ),
        *cases(
            "stats quantized/awq --dequantize", only=in_checkpoints("tensors.name tensors.stats")
        ),
        *cases("check quantized/awq-gemv", only=VERDICTS),
    ],
    "gguf": [
        *cases("diff llm llm.gguf --include '*.0.*'", only=PAIRING),
        *cases(
            "diff llm llm.gguf",
            "diff llm llm.gguf --tolerance 0.1",
            *(f"diff pairs/llama/hf pairs/llama/{kind}.gguf" for kind in ("Q2_K", "IQ4_XS")),
            only="verdict by_quantization",
        ),
        *cases(
            *(f"diff pairs/{name}/hf pairs/{name}/BF16.gguf" for name in ARCHITECTURES),
            only="verdict only_in_a only_in_b settings",
        ),
        *cases(
            *(
                f"convert pairs/{name}/BF16.gguf --names transformers -o out/"
                for name in ARCHITECTURES
            ),
            only="summary.tensors",
        ),
    ],
    "porting": [
        *cases(
            WRITE_MAP,
            "diff model.safetensors port.safetensors --by-content",
            "diff twins-a.safetensors twins-b.safetensors --by-content",
            f"{WRITE_MAP} && convert model.safetensors --map out/port.map --dtype float16"
            " -o out/a.safetensors && diff out/a.safetensors port.safetensors",
            only="verdict ambiguous",
        ),
        *cases("convert norms.safetensors --fold weight-norm -o out/a.safetensors", only="summary"),
        *cases(
            "convert norms.safetensors --fold batch-norm --epsilon 0.25 -o out/a.safetensors",
            only="summary.folded",
        ),
        *cases(
            "convert norms.safetensors --fold weight-norm,batch-norm --epsilon 0.25"
            " -o out/a.safetensors"
        ),
        *cases(
            "convert norms.safetensors --fold weight-norm -o out/a.safetensors"
            " && diff norms.safetensors out/a.safetensors",
            only="verdict",
        ),
    ],
    "hashes": cases(
        "hash llm --revision v1",
        "hash llm.gguf absent.pt",
        "verify llm",
        "verify tuning/base",
        "verify tuning/base --against llm/SHA256SUMS",
        "verify tuning/lora --against llm/SHA256SUMS",
    ),
    "verify-run": [
        *cases(VERIFY_RUN, f"{STORED_RUN} --round 1"),
        *cases(
            f"{STORED_RUN} --platform-label Linux --expected-placement cpu"
            " --process-profile speech/profile.json",
            f"{STORED_RUN} --against llm/SHA256SUMS",
            only="status",
        ),
    ],
    # These stay when a later release is recorded, and so do their files.
    "stored-files": [
        *cases(
            *(
                f"convert model.safetensors -o out/a.safetensors --map {OLD}/{name}"
                for name in ("names.txt", "names.csv", "names.json", "names.toml", "utf-16.tsv")
            ),
            f"convert finetuned.ckpt --preset {OLD}/convert-preset.toml",
            f"convert --preset {OLD}/graphs-preset.toml",
            f"convert model.safetensors -o out/a.safetensors --map {NEW}/written.map",
            only="files summary.tensors summary.renamed",
        ),
        *cases(
            f"convert blocks.safetensors -o out/a.safetensors --map {NEW}/steps.map",
            only="tensors.name tensors.shape",
        ),
        *cases(
            f"diff model.safetensors port.safetensors --map {NEW}/written.map",
            f"diff port.safetensors model.safetensors --map {NEW}/written.map",
            f"convert model.safetensors -o out/a.safetensors --map {OLD}/names.txt"
            f" && diff model.safetensors out/a.safetensors --map {OLD}/names.txt",
            only="verdict",
        ),
        *cases(
            f"verify llm --against {OLD}/hash-record.json",
            f"verify tuning/base --against {OLD}/hash-record.json",
            f"verify llm --against {OLD}/bsd-checksums.txt",
            f"verify llm --against {OLD}/powershell-checksums.txt",
        ),
        *cases(STORED_RUN, only="status"),
    ],
}
