"""Figures that have a bound and no peer: `python benchmarks/limits.py`, after `run.py`."""

import json
import os
import pty
import shutil
import subprocess
import sys
import time
from statistics import median

from cases import BF16
from run import INPUTS, timed

ROUNDS = 5


def first_screen(target):
    """Seconds until the tree and the footer have been drawn."""
    terminal, inside = pty.openpty()
    began, drawn = time.perf_counter(), b""
    process = subprocess.Popen(
        [sys.executable, "-m", "ckptscope", "browse", target],
        cwd=INPUTS,
        stdin=inside,
        stdout=inside,
        stderr=inside,
        env=os.environ | {"TERM": "xterm-256color"},
    )
    while not (b"Quit" in drawn and b"layers" in drawn):
        drawn += os.read(terminal, 1 << 16)
    seconds = time.perf_counter() - began
    process.kill(), process.wait()
    return seconds


def page_size(arguments):
    timed(f"ckptscope report {arguments} -o out.html --force")
    return (INPUTS / "out.html").stat().st_size / 1e6


def page_opening():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        page.goto((INPUTS / "out.html").resolve().as_uri())
        page.wait_for_selector("#tensors tbody tr")
        return time.perf_counter() - began


def refusal():
    """Of a header with 3.5 million tensors."""
    path, entry = INPUTS / "too-many.onnx", b"\x2a\x04\x10\x01\x08\x00"  # an empty initializer
    graph = entry * 3_500_000
    size = bytes(len(graph) >> shift & 0x7F | 0x80 * (shift < 21) for shift in (0, 7, 14, 21))
    path.write_bytes(b"\x08\x08\x3a" + size + graph)
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "ckptscope", "inspect", path, "--json"], capture_output=True
    )
    assert json.loads(done.stdout)["checkpoints"][0]["findings"][0]["code"] == "limit-exceeded"
    return time.perf_counter() - began


def on_a_cluster():
    from distributed import LocalCluster

    def stats(file, flag=""):
        return usual(lambda: timed(f"ckptscope stats {file} {flag}")[0])

    # First, since a LocalCluster changes the environment that commands inherit.
    files = {"SmolLM2": "smollm2.safetensors", "a billion bfloat16": BF16}
    here = {name: stats(file) for name, file in files.items()}
    with LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        for name, file in files.items():
            there = stats(file, f"--cluster {cluster.scheduler_address}")
            yield (
                f"`stats` of {name} on two workers of this machine",
                f"{there:.2f} s; {here[name]:.2f} s without",
                "",
            )


def usual(measure):
    measure()
    return median(measure() for _ in range(ROUNDS))


def rows():
    yield (
        "`browse`'s first screen, SmolLM2",
        f"{usual(lambda: first_screen('smollm2')):.2f} s",
        "1 s",
    )
    yield (
        "`browse`'s first screen, 100,000 tensors",
        f"{usual(lambda: first_screen('100000.safetensors')):.2f} s",
        "3 s",
    )
    yield "SmolLM2's report", f"{page_size('smollm2'):.2f} MB", "2 MB"
    yield (
        "A `--quick` report of 100,000 tensors",
        f"{page_size('100000.safetensors --quick'):.2f} MB",
        "5 MB",
    )
    yield "Opening that in Chromium", f"{usual(page_opening):.2f} s", "2 s"
    yield "Refusing 3.5 million tensors", f"{usual(refusal):.2f} s", ""
    yield from on_a_cluster()


if __name__ == "__main__":
    print("| Figure | Measured | Bound |\n|---|---|---|")
    for row in rows():
        print("|", " | ".join(row), "|", flush=True)
