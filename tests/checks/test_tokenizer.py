"""A tokenizer and the other files beside the weights."""

import pytest
import torch
from builders import LFS_POINTER, gguf_file, write
from invariants import faults, message, report_of, rules
from models import edit_json, edit_tensors, llama, saved, with_tokenizer

import ckptscope


@pytest.fixture
def folder(tmp_path):
    return with_tokenizer(saved(llama(), tmp_path))


def checked(target):
    return ckptscope.check(target).checkpoints[0].manifest


def test_a_padded_vocabulary_is_normal(folder):
    assert not faults(with_tokenizer(folder, 90))


def test_tokens_without_a_row(folder):
    with_tokenizer(folder, added=["<a>", "<b>"], pad_token="<pad>")
    assert faults(folder) == {("token-ids", "tokenizer-mismatch")}
    assert "3 tokens, the pad token among them, have no row" in message(
        checked(folder), "tokenizer-mismatch"
    )


def test_an_end_token_out_of_range(folder):
    edit_json(folder / "generation_config.json", eos_token_id=[2, 96])
    assert faults(folder) == {("special-ids", "tokenizer-mismatch")}
    assert "gives 96 as eos_token_id" in message(checked(folder), "tokenizer-mismatch")


def test_end_tokens_at_odds(folder):
    assert faults(with_tokenizer(folder, eos_token="t7")) == {
        ("end-token", "special-token-conflict")
    }


@pytest.mark.parametrize("setting", ["eos_token_id", "bos_token_id"])
def test_an_unused_id_at_odds_is_a_note(folder, setting):
    edit_json(folder / "config.json", **{setting: 7})
    assert not faults(folder)
    assert ("special-tokens", "settings-differ") in rules(checked(folder))


def test_a_damaged_tokenizer_is_not_checked(folder):
    write(folder / "tokenizer.json", LFS_POINTER)
    assert faults(folder) == {("file-format", "lfs-pointer")}
    assert ("tokenizer-files", "not-checked") in rules(checked(folder))


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("data", "code"), [(LFS_POINTER, "lfs-pointer"), (b'{"a": 1,', "malformed")]
)
def test_a_companion_that_is_no_json(folder, name, data, code):
    if (name, code) == ("config.json", "malformed"):
        code = "invalid-config"
    assert name in message(checked(write(folder / name, data).parent), code)


def test_a_ggufs_token_list_of_another_length(tmp_path):
    path = gguf_file(
        tmp_path / "model.gguf",
        {"token_embd.weight": torch.ones(4, 8)},
        fields={"tokenizer.ggml.tokens": list("abcde")},
    )
    assert faults(path) == {("token-list", "tokenizer-mismatch")}
    assert "5 tokens against 4 rows" in message(checked(path), "tokenizer-mismatch")


def test_a_mask_token_that_only_pretraining_used_is_a_note(folder):
    assert not faults(with_tokenizer(folder, added=["<mask>"]))
    assert ("mask-token", "settings-differ") in rules(checked(folder))


def test_a_mask_token_among_others_without_a_row_is_an_error(folder):
    with_tokenizer(folder, added=["<mask>", "<a>"])
    assert faults(folder) == {("token-ids", "tokenizer-mismatch")}


def test_token_ids_are_not_checked_without_an_embedding(folder):
    def rename(tensors):
        tensors["model.table.weight"] = tensors.pop("model.embed_tokens.weight")

    edit_tensors(folder / "model.safetensors", rename)
    assert ("token-embedding", "not-checked") in rules(checked(folder))


def test_one_token_beyond_the_last_row(folder):
    assert faults(with_tokenizer(folder, added=["<a>"])) == {("token-ids", "tokenizer-mismatch")}


def test_a_file_that_no_loader_takes_is_not_held_against_the_config(folder):
    edit_json(folder / "config.json", num_hidden_layers=9)
    path = (folder / "model.safetensors").rename(folder / "mine.safetensors")
    assert faults(path) == {("weights-name", "missing-file")}
    assert ("config-present", "not-checked") in rules(checked(path))


def test_a_damaged_file_that_no_other_rule_reads(folder):
    write(folder / "preprocessor_config.json", LFS_POINTER)
    assert faults(folder) == {("file-format", "lfs-pointer")}
    (found,) = report_of("companion-files", folder).findings
    assert (found.rule, found.code) == ("file-format", "lfs-pointer")


def test_a_placeholder_for_images_needs_no_row(folder):
    edit_json(with_tokenizer(folder, added=["<image>"]) / "config.json", image_token_id=96)
    assert not faults(folder)


def test_a_model_that_predicts_masks_needs_a_row_for_the_mask(folder):
    with_tokenizer(folder, added=["<mask>"])
    edit_json(folder / "config.json", architectures=["LlamaForMaskedLM"])
    assert faults(folder) == {("token-ids", "tokenizer-mismatch")}
