import hashlib
import json
import shutil
import subprocess
import sys

import pytest
from builders import LFS_POINTER, write

import ckptscope

FILES = {"a.bin": b"alpha" * 100, "sub dir/b é.txt": b"beta"}
A, B = (hashlib.sha256(data).hexdigest() for data in FILES.values())


@pytest.fixture
def folder(tmp_path):
    for name, data in (FILES | {".git/HEAD": b"x", ".cache/huggingface/a.lock": b""}).items():
        write(tmp_path / "model" / name, data)
    return tmp_path / "model"


def statuses(folder, against=None):
    return {file.path: file.status for file in ckptscope.verify(folder, against=against).files}


def test_hash_lines_and_records(folder, run):
    assert run("hash", folder).out == f"{A}  a.bin\n{B}  sub dir/b é.txt\n"
    assert (
        run("hash", folder / "a.bin", folder / "sub dir").out
        == f"{A}  {folder}/a.bin\n{B}  {folder}/sub dir/b é.txt\n"
    )
    record = run("hash", folder, "--json", "--revision", "v2").json
    assert (record["revision"], record["files"][0]) == (
        "v2",
        {"path": "a.bin", "bytes": 500, "sha256": A},
    )
    assert run("hash", folder / "nope", folder / "a.bin").code == 2


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs GNU sha256sum")
def test_sha256sum_accepts_a_list_that_was_written_into_the_folder(folder):
    for name in ("new\nline", " spaced ", "back\\slash"):
        write(folder / name, b"")
    with (folder / "sums.txt").open("w") as out:
        subprocess.run([sys.executable, "-m", "ckptscope", "hash", folder], stdout=out, check=True)
    checked = subprocess.run(
        ["sha256sum", "--strict", "-c", "sums.txt"], cwd=folder, capture_output=True, check=True
    )
    assert checked.stdout.count(b": OK") == 5
    assert list(statuses(folder, folder / "sums.txt").values()) == ["ok"] * 5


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
    assert (outcome.code, reason in outcome.out) == (1, True)


def test_a_missing_file_fails_and_an_extra_one_does_not(folder, run):
    write(folder / "SHA256SUMS", f"{A}  a.bin\n")
    assert (statuses(folder), run("verify", folder).code) == (
        {"a.bin": "ok", "sub dir/b é.txt": "extra"},
        0,
    )
    (folder / "a.bin").unlink()
    assert (statuses(folder)["a.bin"], run("verify", folder).code) == ("missing", 1)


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
    assert (outcome.code, words in outcome.err) == (2, True)
