"""The manual: its examples run as shown, its generated pages are current, and its links work."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from builders import FIXTURES

ROOT = FIXTURES.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
OTHER_PAGES = [ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/README.md")]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run_examples(page, *flags):
    """Runs a page with this environment's ckptscope, and with llama.cpp if there is one."""
    folders = [str(Path(sys.executable).parent), os.environ["PATH"]]
    if llama_cpp := os.environ.get("CKPTSCOPE_LLAMA_CPP"):
        folders.append(f"{llama_cpp}/bin")
    command = [sys.executable, ROOT / "scripts/examples.py", page, *flags]
    variables = os.environ | {"PATH": os.pathsep.join(folders)}
    return subprocess.run(command, env=variables, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if "```console" in page.read_text("utf-8")], ids=name_of
)
def test_commands_print_what_the_page_shows(page, request):
    flags = []
    if "<!-- needs: hub" in page.read_text("utf-8") and request.config.getoption("--hub"):
        request.getfixturevalue("published")("HuggingFaceTB/SmolLM2-135M-Instruct")  # or skip
        flags = ["--hub"]
    done = run_examples(page, *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    if "skipped" in done.stdout:
        pytest.skip(done.stdout.splitlines()[0])


@pytest.mark.parametrize(
    ("example", "is_right"),
    [
        ("$ echo a; echo 0.12345\na\n0.12346\n", True),
        ("$ echo a; echo b\na\n", False),
        ("$ echo a >&2\n", False),
        ("$ echo 5.27\n5.28\n", False),
        ("$ echo 0.1234\n0.1244\n", False),
        ("$ false\n", False),
        ("$ true  # exits 1\n", False),
    ],
)
def test_an_example_must_show_its_whole_output_and_its_exit_code(tmp_path, example, is_right):
    page = tmp_path / "page.md"
    page.write_text(f"```console\n{example}```\n")
    assert run_examples(page).stdout.endswith(f"{int(is_right)} of 1 examples are as shown\n")


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in MANUAL
        for number, block in enumerate(
            re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        )
    ],
)
def test_python(block, tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)
    exec(block, {})
    assert "assert" in block  # an example states its own result


def test_the_reference_is_current():
    for path, page in runpy.run_path(str(ROOT / "scripts/make_reference.py"))["PAGES"].items():
        assert path.read_text("utf-8") == page(), "run `python scripts/make_reference.py`"


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def links_in(page):
    """Returns the file and the anchor of each link within the repository."""
    links = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


@pytest.mark.parametrize("page", MANUAL + OTHER_PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in links_in(page):
        headings = re.findall(r"^#+ (.*)", file.read_text("utf-8", "replace"), re.M)
        assert not anchor or anchor in map(anchor_of, headings), f"{file.name}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links_in(ROOT / "README.md")}
    assert set(MANUAL) - linked == {ROOT / "README.md"}
