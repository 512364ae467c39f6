"""A stored head stands for an embedding only where the headless side's loader would tie the two."""

import json

import pytest
import torch
import transformers
from builders import torch_file
from models import saved
from safetensors.torch import save_file

import ckptscope

EMBEDDING = torch.arange(32.0).reshape(8, 4)
VERSION_4 = {"transformers_version": "4.44.0"}
TIES = {"tie_word_embeddings": True}
UNTIES = {"tie_word_embeddings": False}


def folder(path, settings, has_head):
    path.mkdir()
    tensors = {"model.embed_tokens.weight": EMBEDDING}
    if has_head:
        tensors["lm_head.weight"] = EMBEDDING.clone()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"model_type": "own"} | settings))
    return path


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        (TIES, "equivalent"),
        (UNTIES, "different"),
        ({}, "different"),
        ({"transformers_version": "5.0.0"}, "different"),
        (VERSION_4, "equivalent"),  # which leaves the flag out when it is true
        (VERSION_4 | UNTIES, "different"),
        (VERSION_4 | {"text_config": {"model_type": "llama", "hidden_size": 4}}, "different"),
    ],
    ids=str,
)
def test_the_config_of_the_headless_side_decides(tmp_path, settings, verdict):
    with_head = folder(tmp_path / "a", {}, has_head=True)
    headless = folder(tmp_path / "b", settings, has_head=False)
    assert ckptscope.diff(with_head, headless).verdict == verdict
    assert ckptscope.diff(headless, with_head).verdict == verdict


def test_a_head_that_its_own_config_unties_is_lost_on_the_other_side(tmp_path):
    with_head = folder(tmp_path / "a", UNTIES, has_head=True)
    headless = folder(tmp_path / "b", TIES, has_head=False)
    assert ckptscope.diff(with_head, headless).verdict == "different"


def test_an_untied_head_leaves_the_embeddings_tied_to_each_other(tmp_path):
    """As in Flan-T5, whose encoder and decoder share one embedding."""
    config = transformers.T5Config(vocab_size=16, d_model=8, d_ff=8, d_kv=4, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(16, 8))
    stored_once = saved(model, tmp_path / "t5")
    (stored_once / "config.json").write_text(json.dumps(config.to_dict() | UNTIES))
    under_every_name = torch_file(tmp_path / "t5.pt", model.state_dict())
    assert ckptscope.diff(under_every_name, stored_once).verdict == "equivalent"
