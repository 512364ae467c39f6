import io
import zipfile

import pytest
import torch
from builders import (
    gguf_file,
    onnx_file,
    safetensors_file,
    torch_bytes,
    torch_file,
    weights,
    write,
    zip_bytes,
)
from invariants import assert_holds, codes, faults, message, read, rows, torch_rows
from models import llama, saved

import ckptscope


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("save", [torch_file, safetensors_file, onnx_file, gguf_file])
def test_a_zip_that_holds_one_checkpoint(tmp_path, save, compression):
    inner = save(tmp_path / "inner", weights()).read_bytes()
    path = write(
        tmp_path / "a.zip", zip_bytes({"run/model.bin": inner, "README.md": b"hello"}, compression)
    )
    assert ckptscope.diff(weights(), path).verdict in ("identical", "equivalent")
    assert sorted(rows(read(path))) == sorted(torch_rows(weights()))
    assert ckptscope.check(path).ok


@pytest.mark.parametrize("name", ["model.zip", "model.pth"])
@pytest.mark.parametrize("member", ["model.pth", "run/model.pth"])
def test_a_zip_around_a_torch_file_is_named_as_what_torch_refuses(tmp_path, name, member):
    path = write(tmp_path / name, zip_bytes({member: torch_bytes(weights())}))
    with pytest.raises(RuntimeError):
        torch.load(path)
    assert faults(path) == {("file-structure", "loader-refuses")}
    assert f"around {member}, and torch.load refuses it" in message(read(path), "loader-refuses")
    assert "unzip it" in message(read(path), "loader-refuses")


def test_a_zip_that_a_loader_would_take_fails_once(tmp_path):
    folder = saved(llama(), tmp_path / "model")
    (folder / "model.safetensors").unlink()
    write(folder / "pytorch_model.bin", zip_bytes({"model.pth": torch_bytes(llama().state_dict())}))
    (result,) = ckptscope.check(folder).checkpoints
    assert [(item.code, item.severity) for item in result.faults] == [("loader-refuses", "error")]


@pytest.mark.parametrize(("name", "is_reported"), [("a.zip", False), ("a.safetensors", True)])
def test_a_zip_around_another_format_is_reported_once_it_is_renamed(tmp_path, name, is_reported):
    inner = safetensors_file(tmp_path / "inner", weights()).read_bytes()
    path = write(tmp_path / name, zip_bytes({"model.safetensors": inner}))
    assert ("loader-refuses" in codes(read(path))) == is_reported


@pytest.mark.parametrize("mark", ["_stable_baselines3_version", "MAR-INF/MANIFEST.json"])
def test_an_archive_that_its_maker_opens_is_sound(tmp_path, mark):
    path = write(tmp_path / "a.zip", zip_bytes({"policy.pth": torch_bytes(weights()), mark: b"2"}))
    assert_holds(path, weights())


def test_a_flipped_bit_in_the_wrapper_is_found(tmp_path):
    inner = safetensors_file(tmp_path / "inner", weights()).read_bytes()
    data = bytearray(zip_bytes({"model.safetensors": inner}))
    data[len(inner)] ^= 1
    assert codes(
        ckptscope.check(write(tmp_path / "a.zip", data)).checkpoints[0].manifest, "error"
    ) == {"checksum-mismatch"}


def test_an_unzipped_checkpoint_is_read_and_torch_needs_the_archive(tmp_path):
    zipfile.ZipFile(io.BytesIO(torch_bytes(weights()))).extractall(tmp_path / "model")
    for target in (tmp_path / "model", tmp_path / "model/archive/data.pkl"):
        assert ckptscope.diff(weights(), target).verdict == "identical"
        assert "needs the archive" in message(read(target), "loader-refuses")
    (tmp_path / "model/archive/data/2").unlink()
    assert codes(read(tmp_path / "model"), "error") == {"missing-file"}


def test_a_zip_with_a_name_twice_is_not_unwrapped(tmp_path):
    inner = safetensors_file(tmp_path / "inner", weights()).read_bytes()
    members = [("model.safetensors", inner), ("config.json", b"{}"), ("config.json", b"[]")]
    assert codes(read(write(tmp_path / "a.zip", zip_bytes(members)))) == {"unknown-format"}
