"""A tokenizer that is incomplete or at odds with itself, and what older loaders misread."""

import json

import pytest
import transformers
from builders import safetensors_file
from chat_models import (
    TEMPLATE,
    TOKENS,
    byte_level_bpe,
    chat_folder,
    chat_model,
    chat_tokenizer,
    converted,
    edit_tokenizer,
    vocabulary_keys,
)
from invariants import faults, message
from llama_tokenizer import ask_llama_cpp
from models import edit_json, gpt2, saved
from safetensors.torch import load_file

import ckptscope


@pytest.fixture
def folder(tmp_path):
    return chat_folder(tmp_path / "model")


def checked(target):
    return ckptscope.check(target).checkpoints[0].manifest


def test_a_config_without_its_vocabulary(folder):
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert transformers.AutoTokenizer.from_pretrained(folder)("Hello").input_ids == []
    assert faults(folder) == {("vocabulary-present", "missing-file")}


@pytest.mark.parametrize(
    "config",
    [{"tokenizer_class": "ByT5Tokenizer"}, {"auto_map": {"AutoTokenizer": ["a--b.C", None]}}],
)
def test_a_tokenizer_that_may_need_no_vocabulary(folder, config):
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", **config)
    assert not faults(folder)


def test_a_vocabulary_without_its_merges(tmp_path):
    model = gpt2()
    model.resize_token_embeddings(TOKENS)
    byte_level_bpe().model.save(str(saved(model, tmp_path)))
    assert not faults(tmp_path)
    (tmp_path / "merges.txt").unlink()
    assert faults(tmp_path) == {("vocabulary-present", "missing-file")}


@pytest.mark.parametrize("kept", [0, 20])
def test_merges_that_are_lost(folder, kept):
    def cut(document):
        del document["model"]["merges"][kept:]

    assert faults(edit_tokenizer(folder, cut), quick=True) == {("merges-fit", "tokenizer-mismatch")}


def test_a_gguf_with_one_merge(folder):
    assert faults(converted(folder, {"merges": ["z y"]})) == {("merges-fit", "tokenizer-mismatch")}


def test_merges_of_another_vocabulary(folder):
    edit_tokenizer(folder, lambda document: document["model"]["merges"].append(["q", "q"]))
    with pytest.raises(Exception, match="out of vocabulary"):
        transformers.AutoTokenizer.from_pretrained(folder)
    assert faults(folder) == {("tokenizer-builds", "tokenizer-mismatch")}


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer"])
@pytest.mark.parametrize(
    "part", [{"normalizer": {"type": "NoSuchStep"}}, {"truncation": {"max_length": None}}]
)
def test_a_file_that_the_library_refuses(folder, name, part):
    edit_json(folder / "tokenizer_config.json", tokenizer_class=name)
    edit_json(folder / "tokenizer.json", **part)
    with pytest.raises(Exception, match=r"did not match|unknown variant|invalid type"):
        transformers.AutoTokenizer.from_pretrained(folder)
    assert faults(folder) == {("tokenizer-builds", "invalid-config")}


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "<pad>"},
        {"extra_special_tokens": ["<pad>"]},
        {"mask_token": {"content": "<pad>", "__type": "AddedToken"}},
    ],
)
def test_a_token_that_only_the_config_names_has_no_row(folder, config):
    edit_json(folder / "tokenizer_config.json", **config)
    assert transformers.AutoTokenizer.from_pretrained(folder)("<pad>").input_ids == [TOKENS]
    assert faults(folder) == {("token-ids", "tokenizer-mismatch")}


def test_added_tokens_that_one_file_has_swapped(folder):
    swapped = {
        "1": {"content": "<|turn_end|>", "special": True},
        "2": {"content": "<|turn|>", "special": True},
    }
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=swapped)
    assert transformers.AutoTokenizer.from_pretrained(folder).eos_token_id == 2
    assert faults(folder) == {("added-token-ids", "special-token-conflict")}


@pytest.mark.parametrize(
    "config",
    [
        {"eos_token": {"content": "<|turn_end|>"}},
        {"mask_token": 5},
        {"padding_side": "Left"},
        {"extra_special_tokens": "<|turn|>"},
        {"added_tokens_decoder": [{"content": "<|turn|>"}]},
    ],
    ids=str,
)
def test_a_value_that_auto_tokenizer_refuses(folder, config):
    edit_json(folder / "tokenizer_config.json", **config)
    with pytest.raises((TypeError, ValueError, AttributeError)):
        transformers.AutoTokenizer.from_pretrained(folder)
    assert faults(folder) == {("tokenizer-config", "invalid-config")}


def test_a_tokenizer_whose_code_is_absent(folder):
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    assert faults(folder) == {("tokenizer-config", "missing-file")}


def test_truncation_and_padding_are_a_note(tmp_path):
    tokenizer = chat_tokenizer()
    tokenizer("a", truncation=True, padding="max_length", max_length=16)
    chat_folder(tmp_path, tokenizer=tokenizer)
    assert not faults(tmp_path)
    assert "cuts every text at 16 tokens and pads" in message(checked(tmp_path), "settings-differ")


def test_a_gguf_without_a_pre_tokenizer(folder):
    assert faults(converted(folder, {"pre": None})) == {
        ("pre-tokenizer-named", "tokenizer-guessed")
    }


class TestKindOfTokenizer:
    MISFIT = ("tokens-fit-kind", "tokenizer-mismatch")

    def with_sentencepiece_marks(self, folder, pre_tokenizer):
        keys = vocabulary_keys(json.loads((folder / "tokenizer.json").read_text("utf-8")))
        respelled = {
            key: [text.replace("Ġ", "▁") for text in keys[key]] for key in ("tokens", "merges")
        }
        return converted(folder, {**respelled, "pre": pre_tokenizer})

    @pytest.mark.parametrize("kind", ["llama", "gemma4", "bert", "t5", "rwkv"])
    def test_byte_level_tokens_in_another_kind(self, folder, kind):
        path = converted(folder, {"model": kind})
        assert self.MISFIT in faults(path)
        assert f"as 'Ġ', but tokenizer.ggml.model is {kind}" in message(
            checked(path), "tokenizer-mismatch"
        )

    def test_sentencepiece_tokens_in_a_byte_level_bpe(self, folder):
        assert self.MISFIT in faults(self.with_sentencepiece_marks(folder, "gpt-2"))

    def test_llama_cpp_loses_the_spaces_of_such_a_bpe(self, llama_cpp, folder):
        path = self.with_sentencepiece_marks(folder, "gpt-2")
        (answer,) = ask_llama_cpp([path], ["a b", "ab"])
        with ckptscope.open(path) as checkpoint:
            tokens = checkpoint.model.tokenizer.tokens
        spaced, joined = ("".join(tokens[number] for number in ids) for ids in answer["ids"])
        assert spaced == joined

    def test_a_pre_tokenizer_with_a_mark_of_its_own(self, folder):
        assert self.MISFIT not in faults(self.with_sentencepiece_marks(folder, "sarvam-moe"))

    def test_edit_refuses_another_kind(self, folder):
        path = converted(folder)
        with pytest.raises(ckptscope.UsageError, match="its tokens write a space as 'Ġ'"):
            ckptscope.edit(path, set={"tokenizer.ggml.model": "llama"}, in_place=True)


class TestOlderLoaders:
    def notes(self, folder):
        assert not faults(folder)
        return message(checked(folder), "older-loaders")

    def test_a_folder_in_the_older_forms_has_none(self, folder):
        def join_merges(document):
            document["model"]["merges"] = [" ".join(pair) for pair in document["model"]["merges"]]

        for cause in ("merges as pairs", "TokenizersBackend", "only in chat_template.jinja"):
            assert cause in self.notes(folder)
        edit_tokenizer(folder, join_merges)
        edit_json(
            folder / "tokenizer_config.json",
            tokenizer_class="PreTrainedTokenizerFast",
            chat_template=TEMPLATE,
        )
        assert self.notes(folder) == ""

    def test_a_rope_base_only_in_the_new_key(self, tmp_path):
        saved(chat_model(rope_theta=5e5), tmp_path)
        assert "the RoPE base 500,000 only under rope_parameters" in self.notes(tmp_path)
        edit_json(tmp_path / "config.json", rope_theta=5e5)
        assert self.notes(tmp_path) == ""

    def test_safetensors_without_a_format(self, tmp_path):
        path = saved(chat_model(), tmp_path) / "model.safetensors"
        safetensors_file(path, {name: own.clone() for name, own in load_file(path).items()})
        assert "no format entry" in self.notes(tmp_path)
