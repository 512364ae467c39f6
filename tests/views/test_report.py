"""The file that `report` writes. `test_report_page.py` opens it in browsers."""

import re

import torch
from builders import FIXTURES, safetensors_file, weights, write

import ckptscope


def test_no_local_path_and_no_secret(tmp_path, server):
    metadata = {
        "data": "/cluster/alice/set.csv",
        "log": "see /home/alice/log.txt",
        "line": "--data /fsx/alice/set /home/alice",
        "from": "https://h/x?token=alice",
    }
    local = safetensors_file(tmp_path / "alice's files/new/model.safetensors", weights(), metadata)
    safetensors_file(server.root / "old.safetensors", weights(seed=1))
    ckptscope.report(
        local, tmp_path / "page.html", against=f"{server.url}/old.safetensors?signature=alice"
    )
    text = (tmp_path / "page.html").read_text("utf-8")
    assert "new/model.safetensors" in text
    assert not re.search(f"alice|{tmp_path}", text)


def test_quick_reads_no_values(tmp_path, bytes_read):
    ckptscope.report(
        safetensors_file(tmp_path / "m.safetensors", {"w": torch.ones(1000, 1000)}),
        tmp_path / "page.html",
        quick=True,
    )
    assert sum(bytes_read) < 1_000_000


def test_nothing_is_overwritten_unasked(tmp_path, run):
    page = write(tmp_path / "page.html", "mine")
    assert run("report", FIXTURES / "tuning/base", "-o", page).code == 2
    assert page.read_text() == "mine"
    assert run("report", FIXTURES / "tuning/base", "-o", page, "--force").code == 0
