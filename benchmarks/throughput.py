"""Scans against the disk and the network: `python benchmarks/throughput.py`, after `run.py`.

With `disk` or `network` it prints only that table. It needs Linux.
"""

import os
import subprocess
import sys
from contextlib import contextmanager
from statistics import median

from cases import BF16, OUTPUT, SMOL
from run import HERE, INPUTS, timed

ROUNDS = 5
TUNED = "billion-tuned.safetensors"
# The command, and the files that it reads.
COLD = {
    "stats": (f"stats {BF16}", [BF16]),
    "stats of a `.ckpt`": ("stats lightning.ckpt --all", ["lightning.ckpt"]),
    "stats of Q4_K": ("stats billion-Q4_K.gguf", ["billion-Q4_K.gguf"]),
    "check": (f"check {BF16}", [BF16]),
    "diff": (f"diff {BF16} {TUNED}", [BF16, TUNED]),
    "convert": (f"convert {BF16} -o {OUTPUT}", [BF16]),
}
# The command, the file at the URL, and the link's megabytes a second.
REMOTE = {
    "stats": ("stats {}", BF16, 125),
    "stats of SmolLM2": ("stats {}", SMOL, 125),
    "stats of a `.ckpt`": ("stats {} --all", "lightning.ckpt", 125),
    "stats of Q4_K": ("stats {}", "billion-Q4_K.gguf", 125),
    "check": ("check {}", BF16, 125),
    "check of a `.ckpt`": ("check {}", "lightning.ckpt", 125),
    "diff with a local file": (f"diff {BF16} {{}}", TUNED, 125),
    "convert": (f"convert {{}} -o {OUTPUT}", BF16, 125),
    "hash": ("hash {}", BF16, 125),
    "stats, on a faster link": ("stats {}", BF16, 300),
}


def seconds(command):
    return timed(command)[0]


def from_the_disk(command, files):
    for name in files:
        with open(INPUTS / name, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds(command)


def disk():
    yield "Work", "Cold", "Warm", "A plain read", "Cold over the longer (goal 1.3)"
    for work, (arguments, files) in COLD.items():
        ours, plain = f"ckptscope {arguments}", f"peers read_in_order {' '.join(files)}"
        rounds = [
            (from_the_disk(ours, files), seconds(ours), from_the_disk(plain, files))
            for _ in range(ROUNDS)
        ]
        ratio = median(cold / max(others) for cold, *others in rounds)
        times = (f"{median(own):.2f} s" for own in zip(*rounds, strict=True))
        yield work, *times, f"{ratio:.2f}"


@contextmanager
def slow_server(megabytes_per_second):
    command = [sys.executable, HERE / "slow_server.py", INPUTS, str(megabytes_per_second)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def network():
    yield "Work", "Link", "Ours", "One download", "Share of the bandwidth (goal 80%)"
    for work, (arguments, file, speed) in REMOTE.items():
        with slow_server(speed) as server:
            url = f"{server}/{file}"
            download = seconds(f"peers download {url}")
            ours, peak = timed(f"ckptscope {arguments.format(url)}")
        figures = f"{ours:.1f} s, {peak:,.0f} MiB", f"{download:.1f} s", f"{download / ours:.0%}"
        yield work, f"{speed} MB/s", *figures


def print_table(rows):
    titles = next(rows)
    print("\n|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    for table in (disk, network):
        if table.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print_table(table())
