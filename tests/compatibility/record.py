"""Record what the last release does, for the tests beside this file to hold later code to.

python record.py                      records the release's flags and every case
python record.py --correct CASE WHY   records one case from this tree, where the release was wrong
"""

import json
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from cases import CASES
from fields import DOCUMENTED
from observing import flags, observe
from samples import lay_out

RELEASE = "f9ee79e"

ROOT = Path(__file__).resolve().parents[2]
RECORDED = ROOT / "tests/compatibility/recorded"
LINE_WIDTH = 100
ROW_WIDTH = 420  # a record in a list, such as a tensor, stays on one line up to this width


def load(topic):
    """Return a topic's recording."""
    return json.loads((RECORDED / f"{topic}.json").read_text())


def save(topic, recording):
    (RECORDED / f"{topic}.json").write_text(formatted(recording) + "\n")


def formatted(value, indent="", width=LINE_WIDTH):
    """Return `value` as JSON that is indented only where it is too long for a line."""
    line = json.dumps(value)
    if len(line) <= width or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, dict):
        rows = [f"{json.dumps(name)}: {formatted(field, inner)}" for name, field in value.items()]
        opening, closing = "{}"
    else:
        rows = [formatted(element, inner, ROW_WIDTH) for element in value]
        opening, closing = "[]"
    body = ",\n".join(inner + row for row in rows)
    return f"{opening}\n{body}\n{indent}{closing}"


def corrections(topic):
    """Return the topic's cases that correct this release, which recording it again must keep."""
    if not (RECORDED / f"{topic}.json").exists():
        return {}
    return {line: case for line, case in load(topic).items() if case.get("corrects") == RELEASE}


def record_release(source):
    """Unpack the release into the folder `source`, and record it."""
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    sys.path.insert(0, str(source / "src"))
    save("flags", {command: " ".join(flags(command)) for command in ["", *DOCUMENTED]})
    for topic, cases in CASES.items():
        save(topic, {case.line: observe(case) for case in cases} | corrections(topic))


def record_correction(line, why):
    """Record one case as this tree runs it, with the reason."""
    sys.path.insert(0, str(ROOT / "src"))
    for topic, cases in CASES.items():
        for case in cases:
            if case.line == line:
                corrected = {"corrects": RELEASE, "because": why, **observe(case)}
                save(topic, load(topic) | {line: corrected})
                return
    sys.exit(f"cases.py has no case {line!r}")


def main():
    with tempfile.TemporaryDirectory() as scratch, chdir(lay_out(Path(scratch, "samples"))):
        match sys.argv[1:]:
            case []:
                record_release(Path(scratch))
            case ["--correct", line, why]:
                record_correction(line, why)
            case _:
                sys.exit(__doc__)


if __name__ == "__main__":
    main()
