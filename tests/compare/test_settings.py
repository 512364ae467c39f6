"""Settings, compared between configs and GGUFs."""

import json

import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file, write
from models import edit_json, llama, saved, with_tokenizer

import ckptscope

TENSORS = {"token_embd.weight": torch.ones(96, 32)}


def differing(a, b):
    return {row["name"]: (row["a"], row["b"]) for row in ckptscope.diff(a, b).to_json()["settings"]}


@pytest.mark.parametrize("pair", sorted(FIXTURES.glob("pairs/*")), ids=lambda path: path.name)
def test_real_conversions(pair):
    comparison = ckptscope.diff(pair / "hf", pair / "BF16.gguf")
    assert comparison.settings_compared
    # That converter wrote no RoPE base for Mixtral, so llama.cpp runs it with 10,000.
    assert [row.name for row in comparison.settings] == ["rope_theta"] * (pair.name == "mixtral")


def test_a_gguf_with_other_settings_than_its_source(tmp_path):
    folder = with_tokenizer(
        saved(llama(rope_theta=1e6), tmp_path / "hf"), eos_token="t3", chat_template="{{ a }}<end>"
    )
    fields = {
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": "{{ a }}",
        "llama.block_count": 2,
    }
    assert differing(folder, gguf_file(tmp_path / "model.gguf", TENSORS, fields=fields)) == {
        "rope_theta": (1e6, 1e4),
        "eos_token_id": (3, 2),
        "chat_template": ("{{ a }}<end>", "{{ a }}"),
    }


def test_two_ggufs_token_lists(tmp_path):
    a, b = (
        gguf_file(
            tmp_path / f"{last}.gguf",
            TENSORS,
            fields={"tokenizer.ggml.tokens": [*map(str, range(95)), last]},
        )
        for last in "xy"
    )
    assert list(differing(a, b)) == ["tokens"]


def test_settings_change_the_exit_code_only_when_asked(tmp_path, run):
    a, b = (saved(llama(), tmp_path / name) for name in "ab")
    edit_json(b / "config.json", max_position_embeddings=128, transformers_version="0")
    outcome = run("diff", a, b)
    assert outcome.code == 0
    assert "identical: 21 equal · 1 setting differs" in outcome.out
    assert run("diff", a, b, "--expect-same-settings").code == 1


def test_meta_on_a_folder_shows_its_config(run):
    assert "config.model_type" in run("meta", FIXTURES / "llm").out


def test_a_config_with_tokens_of_its_own(tmp_path):
    edit_json(saved(llama(), tmp_path) / "config.json", tokens={"a": 1})
    assert "tokens" in differing(tmp_path, FIXTURES / "llm.gguf")


@pytest.mark.parametrize("config", [{}, {"added_tokens_decoder": {}}], ids=["older", "newer"])
@pytest.mark.parametrize("role", ["eos", "pad"], ids=["in both files", "only in the map"])
def test_special_tokens_are_those_that_transformers_takes(tmp_path, config, role):
    folder = with_tokenizer(saved(llama(), tmp_path), eos_token="t3")
    edit_json(folder / "tokenizer_config.json", **config)
    write(folder / "special_tokens_map.json", json.dumps({f"{role}_token": "t5"}))
    setting = f"{role}_token_id"
    expected = getattr(transformers.AutoTokenizer.from_pretrained(folder), setting)
    with ckptscope.open(folder) as checkpoint:
        assert checkpoint.model.tokenizer.special_ids.get(setting) == expected
