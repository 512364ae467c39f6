"""Programs written against the last release, and files stored with it, keep working."""

import json
import re
import shlex
import shutil

import pytest
import surface
from cases import CASES, HERE, file_name, lay_out, written
from differences import csv_breaks, json_breaks, lost_facts

# These print data for other programs, so their text is pinned to the letter.
EXACT = re.compile(r"hash .*|meta \S+ \S+")


def recorded(name):
    return json.loads((HERE / "recorded" / name).read_text())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    lay_out(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    shutil.rmtree(tmp_path / "pairs")


@pytest.mark.parametrize("case", CASES)
def test_text(case, run, folder):
    # Several checkpoints get a line each, and the rest of what the release printed on request.
    detail = ["--verbose"] if case.startswith("check ") else []
    release, outcome = recorded(file_name(case)), run(*shlex.split(case), *detail)
    assert outcome.code == release["exit"][0]
    assert list(json_breaks(release["written"], written(folder))) == []
    if EXACT.fullmatch(case):
        assert outcome.out == release["text"]
    elif "--csv" in case:
        assert csv_breaks(release["text"], outcome.out) == []
    else:
        assert lost_facts(release["text"], outcome.out) == []


@pytest.mark.parametrize("case", CASES)
def test_json(case, run):
    release, outcome = recorded(file_name(case)), run(*shlex.split(case), "--json")
    assert outcome.code == release["exit"][1]
    assert list(json_breaks(release["json"], outcome.json if outcome.out else None)) == []


def test_flags():
    assert lost(recorded("surface.json")["flags"], surface.flags()) == {}


def test_python_names():
    release, now = recorded("surface.json"), json.loads(json.dumps(surface.python_names()))
    assert set(release["exported"]) <= set(now["exported"])
    assert lost(release["attributes"], now["attributes"]) == {}
    assert lost(release["bases"], now["bases"]) == {}
    for name, fields in release["fields"].items():
        assert now["fields"][name][: len(fields)] == fields
    for name, old in release["signatures"].items():
        new = now["signatures"][name]
        assert new["positional"][: len(old["positional"])] == old["positional"]
        assert old["defaults"].items() <= new["defaults"].items()


def lost(old, new):
    return {key: gone for key, names in old.items() if (gone := set(names) - set(new[key]))}
