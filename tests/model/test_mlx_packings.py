"""An MLX layer that its config doesn't list is decoded as mlx-lm loads it, or refused."""

import json
import shutil

import numpy as np
import pytest
import torch
from builders import FIXTURES, safetensors_file, write
from invariants import codes, faults, message
from quantized import assert_named_and_refused, checked, decoded, layer, parts_of, stated_in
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
def test_shapes_that_fit_one_packing_do_not_prove_it(tmp_path, case, out):
    folder = one_layer(tmp_path / "a", case, bits=4, group_size=64)
    assert_named_and_refused(folder, "nothing proves", out)


def with_half_of(part, case, folder, listed=False):
    parts = parts_of(case)
    parts[part] = parts[part].chunk(2, dim=1)[0].contiguous()
    stated = stated_in(case)
    if listed:
        stated["fc"] = dict(stated)
    write(layer(folder, parts) / "config.json", json.dumps({"quantization": stated}))
    return folder


@pytest.mark.parametrize("case", ["mlx-mxfp4", "mlx-nvfp4"])
def test_too_few_scales_are_not_taken_for_another_mode(tmp_path, case, out):
    assert_named_and_refused(with_half_of("scales", case, tmp_path / "a"), "nothing proves", out)


@pytest.mark.parametrize("case", ["mlx-mxfp4", "mlx-nvfp4"])
def test_too_few_scales_of_a_listed_layer_are_damage(tmp_path, case):
    folder = with_half_of("scales", case, tmp_path, listed=True)
    assert faults(folder) == {("quantized-parts", "missing-scale")}


@pytest.mark.parametrize("case", ["mlx-3", "mlx-4", "mlx-8"])
def test_fewer_scales_than_biases_are_damage_under_any_packing(tmp_path, case):
    assert faults(with_half_of("scales", case, tmp_path)) == {("quantized-parts", "missing-scale")}


def test_scales_that_fit_no_packing_are_damage_under_any_default(tmp_path):
    parts = parts_of("mlx-nvfp4")
    parts["scales"] = parts["scales"][:, :3].contiguous()
    config = {"quantization": {"bits": 4, "group_size": 64}}
    write(layer(tmp_path, parts) / "config.json", json.dumps(config))
    assert faults(tmp_path) == {("quantized-parts", "missing-scale")}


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
