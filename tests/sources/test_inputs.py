"""No command writes over a file that it read, even with --force."""

import os
import shutil

import pytest
from builders import FIXTURES, sharded, torch_file, weights, write
from models import with_tokenizer

import ckptscope
from ckptscope.checks import non_finite

DIFF = ["diff", "base", "twice", "--adapter", "lora", "--map", "names.txt", "--write-map"]
REPORT = ["report", "base", "--against", "twice", "-o"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "tuning", tmp_path, dirs_exist_ok=True)
    with_tokenizer(tmp_path / "base")
    write(tmp_path / "names.txt", "model.norm.weight -> model.norm.weight\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "victim"),
    [
        (DIFF, "lora/adapter_model.safetensors"),
        (DIFF, "lora/adapter_config.json"),
        (DIFF, "names.txt"),
        (DIFF, "base/config.json"),
        (DIFF, "twice/config.json"),
        (DIFF, "base/tokenizer.json"),
        (REPORT, "base/config.json"),
        (REPORT, "base/tokenizer_config.json"),
        (REPORT, "twice/config.json"),
        (REPORT, "twice/model.safetensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_an_input_is_refused_as_output(run, folder, command, victim):
    before = (folder / victim).read_bytes()
    outcome = run(*command, victim, "--force")
    assert outcome.code == 2
    assert f"{victim} is an input" in outcome.err
    assert (folder / victim).read_bytes() == before


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_known_under_another_name(run, link):
    link("base/config.json", "page.html")
    assert "is an input" in run(*REPORT, "page.html", "--force").err


def test_an_index_is_an_input(run, folder):
    sharded(folder / "shards", weights())
    outcome = run("report", "shards", "-o", "shards/model.safetensors.index.json", "--force")
    assert "is an input" in outcome.err


def test_what_an_earlier_command_read_may_be_replaced():
    session = ckptscope.Session()
    ckptscope.convert("base", "copy.safetensors", session=session)
    assert ckptscope.diff("base", "copy.safetensors", session=session).ok
    assert ckptscope.convert("twice", "copy.safetensors", force=True, session=session).ok


def test_an_earlier_output_beside_the_source_may_be_replaced(folder):
    source = torch_file(folder / "run/last.pt", weights())
    ckptscope.convert(source, "run/out.safetensors", max_shard_size=100)
    assert ckptscope.convert(source, "run/out.safetensors", max_shard_size=100, force=True).ok


def test_an_earlier_map_inside_a_models_folder_may_be_replaced(run):
    command = ["diff", "base", "base", "--write-map", "base/port.map", "--force"]
    assert run(*command).code == 0
    assert run(*command).code == 0


def test_a_report_that_could_not_finish_keeps_the_older_page(run, folder, monkeypatch):
    def killed(*arguments):
        raise ckptscope.AccessError("a worker process was killed")

    page = write(folder / "page.html", "the good page")
    monkeypatch.setattr(non_finite, "scan", killed)
    outcome = run("report", "base", "-o", page, "--force")
    assert outcome.code == 2
    assert "a worker process was killed" in outcome.err
    assert page.read_text() == "the good page"
