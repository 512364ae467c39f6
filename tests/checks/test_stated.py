"""What a config says of the whole model: that its head is tied, and its dtype."""

import pytest
import torch
from invariants import faults, rules
from models import edit_json, edit_tensors, llama, saved

import ckptscope

TIED_HEAD = {("tied-head", "config-mismatch")}


@pytest.fixture
def folder(tmp_path):
    return saved(llama(num_hidden_layers=3), tmp_path / "model")


def checked(folder, **options):
    (result,) = ckptscope.check(folder, **options).checkpoints
    return result


def test_a_head_that_is_said_to_be_tied_and_differs(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert faults(folder) == TIED_HEAD


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, set()), (torch.float16, set()), (torch.float8_e5m2, TIED_HEAD)],
    ids=["a copy", "a cast", "a cast in which the values vanish"],
)
def test_a_tied_head_that_is_stored_again(folder, dtype, expected):
    def store_again(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        if dtype is torch.float8_e5m2:
            embedding *= 1e-3
        tensors["lm_head.weight"] = embedding.to(dtype, copy=True)

    edit_tensors(folder / "model.safetensors", store_again)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert faults(folder) == expected


def test_a_tied_head_that_is_cut_off_is_not_checked(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:10_000])
    assert "tied head" not in " ".join(checked(folder).checked)


def test_a_tied_head_is_not_claimed_under_quick(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    result = checked(folder, quick=True)
    assert ("tied-head", "not-checked") in rules(result.manifest)
    assert "tied head" not in " ".join(result.checked)


def test_another_dtype_is_a_note(folder):
    edit_json(folder / "config.json", dtype="bfloat16")
    assert ("stated-dtype", "settings-differ") in rules(checked(folder).manifest, "note")
