"""Times whole processes, ours and each peer's in turn: `python benchmarks/run.py [WORD...]`.

Prints the table of docs/performance.md. Words choose the rows that contain them. Needs POSIX.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
INPUTS = Path(os.environ.get("CKPTSCOPE_BENCHMARK_INPUTS", HERE / "inputs"))
ROUNDS = 5
OUTPUT = "out.safetensors"
SHARDS = " ".join(f"shards/model-{n:05}-of-00009.safetensors" for n in range(1, 10))


class Case(NamedTuple):
    work: str
    ours: str
    peer_name: str
    peer: str
    goal: float | None  # the peer's time over ours
    json_goal: float | None = None


CKPT, GGUF, SMOL = "inspect lightning.ckpt", "inspect vocabulary.gguf", "smollm2.safetensors"
MANY = "manifest --collapse 100000"
CASES = [
    Case("inspect a 1.6 GB `.ckpt`", CKPT, "`torch.load`", "peers torch_load lightning.ckpt", 15),
    Case(
        "inspect a 1.6 GB `.ckpt`",
        CKPT,
        "`torch.load(mmap=True)`",
        "peers torch_mmap lightning.ckpt",
        8,
    ),
    Case(
        "inspect Kokoro, 326 MB ONNX",
        "inspect kokoro.onnx",
        "`onnx.load`",
        "peers onnx_load kokoro.onnx",
        5,
    ),
    Case("inspect GGUF, 49,152 tokens", GGUF, "`gguf-dump`", "gguf-dump vocabulary.gguf", 12),
    Case(
        "inspect GGUF, 49,152 tokens",
        GGUF,
        "`gguf-inspect`",
        "gguf-inspect vocabulary.gguf",
        1 / 2,
        1 / 1.5,
    ),
    Case("inspect SmolLM2", f"inspect {SMOL}", "`modelinfo`", f"modelinfo {SMOL}", 1 / 1.5, 1),
    Case(
        "collapse 100,000 tensors, safetensors",
        f"{MANY}.safetensors",
        "`modelinfo`",
        "modelinfo 100000.safetensors",
        1,
    ),
    Case(
        "collapse 100,000 tensors, PyTorch",
        f"{MANY}.pt",
        "`torch.load(mmap=True)`",
        "peers torch_mmap_safely 100000.pt",
        5,
    ),
    Case(
        "collapse 100,000 tensors, PyTorch",
        f"{MANY}.pt",
        "the same, `weights_only=False`",
        "peers torch_mmap 100000.pt",
        None,
    ),
    *(
        Case(
            f"collapse 100,000 tensors, {name}",
            f"{MANY}.{kind}",
            "ours, on 10,000",
            f"ckptscope manifest --collapse 10000.{kind}",
            1 / 12,
        )
        for name, kind in (("safetensors", "safetensors"), ("PyTorch", "pt"))
    ),
    *(
        case
        for name, file in (("GPT-2", "gpt2.safetensors"), ("SmolLM2", SMOL))
        for case in (
            Case(f"stats of {name}", f"stats {file}", "torch loop", f"peers stats_loop {file}", 5),
            Case(f"check {name}", f"check {file}", "our `stats`", f"ckptscope stats {file}", 1),
        )
    ),
    Case(
        "convert the `.ckpt`",
        f"convert lightning.ckpt -o {OUTPUT}",
        "`torch.load`, `save_file`",
        f"peers load_and_save lightning.ckpt {OUTPUT}",
        3,
    ),
    Case(
        "diff two GPT-2 files",
        "diff gpt2.safetensors gpt2-tuned.safetensors",
        "torch loop",
        "peers diff_loop gpt2.safetensors gpt2-tuned.safetensors",
        4,
    ),
    Case(
        "hash 1.6 GB, one file",
        "hash lightning.ckpt",
        "`openssl dgst`",
        "openssl dgst -sha256 lightning.ckpt",
        1 / 1.2,
    ),
    Case(
        "hash 1.6 GB, nine shards",
        "hash shards",
        "`openssl dgst`",
        f"openssl dgst -sha256 {SHARDS}",
        1.5,
    ),
]


def timed(command):
    """Seconds, and peak MiB. This process stays small, since a child starts with its size."""
    program, *arguments = command.split()
    start = [sys.executable, HERE / "peers.py"] if program == "peers" else [program]
    (INPUTS / OUTPUT).unlink(missing_ok=True)
    began = time.perf_counter()
    process = subprocess.Popen(
        [*start, *arguments], cwd=INPUTS, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != (1 if command.startswith("ckptscope diff") else 0):
        sys.exit(f"`{command}` ended with {process.returncode}")
    return seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def row(case):
    commands = (f"ckptscope {case.ours}", f"ckptscope {case.ours} --json", case.peer)
    _, *rounds = ([timed(command) for command in commands] for _ in range(ROUNDS + 1))
    text, as_json, peer = zip(*rounds, strict=True)

    def cost(runs):
        return f"{median(s for s, _ in runs):.3f} s, {max(peak for _, peak in runs):,.0f} MiB"

    def ratio(runs, goal):
        found = median(theirs[0] / ours[0] for ours, theirs in zip(runs, peer, strict=True))
        if goal is None:
            return f"{found:.2f}"
        return f"{found:.2f} ({'' if found >= goal else '**missed** '}{goal:.2g})"

    ratios = ratio(text, case.goal), ratio(as_json, case.json_goal or case.goal)
    return case.work, cost(text), case.peer_name, cost(peer), *ratios


if __name__ == "__main__":
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, HERE / "inputs.py", INPUTS], check=True)
    # An installed package has its bytecode; an editable one may not.
    subprocess.run([sys.executable, "-m", "compileall", "-q", HERE.parent / "src"], check=True)
    print(
        "| Work | Ours | Peer | Peer's | Ratio (goal) | With `--json` |\n|---|---|---|---|---|---|"
    )
    for case in CASES:
        if all(word in case.work for word in sys.argv[1:]):
            print("|", " | ".join(row(case)), "|", flush=True)
