"""Times whole processes, ours and each peer's in turn: `python benchmarks/run.py [WORD...]`.

Words choose the rows that contain them. README.md, in this folder, has the method. Needs POSIX.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from cases import FRAMEWORKS, GGUF_OUTPUT, OUTPUT, TABLES

HERE = Path(__file__).resolve().parent
INPUTS = Path(os.environ.get("CKPTSCOPE_BENCHMARK_INPUTS", HERE / "inputs"))
RELEASE = "f9ee79e"
FEWEST_ROUNDS, MOST_ROUNDS, ENOUGH_SECONDS = 3, 31, 12


def timed(command):
    """Seconds, and peak MiB. This process stays small, since a child starts with its size."""
    program, *arguments = command.split()
    ours = [Path(sys.executable).with_name("ckptscope")]  # a script, as the peers' commands are
    scripts = {"peers": [sys.executable, HERE / "peers.py"], "frameworks": FRAMEWORKS}
    start = {"ckptscope": ours, "release": ours, **scripts}.get(program, [program])
    environment = os.environ | (
        {"PYTHONPATH": str(INPUTS / RELEASE / "src")} if program == "release" else {}
    )
    for output in (OUTPUT, GGUF_OUTPUT):
        (INPUTS / output).unlink(missing_ok=True)
    began = time.perf_counter()
    process = subprocess.Popen(
        [*start, *arguments],
        cwd=INPUTS,
        env=environment,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in ((0, 1) if arguments[0] == "diff" else (0,)):
        sys.exit(f"`{command}` ended with {process.returncode}")
    return seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def row(case):
    commands, rounds = (f"ckptscope {case.ours}", case.peer), []
    for command in commands:  # to warm up
        timed(command)
    enough = time.monotonic() + ENOUGH_SECONDS
    while len(rounds) < FEWEST_ROUNDS or (len(rounds) < MOST_ROUNDS and time.monotonic() < enough):
        rounds.append([timed(command) for command in commands])
    ours, peer = (
        f"{median(s for s, _ in runs):.2f} s, {max(peak for _, peak in runs):,.0f} MiB"
        for runs in zip(*rounds, strict=True)
    )
    ratio = median(theirs / own for (own, _), (theirs, _) in rounds)
    goal = (
        ""
        if case.goal is None
        else f" ({'' if ratio >= case.goal else '**missed** '}{case.goal:.2g})"
    )
    return case.work, ours, case.peer_name, peer, f"{ratio:.2f}{goal}"


def prepare():
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run([sys.executable, HERE / "inputs.py", INPUTS], check=True)
    (INPUTS / RELEASE).mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=HERE.parent)
    subprocess.run(["tar", "-x"], input=archive, cwd=INPUTS / RELEASE, check=True)
    # An installed package has its bytecode; an editable one may not.
    subprocess.run(
        [sys.executable, "-m", "compileall", "-q", HERE.parent / "src", INPUTS / RELEASE],
        check=True,
    )


if __name__ == "__main__":
    prepare()
    for title, cases in TABLES.items():
        chosen = [
            case
            for case in cases
            if all(word in f"{title} {case.work} {case.peer_name}" for word in sys.argv[1:])
        ]
        if chosen:
            print(
                f"\n## {title}\n\n| Work | Ours | Peer | Peer's | Ratio (goal) "
                "|\n|---|---|---|---|---|"
            )
        for case in chosen:
            print("|", " | ".join(row(case)), "|", flush=True)
