"""The command lines that are pinned, and the folder that they run in."""

import hashlib
import re
import shutil
import wave
from pathlib import Path

HERE = Path(__file__).parent
FIXTURES = HERE.parents[1] / "fixtures"

_SAMPLES = ["model.safetensors", "finetuned.ckpt", "model.onnx", "llm", "llm.gguf", "voice.ckpt"]
_DAMAGED = ["broken/cut.pt", "broken/nan.safetensors"]
_PAIRS = ["bloom", "gemma2", "gemma3", "gpt2", "lfm2", "llama", "mamba", "mamba2", "mixtral"]
_RUN = (
    "verify-run --preset stored/run-preset.toml --output-dir run --run-log stored/run.log"
    " --runtime-bin llm/config.json --model-dir . --model-revision abc --input-image llm.gguf"
    " --input-audio voice.ckpt --merged-wav out/reply.wav --report out/report.json"
)

# Each runs as it stands, and again with --json.
CASES = [
    *(
        f"{command} {target}"
        for command in ("inspect", "manifest", "tree", "meta", "stats", "check")
        for target in _SAMPLES + _DAMAGED
    ),
    "llm.gguf",
    "inspect absent.pt",
    "inspect broken",
    "inspect finetuned.ckpt --all",
    "inspect finetuned.ckpt --state-key optimizer_states.0.state",
    "inspect model.safetensors --diagnose voice --exclude '*.bias'",
    "inspect --checkpoint voice.ckpt",
    "inspect pairs/llama/split",
    "manifest llm --collapse",
    "manifest model.onnx --all --sort size",
    "manifest model.safetensors --sort name --include '*mlp*'",
    "manifest llm broken --expect conds.pt",
    "manifest finetuned.ckpt --csv",
    "manifest llm.gguf --csv --collapse",
    "tree finetuned.ckpt --depth 3 --node backbone.layers",
    "tree llm.gguf --collapse --shape --full-name --number",
    "meta llm.gguf tokenizer.chat_template",
    "meta llm.gguf tokenizer.ggml.tokens",
    "meta finetuned.ckpt hyper_parameters.lr",
    "meta finetuned.ckpt absent",
    "show model.safetensors head.weight --slice 0:2,:4",
    "show model.onnx backbone.layers.0.mlp.0.weight",
    "show llm.gguf token_embd.weight",
    "show llm absent",
    "stats model.onnx --collapse --histogram",
    "stats finetuned.ckpt --all --include '*exp_avg_sq' --jobs 1",
    "stats pairs/llama/Q4_K_M.gguf --histogram",
    "check broken",
    "check llm finetuned.ckpt --quick --strict",
    "diff model.safetensors model.safetensors",
    "diff model.safetensors finetuned.ckpt",
    "diff model.safetensors finetuned.ckpt --expect-same '*.embed.*'",
    "diff model.safetensors finetuned.ckpt --expect-same 'head.*'",
    "diff model.safetensors finetuned.ckpt --structure",
    "diff model.safetensors finetuned.ckpt --include '*.0.*' --state-key-b state_dict",
    "diff model.safetensors model.onnx",
    "diff model.safetensors model.onnx --strict",
    "diff model.safetensors broken/nan.safetensors",
    "diff model.safetensors broken/cut.pt",
    "diff model.safetensors llm",
    "diff llm llm.gguf",
    "diff llm llm.gguf --tolerance 0.1",
    *(f"diff pairs/{name}/hf pairs/{name}/BF16.gguf" for name in _PAIRS),
    *(f"diff pairs/llama/hf pairs/llama/{name}.gguf" for name in ("Q8_0", "Q2_K", "IQ4_XS")),
    "diff pairs/llama/Q4_K_M.gguf pairs/llama/split",
    *(f"convert {target} -o out/a.safetensors" for target in _SAMPLES + _DAMAGED),
    "convert finetuned.ckpt -o out/a.safetensors --dtype bf16 --strip-prefix backbone.",
    "convert model.onnx -o out/a.safetensors --dry-run",
    "convert model.onnx -o out/a.safetensors --layout stored --all",
    "convert llm.gguf -o out/ --max-shard-size 50KB",
    "convert llm -o out/a.npy --include model.norm.weight",
    "convert llm -o out/a.npz",
    "convert llm -o model.safetensors",
    "convert model.onnx -o model.safetensors --force",
    "convert finetuned.ckpt --preset stored/convert-preset.toml",
    "convert --preset supertonic --onnx-dir llm --output-dir out",
    *(
        f"convert model.safetensors -o out/a.safetensors --map stored/names.{kind}"
        for kind in ("txt", "csv", "json", "toml")
    ),
    "diff model.safetensors finetuned.ckpt --map stored/names.txt",
    "hash llm --revision v1",
    "hash llm.gguf voice.ckpt",
    "verify llm",
    "verify llm --against stored/hashes.json",
    "verify pairs/llama/hf --against stored/hashes.json",
    "verify llm --against stored/bsd-checksums.txt",
    _RUN,
    f"{_RUN} --round 1",
]


def file_name(case):
    words = re.sub(r"\W+", "-", case).strip("-")
    return f"{words[:60]}-{hashlib.sha256(case.encode()).hexdigest()[:6]}.json"


def lay_out(folder):
    """Fills `folder` with the samples, the stored files and a speech model's run."""
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    shutil.copytree(HERE / "stored", folder / "stored")
    run = folder / "run/000"
    run.mkdir(parents=True)
    for number in range(2):
        with wave.open(str(run / f"{number}.wav"), "wb") as audio:
            audio.setparams((1, 2, 8000, 0, "NONE", ""))
            audio.writeframes(bytes(range(number, 200 + number)))
        (run / f"{number}.txt").write_text(f"word{number} ")
    (run / "done").write_text("1")


def written(folder):
    """The SHA-256 of each file that a case wrote. Reports are pinned by their JSON instead."""
    files = [path for path in sorted(folder.glob("out/*")) if path.name != "report.json"]
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
