"""An MLX layer that its config doesn't list is decoded as mlx-lm loads it, or refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import FIXTURES, safetensors_file, write
from invariants import codes, message
from quantized import KNOWN, assert_named_and_refused, checked, decoded, layer, parts_of
from safetensors.torch import load_file

UNLISTED = FIXTURES / "mlx_unlisted"
EXPECTED = dict(np.load(UNLISTED.with_suffix(".npz")))
LAYER = "model.layers.0."


def edited(folder, change, **settings):
    shutil.copytree(UNLISTED, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    safetensors_file(folder / "model.safetensors", tensors)
    config = json.loads((folder / "config.json").read_text())
    write(folder / "config.json", json.dumps(config | settings))
    return folder


def one_layer(folder, case, **stated):
    write(layer(folder, parts_of(case)) / "config.json", json.dumps({"quantization": stated}))
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_a_layer_decodes_as_mlx_lm_loads_it(name):
    expected = EXPECTED[name]
    np.testing.assert_allclose(decoded(UNLISTED, name)[: len(expected)], expected, atol=1e-7)


def test_such_a_model_is_sound():
    assert codes(checked(UNLISTED), "error", "warning") == set()


@pytest.mark.parametrize("case", ["mlx-3", "mlx-mxfp4", "mlx-nvfp4"])
def test_shapes_that_fit_one_packing_prove_it(tmp_path, case):
    folder = one_layer(tmp_path, case, bits=4, group_size=64)
    np.testing.assert_array_equal(decoded(folder), decoded(KNOWN / case))


def test_shapes_that_fit_two_packings_are_refused(tmp_path, out):
    folder = one_layer(tmp_path / "a", "mlx-6", bits=4, group_size=64)
    assert_named_and_refused(folder, "3 bits in groups of 64 or 6 bits in groups of 32", out)


def test_a_listed_layer_is_held_to_its_entry(tmp_path):
    folder = one_layer(tmp_path, "mlx-3", bits=3, group_size=32, fc={"bits": 4, "group_size": 32})
    assert codes(checked(folder), "error") == {"missing-scale"}


def test_scales_that_do_not_fit_a_known_width_are_damage(tmp_path):
    def cut(tensors):
        for name in ("scales", "biases"):
            path = f"{LAYER}self_attn.k_proj.{name}"
            tensors[path] = tensors[path][:, :1].clone()
        path = f"{LAYER}self_attn.k_proj.weight"
        tensors[path] = tensors[path][:, :3].clone()

    assert "k_proj" in message(checked(edited(tmp_path, cut)), "missing-scale")


def test_the_default_is_not_trusted_once_a_layer_like_it_differs(tmp_path, out):
    def add_layer(tensors):
        tensors.update({f"fc.{name}": value for name, value in parts_of("mlx-8").items()})

    assert_named_and_refused(edited(tmp_path / "a", add_layer), "(fc.weight)", out)


@pytest.mark.parametrize(
    ("added", "settings", "name"),
    [
        ({}, {"hidden_size": 256}, "q_proj"),
        ({}, {"head_dim": 32}, "o_proj"),
        ({f"{LAYER}hidden_norm.weight": torch.ones(128)}, {}, "q_proj"),
    ],
)
def test_a_width_that_is_in_doubt_proves_nothing(tmp_path, added, settings, name):
    folder = edited(tmp_path, lambda tensors: tensors.update(added), **settings)
    doubted = [item.tensors for item in checked(folder).findings if item.code == "not-checked"]
    assert f"{LAYER}self_attn.{name}.weight" in {tensor for some in doubted for tensor in some}
