import itertools
import os
import signal
from pathlib import Path

import pytest
from builders import torch_file, weights

import ckptscope
from ckptscope.sources.output import staged, write_whole


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def versions(tmp_path):
    """A folder with the shards of one model, and a second model with its own shards' bytes."""
    old, new = (torch_file(tmp_path / f"{seed}.pt", weights(seed=seed)) for seed in (0, 1))
    for source, folder in ((old, "out"), (new, "expected")):
        ckptscope.convert(source, tmp_path / folder, max_shard_size=100)
    return new, contents(tmp_path / "out"), contents(tmp_path / "expected")


def at_rename(monkeypatch, number, action):
    calls, replace = itertools.count(), Path.replace

    def replace_or_act(self, target):
        if next(calls) == number:
            action()
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_or_act)


@pytest.mark.parametrize("number", range(8))
def test_a_signal_among_the_renames_waits_for_all_of_them(tmp_path, versions, monkeypatch, number):
    source, _, new = versions
    at_rename(monkeypatch, number, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ckptscope.convert(source, tmp_path / "out", max_shard_size=100, force=True)
    assert contents(tmp_path / "out") == new


@pytest.mark.parametrize("number", range(8))
def test_a_rename_that_fails_undoes_the_others(tmp_path, versions, monkeypatch, number):
    source, old, _ = versions
    at_rename(monkeypatch, number, lambda: os.rename("absent", "nowhere"))
    with pytest.raises(ckptscope.AccessError):
        ckptscope.convert(source, tmp_path / "out", max_shard_size=100, force=True)
    assert contents(tmp_path / "out") == old


def test_files_are_synced_before_they_are_renamed(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append("sync"))
    at_rename(monkeypatch, 0, lambda: events.append("rename"))
    write_whole(tmp_path / "a", b"data", force=False)
    assert events == ["sync", "rename", "sync"]


def test_of_two_unforced_writers_one_is_refused(tmp_path):
    with pytest.raises(ckptscope.UsageError, match="exists already"), staged(force=False) as slower:
        with slower.create(tmp_path / "a") as file:
            file.write(b"slower")
        write_whole(tmp_path / "a", b"quicker", force=False)
    assert contents(tmp_path) == {"a": b"quicker"}
