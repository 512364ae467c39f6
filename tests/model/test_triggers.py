"""A LoRA's trigger words, from the metadata that kohya and its kin write."""

import json

import pytest
import torch
from builders import safetensors_file

import ckptscope

TAGS = {"10_sks": {"sks": 20, " dog": 15, "dog": 5, "grass": 7}, "1_reg": {"animal": 90}}
KOHYA = {"ss_tag_frequency": TAGS, "ss_dataset_dirs": {"10_sks": {"img_count": 20}}}


def lora(path, metadata):
    halves = {f"lora_unet_a.lora_{half}.weight": torch.ones(2, 2) for half in ("up", "down")}
    texts = {key: own if isinstance(own, str) else json.dumps(own) for key, own in metadata.items()}
    return safetensors_file(path, halves, texts)


@pytest.mark.parametrize(
    ("metadata", "words", "source"),
    [
        (KOHYA | {"modelspec.trigger_phrase": "ink style, sumi"}, ["ink style", "sumi"], "stated"),
        (KOHYA, ["sks", "dog"], "captions"),
        ({"ss_tag_frequency": {"1_ohwx": {"ohwx": 1}}}, ["ohwx"], "captions"),
        (KOHYA | {"ss_dataset_dirs": {"10_sks": {"img_count": 30}}}, [], None),
        ({"ss_tag_frequency": {"a": TAGS["10_sks"]}}, [], None),
        ({"ss_tag_frequency": "{", "modelspec.trigger_phrase": "None"}, [], None),
        ({"ss_tag_frequency": {"a": [1], "b": {"c": "d"}}, "ss_dataset_dirs": [2]}, [], None),
    ],
)
def test_the_words_in_json(out, metadata, words, source):
    adapter = ckptscope.inspect(lora(out, metadata)).to_json()["checkpoints"][0]["adapter"]
    assert (adapter["trigger_words"], adapter["trigger_source"]) == (words, source)


def test_the_words_in_text(out, run):
    assert "sks, dog (in every caption" in run(lora(out, KOHYA)).out


def test_tags_are_shown_where_no_word_is_known(out, run):
    text = run(lora(out, {"ss_tag_frequency": {"a": TAGS["10_sks"]}})).out
    assert "Triggers" not in text
    assert "sks, dog, grass" in text


def test_a_word_stays_text(out, run):
    assert "\x1b" not in run(lora(out, {"modelspec.trigger_phrase": "a\x1b[2Jb"})).out
