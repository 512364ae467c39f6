import io
import zipfile

import pytest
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
from invariants import assert_holds, codes, message, read

import ckptscope


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("save", [torch_file, safetensors_file, onnx_file, gguf_file])
def test_a_zip_that_holds_one_checkpoint(tmp_path, save, compression):
    inner = save(tmp_path / "inner", weights()).read_bytes()
    path = write(
        tmp_path / "a.zip", zip_bytes({"run/model.bin": inner, "README.md": b"hello"}, compression)
    )
    assert_holds(path, weights())
    assert ckptscope.check(path).ok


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
