import hashlib
import json
import os
import subprocess
import sys

import pytest
from builders import LFS_POINTER, write

import ckptscope
from ckptscope.commands.references import Hashes
from ckptscope.userfiles.checksum_lists import Expected

FILES = {"a.bin": b"alpha" * 100, "sub dir/b é.txt": b"beta"}


A, B = (hashlib.sha256(data).hexdigest() for data in FILES.values())


@pytest.fixture
def folder(tmp_path):
    for name, data in (FILES | {".git/HEAD": b"x", ".cache/huggingface/a.lock": b""}).items():
        write(tmp_path / "model" / name, data)
    return tmp_path / "model"


def statuses(folder, against=None):
    return {file.path: file.status for file in ckptscope.verify(folder, against=against).files}


@pytest.mark.parametrize(
    "data",
    [
        f"{A}  a.bin\n{B}  sub dir/b é.txt".encode(),
        f"{A} *./a.bin\r\n\r\n# note\r\n{B.upper()} *sub dir\\b é.txt\r\n".encode("utf-8-sig"),
        f"SHA256 (a.bin) = {A}\nSHA2-256(sub dir/b é.txt)= {B}\n".encode(),
        f"{A}  .\\a.bin\r\n{B}  .\\sub dir\\b é.txt\r\n".encode("utf-16"),
        f"{A}\ta.bin\n{B} sub dir/b é.txt \n".encode("utf-16-be"),
        f"{A}  a.bin\n{B}  sub dir/b é.txt\n".encode("cp1252"),
        f"{A}  a.bin\n{B}  sub dir/b e\u0301.txt\n".encode(),
        json.dumps(
            {
                "schema": 1,
                "record_version": 1,
                "files": [
                    {"path": path, "bytes": len(data), "sha256": digest}
                    for (path, data), digest in zip(FILES.items(), (A, B), strict=True)
                ],
            }
        ).encode("utf-16"),
    ],
    ids=["gnu", "windows", "bsd", "powershell", "no mark", "ansi", "decomposed", "record"],
)
def test_lists_as_people_save_them(folder, data):
    write(folder / "SHA256SUMS", data)
    assert list(statuses(folder).values()) == ["ok", "ok"]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (LFS_POINTER, "Git LFS pointer"),
        (b"alpha" * 98, "10 bytes short"),
        (b"alpha" * 101, "5 bytes too long"),
        (b"omega" * 100, "the right size"),
    ],
)
def test_a_mismatch_is_explained(tmp_path, folder, run, data, reason):
    record = write(tmp_path / "record.json", run("hash", folder, "--json").out)
    write(folder / "a.bin", data)
    outcome = run("verify", folder, "--against", record)
    assert outcome.code == 1
    assert reason in outcome.out


def test_a_missing_file_fails_and_an_extra_one_does_not(folder, run):
    write(folder / "SHA256SUMS", f"{A}  a.bin\n")
    assert statuses(folder) == {"a.bin": "ok", "sub dir/b é.txt": "extra"}
    assert run("verify", folder).code == 0
    (folder / "a.bin").unlink()
    assert statuses(folder)["a.bin"] == "missing"
    assert run("verify", folder).code == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("# nothing\n", "lists no files"),
        ('{"files": []}', "lists no files"),
        ('{"files": 3}', "not a hash record"),
        (f"{A}  ../a.bin", "outside the folder"),
        (f"{A}  /etc/hostname", "outside the folder"),
        (f"{A}  a.bin\n{A[:32]}  b", "line 2"),
        (f"{A}  a.bin\n{B}  ./a.bin", "twice"),
    ],
)
def test_lists_that_are_refused(folder, run, text, words):
    write(folder / "SHA256SUMS", text)
    outcome = run("verify", folder)
    assert outcome.code == 2
    assert words in outcome.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs names that are no text")
def test_a_list_with_a_name_that_is_not_utf_8(folder):
    write(folder / os.fsdecode(b"caf\xe9\x81.bin"), b"x")
    listed = subprocess.run(
        [sys.executable, "-m", "ckptscope", "hash", folder], capture_output=True
    ).stdout
    write(folder / "SHA256SUMS", listed)
    assert set(statuses(folder).values()) == {"ok"}


def test_the_right_hash_with_another_size_is_a_mismatch(tmp_path, folder):
    record = ckptscope.hash(folder).to_json()
    record["files"][0]["bytes"] += 1
    against = write(tmp_path / "record.json", json.dumps(record))
    assert statuses(folder, against)["a.bin"] == "mismatch"


@pytest.mark.parametrize(
    ("downloaded", "left", "status"),
    [
        (["m-00001-of-00002.gguf"], ["m-00002-of-00002.gguf"], "missing"),
        (["m-00001-of-00001.gguf"], ["other-00001-of-00001.gguf"], "not-downloaded"),
        (["m.onnx"], ["m.onnx_data", "m.safetensors"], "missing"),
        (["m.onnx"], ["m.safetensors"], "not-downloaded"),
        ([], ["weights.unknown"], "missing"),
        (["README.md"], ["weights.unknown"], "not-downloaded"),
    ],
)
def test_what_was_left_on_the_hub(tmp_path, monkeypatch, downloaded, left, status):
    for name in downloaded:
        write(tmp_path / name, FILES["a.bin"])
    files = [Expected(name, A) for name in (*downloaded, *left)]
    hashes = Hashes("hf://org/name", files, revision=None, is_from_hub=True)
    monkeypatch.setattr("ckptscope.commands.verify.find_hashes", lambda *arguments: hashes)
    assert statuses(tmp_path)[left[-1]] == status
