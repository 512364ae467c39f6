import os
import subprocess
import sys
from pathlib import PurePath

import pytest
import torch
from builders import sharded, torch_file, weights

import ckptscope
from ckptscope.sources.local import LocalPath


def test_a_file_that_is_rewritten_in_place_gives_no_blend(tmp_path):
    path = torch_file(tmp_path / "last.ckpt", weights())
    os.utime(path, (1, 1))
    with ckptscope.open(path) as checkpoint:
        torch_file(path, weights(seed=1))
        with pytest.raises(ckptscope.AccessError, match="changed while"):
            checkpoint.read("embed.weight")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on open files")
def test_more_shards_than_a_process_may_open(tmp_path):
    state = {f"w{n}": torch.full((2,), float(n)) for n in range(163)}
    sides = [sharded(tmp_path / name, state, 163) for name in "ab"]
    command = [
        "sh",
        "-c",
        'ulimit -n 128 && exec "$@"',
        "sh",
        sys.executable,
        "-m",
        "ckptscope",
        "diff",
        *sides,
    ]
    assert "identical: 163 equal" in subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize(("name", "code"), [("lost+found", 0), ("private", 2)])
def test_an_unreadable_subfolder_stops_nothing(tmp_path, run, monkeypatch, name, code):
    torch_file(tmp_path / "model.pt", weights())
    (tmp_path / name).mkdir()
    scandir = os.scandir

    def refusing(folder):
        if str(folder).endswith(name):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    assert run("inspect", tmp_path).code == 0
    for command in ("check", "manifest", "hash"):
        outcome = run(command, tmp_path)
        assert "model.pt" in outcome.out
        assert outcome.code == code


@pytest.mark.parametrize("path", ["a/b", "a/b/", "a/b/.", "a/b/..", "..", ".", "./", "/", "a//"])
def test_a_name_is_as_in_pathlib(path):
    assert LocalPath(path).name == PurePath(path).name
