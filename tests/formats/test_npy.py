import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import members_of, torch_file, weights, write, zip_bytes
from invariants import assert_holds, message, read

import ckptscope

ARRAYS = {
    "matrix": np.arange(12, dtype=np.float32).reshape(3, 4),
    "fortran": np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
    "big": np.arange(5, dtype=">i4"),
    "scalar": np.array(1.5, np.float16),
    "empty": np.zeros((0, 3), bool),
    "complex": np.array([1 + 2j]),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_gives_what_numpy_gives(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    with ckptscope.open(tmp_path / "a.npz") as checkpoint:
        assert checkpoint.manifest.format == "numpy"
        assert checkpoint.keys() == list(ARRAYS)
        for name, array in ARRAYS.items():
            np.testing.assert_array_equal(
                checkpoint[name], array.astype(array.dtype.newbyteorder("=")), strict=True
            )


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_array_is_named_after_its_file(tmp_path, version):
    with (tmp_path / "head.npy").open("wb") as file:
        np.lib.format.write_array(file, ARRAYS["fortran"], version)
    assert_holds(tmp_path / "head.npy", {"head": torch.from_numpy(ARRAYS["fortran"])})


def test_objects_are_not_unpickled_and_not_passed_in_silence(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(2), objects=np.array([{"a": 1}]), text=np.array(["a"]))
    manifest = read(tmp_path / "a.npz")
    assert [tensor.name for tensor in manifest.tensors] == ["w"]
    assert "pickled objects" in message(manifest, "not-checked")


def test_folders_pass_over_them(tmp_path):
    torch_file(tmp_path / "model.pt", weights())
    np.savez(tmp_path / "data.npz", **ARRAYS)
    write(tmp_path / "features.bin", (tmp_path / "data.npz").read_bytes())
    assert [Path(item.manifest.path).name for item in ckptscope.manifest(tmp_path).checkpoints] == [
        "model.pt"
    ]


def test_a_member_too_short_for_its_shape_is_malformed(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(4))
    member = members_of((tmp_path / "a.npz").read_bytes())["w.npy"]
    path = write(tmp_path / "b.npz", zip_bytes({"w.npy": member[:-8]}))
    assert "its shape disagrees" in message(read(path), "malformed")


def npy_bytes(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_folders_and_the_records_that_macos_adds_are_not_arrays(tmp_path):
    members = {"w.npy": npy_bytes(np.ones(4)), "__MACOSX/": b"", "__MACOSX/._w.npy": bytes(80)}
    manifest = read(write(tmp_path / "a.npz", zip_bytes(members)))
    assert [tensor.name for tensor in manifest.tensors] == ["w"]
    assert manifest.findings == ()


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_the_last_of_two_members_with_one_name_is_read_as_in_numpy(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, w=np.ones(2, np.float32))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("w.npy", npy_bytes(np.arange(6.0)))
    with ckptscope.open(path) as checkpoint, np.load(path) as expected:
        np.testing.assert_array_equal(checkpoint["w"], expected["w"], strict=True)
        assert checkpoint.keys() == ["w"]
