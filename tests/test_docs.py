"""The documented examples, run as a reader would run them."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from builders import FIXTURES

ROOT = FIXTURES.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
        )
    ]


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES, tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("block", blocks("console"))
def test_commands(run, block):
    for example in block.split("$ ckptscope ")[1:]:
        line, *shown = example.splitlines()
        command, _, redirect = line.partition(" > ")
        outcome = run(*shlex.split(command, comments=True))
        assert outcome.code == line.endswith("# exits 1"), outcome
        assert set(shown) - {"..."} <= set(outcome.out.splitlines()), outcome.out
        if redirect:
            Path(redirect).write_text(outcome.out)


@pytest.mark.parametrize("block", blocks("python"))
def test_python(block):
    exec(block, {})
    assert "assert" in block  # an example holds itself to its result


@pytest.mark.parametrize("block", blocks("toml"))
def test_presets(run, block):
    Path("mine.toml").write_text(block)
    outcome = run("convert", "fixtures/finetuned.ckpt", "--preset", "mine.toml", "--dry-run")
    assert "encoder.embed.weight  bfloat16" in outcome.out


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / target).read_text("utf-8", "replace"), re.M
        )
        assert not anchor or anchor in [anchor_of(heading) for heading in headings]
