"""Run a case in the current folder, and keep what is promised of the outcome."""

import csv
import hashlib
import io
import json
import re
import shlex
import shutil
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import safetensors
from fields import DOCUMENTED, promised

OUT = Path("out")  # the only place where cases write

_CHECK_KEYWORD = re.compile(r"\b(?:PASS|WARN|FAIL)\b|\[[a-z]+(?:-[a-z]+)*\]")
_DIFF_KEYWORD = re.compile(r"^\W*(identical|equivalent|different)\b", re.MULTILINE)
_FLAG_ROW = re.compile(r"^  (-[\w-]+(?:, -[\w-]+)*)", re.MULTILINE)


def run(arguments):
    """Run the command line in this process, and return its exit code and stdout."""
    from ckptscope.cli import main  # late, so that the recorder can choose which ckptscope

    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", newline="")
    with redirect_stdout(stdout), redirect_stderr(io.StringIO()):
        try:
            main.run(arguments)
        except SystemExit as ending:
            stdout.seek(0)
            return ending.code, stdout.read()
    raise AssertionError("the command line gave no exit code")


def prepare(line):
    """Empty `out/`, run all but the last of the commands in `line`, and return the last."""
    with suppress(FileNotFoundError):
        shutil.rmtree(OUT)
    OUT.mkdir()
    *earlier, last = [shlex.split(command) for command in line.split(" && ")]
    for arguments in earlier:
        code, _ = run(arguments)
        assert code == 0, f"{shlex.join(arguments)} exits {code}"
    return last


def observe(case):
    """Return what is promised of a case, which runs as it stands and again with --json."""
    arguments = prepare(case.line)
    command = arguments[0] if arguments[0] in DOCUMENTED else "inspect"
    code, text = run(arguments)
    observation = {"exit": code, **_promised_text(command, arguments, text)}
    if command in ("convert", "diff", "report", "verify-run"):
        observation["written"] = written_files()
    if "--csv" in arguments or "--markdown" in arguments:
        return observation

    code, text = run([*prepare(case.line), "--json"])
    observation["exit with --json"] = code
    if text:
        observation["json"] = promised(command, json.loads(text), case.only)
    return observation


def _promised_text(command, arguments, text):
    """Text for programs is kept whole. Of text for people, only verdicts and codes are."""
    has_key = command == "meta" and len(arguments) == 3
    if command == "hash" or has_key:
        return {"stdout": text.splitlines(keepends=True)}
    if "--csv" in arguments:
        return {"csv": list(csv.reader(text.splitlines()))}
    if command == "check":
        return {"keywords": sorted(set(_CHECK_KEYWORD.findall(text)))}
    if command == "diff":
        return {"keywords": _DIFF_KEYWORD.findall(text)}
    return {}


def written_files():
    """Return a row for each file in `out/`, with its name and what is promised of its content."""
    files = sorted(path for path in OUT.rglob("*") if path.is_file())
    return [[path.as_posix(), _promised_content(path)] for path in files]


def _promised_content(path):
    if path.suffix == ".html":  # for people
        return "a page"
    if path.suffix == ".map":  # its comments are for people
        return [line for line in path.read_text().splitlines() if not line.startswith("#")]
    if path.name == "report.json":  # it may gain fields
        return promised("verify-run", json.loads(path.read_text()))
    return "sha256:" + hashlib.sha256(_canonical_bytes(path)).hexdigest()[:16]


def _canonical_bytes(path):
    """Return what a loader gets from a file, whatever its order and padding."""
    if path.suffix == ".json":
        content = json.loads(path.read_text())
    elif path.suffix == ".safetensors":
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
        content = [metadata, dict(safetensors.deserialize(path.read_bytes()))]
    elif path.suffix == ".npz":
        with np.load(path) as arrays:
            content = {name: [a.dtype.str, a.shape, a.tobytes()] for name, a in arrays.items()}
    else:
        return path.read_bytes()
    return json.dumps(content, sort_keys=True, default=lambda data: data.hex()).encode()


def flags(command):
    """Return the flags that a command's --help lists, or with "" the program's own."""
    code, text = run([*command.split(), "--help"])
    assert code == 0, f"{command} --help exits {code}"
    return sorted(flag for row in _FLAG_ROW.findall(text) for flag in row.split(", "))
