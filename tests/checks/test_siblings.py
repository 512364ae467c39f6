"""In a model whose class is not known, one layer that is unlike all the others."""

import pytest
from invariants import faults
from models import edit_json, edit_tensors, llama, saved

MISSING = {("layers-alike", "missing-weights")}


@pytest.fixture
def folder(tmp_path):
    edit_json(saved(llama(num_hidden_layers=5), tmp_path) / "config.json", model_type="novel")
    return tmp_path


def remove(folder, *words):
    def change(tensors):
        for name in [name for name in tensors if any(word in name for word in words)]:
            del tensors[name]

    edit_tensors(folder / "model.safetensors", change)


@pytest.mark.parametrize("word", ["layers.2.mlp.up_proj", "layers.2.mlp", "layers.2."])
def test_an_inner_layer_that_has_lost_something(folder, word):
    remove(folder, word)
    assert faults(folder) == MISSING


@pytest.mark.parametrize(
    "words",
    [["0.input_layernorm"], ["4.mlp"], ["1.mlp", "3.mlp"], ["up_proj"]],
    ids=["the first", "the last", "every other", "all"],
)
def test_layers_that_may_differ_by_design(folder, words):
    remove(folder, *words)
    assert faults(folder) == set()


def test_a_transposed_tensor(folder):
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(folder / "model.safetensors", lambda own: own.update({name: own[name].t()}))
    assert faults(folder) == {("layers-alike", "config-mismatch")}


def test_a_known_class_says_it_alone(folder):
    edit_json(folder / "config.json", model_type="llama")
    remove(folder, "layers.2.mlp")
    assert faults(folder) == {("tensors-fit", "missing-weights")}
