import hashlib
import shutil
import subprocess
import sys

import pytest
from builders import write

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
    assert record["revision"] == "v2"
    assert record["files"][0] == {"path": "a.bin", "bytes": 500, "sha256": A}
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


def test_a_folders_own_list_is_left_out(folder):
    write(folder / "SHA256SUMS", f"{A}  a.bin\n")
    assert [file.path for file in ckptscope.hash(folder).files] == list(FILES)
