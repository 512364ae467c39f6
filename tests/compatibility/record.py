"""Records what a release does, for test_release.py to hold later code to.

python record.py COMMIT                 records every case, and the surface
python record.py --correct CASE WHY     records one case anew, where the release was wrong
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import CASES, HERE, file_name, lay_out, written

ROOT = HERE.parents[1]
RECORDED = HERE / "recorded"


def python(source, *arguments):
    """Runs in a fresh folder, with ckptscope imported from `source`."""
    with tempfile.TemporaryDirectory() as folder:
        lay_out(Path(folder))
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(source)},
            capture_output=True,
            encoding="utf-8",
        )
        return done, written(Path(folder))


def record(case, source, **remarks):
    text, files = python(source, "-m", "ckptscope", *shlex.split(case))
    as_json, _ = python(source, "-m", "ckptscope", *shlex.split(case), "--json")
    fields = {
        "case": case,
        **remarks,
        "exit": [text.returncode, as_json.returncode],
        "written": files,
        "text": text.stdout,
        "json": json.loads(as_json.stdout or "null"),
    }
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items())
    (RECORDED / file_name(case)).write_text("{" + ",\n ".join(lines) + "}\n")


def record_release(commit):
    with tempfile.TemporaryDirectory() as export:
        archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", export], input=archive, check=True)
        source = Path(export, "src")
        RECORDED.mkdir(exist_ok=True)
        for case in CASES:
            record(case, source, release=commit)
        surface, _ = python(source, HERE / "surface.py")
        surface.check_returncode()
        (RECORDED / "surface.json").write_text(surface.stdout)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--correct", case, why] if case in CASES:
            record(case, ROOT / "src", corrected=why)
        case [commit]:
            record_release(commit)
        case _:
            sys.exit(__doc__)
