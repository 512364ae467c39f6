"""Runs the manual's examples as a reader would, and compares their whole output with the page.

    python scripts/examples.py [PAGE...]            # report each difference
    python scripts/examples.py --update [PAGE...]   # write the real output into the pages

It uses the `ckptscope` and the `python` on the PATH, and needs bash.
A page's examples run in one shell, in a new folder that has a copy of `fixtures/`.

    ```console             Commands after `$ `, each followed by its stdout and stderr.
                           A command that ends in `# exits 1` must give that exit code.
    ```yaml file=a.yaml    A file that the reader is told to write.
    <!-- needs: torch -->  The page is skipped without all of these; see `is_available`.
"""

import argparse
import difflib
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

BLOCK = re.compile(r"^```(?P<language>\w*)(?: file=(?P<file>\S+))?\n(?P<body>.*?)^```", re.S | re.M)
# A command, with the lines that a backslash joins to it, and then all up to the next command.
EXAMPLE = re.compile(r"^\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!\$ ).*\n)*)", re.M)
END_OF_OUTPUT = "--- exit code"
LONG_DECIMAL = re.compile(r"-?\d+\.\d{3,}(e[-+]\d+)?")
# The traffic, the files that a repository has besides those that were fetched, and its commit.
UP_TO_THE_HUB = re.compile(
    r"^fetched .*\n|^not-downloaded .*\n|\d+ not-downloaded|\b[0-9a-f]{40}\b", re.M
)


@dataclass
class Example:
    """One command of a page. `span` is where the page has its output."""

    command: str
    shown: str
    span: tuple[int, int]
    output: str = ""
    exit_code: int | None = None

    @property
    def exits_as_shown(self):
        stated = re.search(r"# exits (\d)$", self.command)
        return self.exit_code == (int(stated[1]) if stated else 0)

    @property
    def prints_as_shown(self):
        shown, printed = lines_of_words(self.shown), lines_of_words(self.output)
        if list(map(len, shown)) != list(map(len, printed)):
            return False
        pairs = (
            pair for a, b in zip(shown, printed, strict=True) for pair in zip(a, b, strict=True)
        )
        return all(is_same_word(a, b) for a, b in pairs)

    def describe(self):
        lines = difflib.unified_diff(
            self.shown.splitlines(), self.output.splitlines(), "shown", "printed", lineterm=""
        )
        return "\n".join([f"$ {self.command}", f"exited with {self.exit_code}", *lines])


def lines_of_words(output):
    return [line.split() for line in UP_TO_THE_HUB.sub("", output).splitlines()]


def is_same_word(a, b):
    """The last digit of a long figure may depend on the processor's order of summing."""
    if LONG_DECIMAL.fullmatch(a) and LONG_DECIMAL.fullmatch(b):
        return math.isclose(float(a), float(b), rel_tol=1e-3)
    return a == b


def needs_of(page):
    stated = re.search(r"<!-- needs: (.*) -->", page.read_text("utf-8"))
    return stated[1].split(", ") if stated else []


def is_available(need, with_hub):
    """A need is the Hugging Face `hub`, a Python package or a program."""
    if need == "hub":
        return with_hub
    return bool(find_spec(need) or shutil.which(need))


def unmet_needs(page, with_hub):
    return [need for need in needs_of(page) if not is_available(need, with_hub)]


def parse(text):
    """Return a page's examples, and the shell script that runs them."""
    examples, script = [], []
    for block in BLOCK.finditer(text):
        if block["file"]:
            script.append(f"printf %s {shlex.quote(block['body'])} > {block['file']}")
        elif block["language"] == "console":
            for found in EXAMPLE.finditer(text, *block.span("body")):
                examples.append(Example(found["command"], found["output"], found.span("output")))
                script += [found["command"], f'echo "{END_OF_OUTPUT} $?"']
    return examples, "\n".join(script) + "\n"


def environment_in(folder):
    """Keep this machine's caches and settings out of the output."""
    return os.environ | {
        "CKPTSCOPE_SECOND_OPINION": "0",
        "COLUMNS": "80",
        "GIT_CONFIG_GLOBAL": os.devnull,
        "GIT_AUTHOR_NAME": "ckptscope",
        "GIT_AUTHOR_EMAIL": "",
        "GIT_COMMITTER_NAME": "ckptscope",
        "GIT_COMMITTER_EMAIL": "",
        "HF_HOME": str(folder / "huggingface"),
        "PYTHONUTF8": "1",
    }


def run(page):
    """Return a page's examples, each with what it printed."""
    examples, script = parse(page.read_text("utf-8"))
    if not examples:
        return []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "fixtures", folder / "clone/fixtures")
        (folder / "page.sh").write_text(script, "utf-8", newline="\n")
        shell = subprocess.run(
            [shutil.which("bash"), "../page.sh"],
            cwd=folder / "clone",
            env=environment_in(folder),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
    results = re.findall(rf"(.*?){END_OF_OUTPUT} (\d+)\n", shell.stdout, re.S)
    for example, (output, exit_code) in zip(examples, results, strict=True):
        if output and not output.endswith("\n"):
            output += "\n"
        example.output, example.exit_code = output, int(exit_code)
    return examples


def problems_in(examples):
    wrong = [one for one in examples if not (one.exits_as_shown and one.prints_as_shown)]
    return [example.describe() for example in wrong]


def update(page, examples):
    text = page.read_text("utf-8")
    for example in reversed(examples):  # so that the earlier spans stay true
        start, end = example.span
        text = text[:start] + example.output + text[end:]
        example.shown = example.output
    page.write_text(text, "utf-8", newline="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--update", action="store_true", help="write the output into the pages")
    parser.add_argument("--hub", action="store_true", help="also run the pages that use the hub")
    options = parser.parse_args()
    sys.stdout.reconfigure(encoding="utf-8")

    count, problems = 0, []
    for page in options.pages:
        if unmet := unmet_needs(page, options.hub):
            print(f"{page.name}: skipped, since it needs {', '.join(unmet)}")
            continue
        examples = run(page)
        if options.update:
            update(page, examples)
        count += len(examples)
        problems += [f"{page.name}: {problem}" for problem in problems_in(examples)]
    print(*problems, f"{count - len(problems)} of {count} examples are as shown", sep="\n\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
