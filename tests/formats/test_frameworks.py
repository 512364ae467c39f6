"""Files that Paddle, JAX, Flax, MLX and joblib wrote, against what their own loaders gave."""

import json
import pickle
import shutil

import numpy as np
import pytest
from builders import FIXTURES, write
from invariants import codes, read
from safetensors.torch import load_file

import ckptscope

FOLDER = FIXTURES / "frameworks"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
MARKED_AS_PADDLE = [
    "state.pdparams",
    "nested.pdparams",
    "list.pdparams",
    "sliced.pdparams",
    "adam.pdopt",
]


def described(path):
    with ckptscope.open(path, all=True) as checkpoint:
        return {
            name: {"dtype": array.dtype.name, "values": array.astype(np.float32).tolist()}
            for name, array in checkpoint.items()
        }


@pytest.mark.parametrize("name", EXPECTED)
def test_dtypes_and_values_are_the_loaders(name):
    assert described(FOLDER / name) == EXPECTED[name]


@pytest.mark.parametrize("name", EXPECTED)
def test_they_raise_no_alarm(name):
    assert ckptscope.check(FOLDER / name, strict=True).ok


@pytest.mark.parametrize("name", EXPECTED)
def test_a_conversion_has_the_loaders_values(name, out):
    ckptscope.convert(FOLDER / name, out, all=True)
    converted = {key: tensor.float().tolist() for key, tensor in load_file(out).items()}
    assert converted == {key: tensor["values"] for key, tensor in EXPECTED[name].items()}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_file_equals_its_conversion(name, out):
    ckptscope.convert(FOLDER / name, out, all=True)
    assert ckptscope.diff(FOLDER / name, out, all=True).verdict == "identical"


@pytest.mark.parametrize("name", EXPECTED)
def test_a_cut_file_is_called_truncated(tmp_path, name):
    data = (FOLDER / name).read_bytes()
    assert "truncated" in codes(read(write(tmp_path / name, data[:-20])))


@pytest.mark.parametrize("name", MARKED_AS_PADDLE)
def test_paddle_is_known_by_its_content(tmp_path, name):
    renamed = shutil.copy(FOLDER / name, tmp_path / "weights.bin")
    assert read(renamed).format == "paddle"
    assert described(renamed) == EXPECTED[name]


def test_paddles_tables_are_no_metadata():
    assert read(FOLDER / "sliced.pdparams").metadata == {}


def test_slices_that_do_not_add_up_are_malformed(tmp_path):
    saved = pickle.loads((FOLDER / "sliced.pdparams").read_bytes())
    saved["UnpackBigParamInfor@@"]["weight"]["slices"].pop()
    assert codes(read(write(tmp_path / "a.pdparams", pickle.dumps(saved)))) == {"malformed"}


def test_a_folder_opens_paddles_weights_and_not_its_optimizer(tmp_path):
    for name in ("state.pdparams", "adam.pdopt"):
        shutil.copy(FOLDER / name, tmp_path)
    assert ckptscope.read_manifest(tmp_path).path.endswith("state.pdparams")


def test_uint16_stays_uint16_in_any_other_pickle(tmp_path):
    path = write(tmp_path / "a.pkl", pickle.dumps([("ids", np.arange(3, dtype=np.uint16))]))
    assert [tensor.dtype for tensor in read(path).tensors] == ["uint16"]
