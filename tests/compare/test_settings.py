"""Settings, compared between configs and GGUFs."""

import json

import pytest
import torch
import transformers
from builders import FIXTURES, gguf_file, write
from models import LLAMA, edit_json, gpt2, llama, remove_settings, saved, tiny, with_tokenizer

import ckptscope
from ckptscope.model.tokenizer.from_gguf import GgufTokenizer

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
        "tokenizer": ("present", None),
    }


def test_a_ggufs_unreadable_tokenizer_is_not_taken_for_an_absent_one(tmp_path, monkeypatch):
    def fail(self, key):
        raise ckptscope.AccessError("the connection was lost")

    monkeypatch.setattr(GgufTokenizer, "_full_value", fail)
    a, b = (gguf_file(tmp_path / name, TENSORS) for name in ("a.gguf", "b.gguf"))
    assert "not compared: the connection was lost" in " ".join(ckptscope.diff(a, b).causes)
    with pytest.raises(ckptscope.AccessError):
        ckptscope.diff(a, b, expect_same_settings=True)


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
    a, b = (with_tokenizer(saved(llama(), tmp_path / name)) for name in "ab")
    edit_json(a / "config.json", tokens={"a": 1})
    assert differing(a, b) == {"tokens": ({"a": 1}, None)}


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


def gemma_3(**changes):
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=LLAMA | changes, vision_config=vision)
    return transformers.Gemma3ForConditionalGeneration(config)


@pytest.mark.parametrize("head_dim", [8, 256])
def test_an_absent_setting_has_the_default_of_its_class(tmp_path, head_dim):
    a, b = (saved(gemma_3(head_dim=head_dim), tmp_path / name) for name in "ab")
    remove_settings(b, "head_dim")
    default = transformers.AutoConfig.from_pretrained(b).text_config.head_dim
    assert differing(a, b) == ({} if head_dim == default else {"head_dim": (head_dim, default)})


def test_a_default_of_the_language_model_hides_no_end_token_of_the_whole(tmp_path):
    a, b = (remove_settings(saved(gemma_3(), tmp_path / name), "eos_token_id") for name in "ab")
    edit_json(a / "config.json", eos_token_id=[1, 6])
    edit_json(b / "config.json", eos_token_id=1)
    assert differing(a, b) == {"eos_token_id": ([1, 6], 1)}


def test_a_size_that_the_class_ignores_is_not_compared(tmp_path):
    a, b = (saved(gpt2(), tmp_path / name) for name in "ab")
    edit_json(a / "config.json", num_key_value_heads=1)
    edit_json(b / "config.json", num_key_value_heads=2)
    assert differing(a, b) == {}
    assert ckptscope.inspect(a).checkpoints[0].model.kv_heads == 4


def test_settings_for_generation_in_a_config_are_compared(tmp_path):
    a, b = (saved(llama(), tmp_path / name) for name in "ab")
    edit_json(a / "config.json", num_beams=1)
    edit_json(b / "config.json", num_beams=4)
    assert differing(a, b) == {"num_beams": (1, 4)}


def test_two_spellings_of_the_layers_own_settings_agree(tmp_path):
    model = tiny("Gemma4ForCausalLM", global_head_dim=16, vocab_size_per_layer_input=96)
    a, b = (saved(model, tmp_path / name) for name in "ab")
    edit_json(remove_settings(b, "per_layer_config") / "config.json", global_head_dim=16)
    assert differing(a, b) == {}


def test_a_config_with_its_own_code_gets_no_defaults(tmp_path):
    a, b = (saved(llama(rms_norm_eps=0.1), tmp_path / name) for name in "ab")
    remove_settings(b, "rms_norm_eps")
    edit_json(b / "config.json", auto_map={"AutoConfig": "own.Config"})
    assert differing(a, b) == {"rms_norm_eps": (0.1, None), "auto_map": (None, ["AutoConfig"])}


def test_the_model_line_has_the_defaults_of_the_class(tmp_path):
    remove_settings(
        saved(gemma_3(num_attention_heads=8, num_key_value_heads=4), tmp_path),
        "num_key_value_heads",
        "max_position_embeddings",
    )
    config = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    model = ckptscope.inspect(tmp_path).checkpoints[0].model
    assert model.kv_heads == config.num_key_value_heads
    assert model.context_length == config.max_position_embeddings


def test_the_model_line_has_no_default_that_the_weights_contradict(tmp_path):
    remove_settings(saved(llama(), tmp_path), "vocab_size")
    model = ckptscope.inspect(tmp_path).checkpoints[0].model
    assert model.vocabulary is None
    assert model.hidden_size == LLAMA["hidden_size"]


def test_the_model_line_counts_the_layers_of_an_encoder_and_a_decoder(tmp_path):
    config = transformers.BartConfig(d_model=16, encoder_layers=1, decoder_layers=2, vocab_size=96)
    model = transformers.BartModel(config)
    layers = len(model.encoder.layers) + len(model.decoder.layers)
    assert ckptscope.inspect(saved(model, tmp_path)).checkpoints[0].model.layers == layers
