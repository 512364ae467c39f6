"""A tokenizer that is rebuilt from a folder, against transformers itself."""

import json

import pytest
import tokenizers
import transformers
from builders import write
from chat_models import (
    LIKE_LLAMA_2,
    byte_level_bpe,
    chat_folder,
    edit_tokenizer,
    sentencepiece_model,
)
from models import edit_json
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import ckptscope
from ckptscope.layouts.companions import Companions
from ckptscope.model.tokenizer import classes
from ckptscope.model.tokenizer.encoder import Encoder
from ckptscope.model.tokenizer.from_files import FolderTokenizer
from ckptscope.model.tokenizer.probes import PROBES

TEXTS = [*PROBES, "a<s> b </s>c <unk> [SEP] <|endoftext|> <mask> <new> <|user|> d<new>e"]


def tokenizer_in(folder):
    files = Companions(ckptscope.Session().locate(folder / "config.json"))
    return FolderTokenizer(files, files.config().get("model_type", ""))


def assert_same_ids(folder):
    real = transformers.AutoTokenizer.from_pretrained(folder)
    ours = tokenizer_in(folder)
    assert ours.encoder.encode(TEXTS, add_special=True) == [real(text).input_ids for text in TEXTS]
    assert ours.config.options["padding_side"] == real.padding_side
    assert ours.special_ids == {name: getattr(real, name) for name in ours.special_ids}


def bpe_files(folder):
    special = ["<|endoftext|>", "<s>", "</s>", "<unk>", "<pad>", "<mask>"]
    byte_level_bpe(splits_words=False, special=special).model.save(str(folder))


def wordpiece_files(folder):
    core = tokenizers.BertWordPieceTokenizer(lowercase=False)
    core.train_from_iterator(PROBES, vocab_size=700, min_frequency=1, show_progress=False)
    core.save_model(str(folder))


def sentencepiece_files(folder):
    write(folder / "tokenizer.model", sentencepiece_model("bpe", **LIKE_LLAMA_2))


def letter_files(folder):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"abcdehlorw"]
    write(folder / "vocab.json", json.dumps({token: number for number, token in enumerate(tokens)}))


LLAMA_CLASS = {"tokenizer_class": "LlamaTokenizerFast"}
SLOW_TOKENIZERS = {
    "gpt2": ("gpt2", bpe_files, {}),
    "gpt2 with options": ("opt", bpe_files, {"add_prefix_space": True, "add_bos_token": True}),
    "roberta": ("bart", bpe_files, {"tokenizer_class": "BartTokenizer"}),
    "qwen2": ("qwen3", bpe_files, {"additional_special_tokens": ["<new>"]}),
    "bert": ("distilbert", wordpiece_files, {}),
    "cased bert": ("bert", wordpiece_files, {"do_lower_case": False, "strip_accents": True}),
    "llama": ("llama", sentencepiece_files, LLAMA_CLASS | {"add_bos_token": True}),
    "legacy llama": (
        "llama",
        sentencepiece_files,
        LLAMA_CLASS | {"legacy": True, "pad_token": "<new>"},
    ),
    "llama without prefix": (
        "llama",
        sentencepiece_files,
        LLAMA_CLASS | {"add_prefix_space": False},
    ),
    "wav2vec2": ("wav2vec2", letter_files, {}),
}


def slow_tokenizer(folder, model_type, write_files, config):
    write(folder / "config.json", json.dumps({"model_type": model_type}))
    write(folder / "tokenizer_config.json", json.dumps(config))
    write_files(folder)
    return folder


@pytest.mark.parametrize("case", SLOW_TOKENIZERS)
def test_a_folder_without_tokenizer_json(tmp_path, case):
    assert_same_ids(slow_tokenizer(tmp_path, *SLOW_TOKENIZERS[case]))


def test_a_token_in_the_older_list(tmp_path):
    slow_tokenizer(tmp_path, "gpt2", bpe_files, {})
    write(tmp_path / "added_tokens.json", json.dumps({"<new>": 600}))
    assert_same_ids(tmp_path)


@pytest.mark.parametrize("name", [name for name in classes.CLASSES if "CTC" not in name])
def test_the_steps_that_a_class_puts_in_place_of_the_files(tmp_path, name):
    edit_tokenizer(chat_folder(tmp_path), lambda document: document.update(pre_tokenizer=None))
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=name, unk_token="<|stop|>")
    real = getattr(transformers, name).from_pretrained(tmp_path).backend_tokenizer
    ours = json.loads(real.to_str()) | tokenizer_in(tmp_path).config.steps_of_class
    assert Encoder(ours).encode(PROBES) == [
        real.encode(text, add_special_tokens=False).ids for text in PROBES
    ]


def test_each_model_type_has_the_class_that_transformers_gives_it():
    for name, tokenizer_class in classes.CLASSES.items():
        assert {TOKENIZER_MAPPING_NAMES[own] for own in tokenizer_class.model_types} <= {name}
    assert not TOKENIZER_MAPPING_NAMES.keys() & classes._TYPES_WITHOUT_CLASS


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token": "<new>"},
        {"image_token": "<new>"},
        {"split_special_tokens": True, "pad_token": "<new>"},
        {"tokenizer_class": "LlamaTokenizerFast"},  # which it sets aside for a byte-level file
        {"extra_special_tokens": {"image_token": "<new>"}},
        {"extra_special_tokens": ["<mask>", "<new>"]},
        {"added_tokens_decoder": {"900": {"content": "<new>", "lstrip": True, "rstrip": True}}},
        {"add_bos_token": True, "bos_token": "<|turn|>"},  # which transformers 5 ignores
    ],
    ids=str,
)
def test_tokens_that_only_the_config_has(tmp_path, config):
    edit_json(chat_folder(tmp_path) / "tokenizer_config.json", **config)
    assert_same_ids(tmp_path)


def test_padding_and_truncation_are_set_aside(tmp_path):
    expected = ckptscope.tokens(chat_folder(tmp_path), PROBES[1]).ids
    core = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    core.enable_truncation(4)
    core.enable_padding(length=99)
    core.save(str(tmp_path / "tokenizer.json"))
    assert ckptscope.tokens(tmp_path, PROBES[1]).ids == expected


def test_a_class_that_is_not_known_is_not_guessed(tmp_path):
    slow_tokenizer(tmp_path, "clip", bpe_files, {"tokenizer_class": "CLIPTokenizer"})
    with pytest.raises(ckptscope.UsageError, match="what CLIPTokenizer makes of its vocabulary"):
        ckptscope.tokens(tmp_path, "a")


def test_a_normalizer_that_runs_away_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("ckptscope.model.tokenizer.encoder._MOST_BYTES", 512 << 20)
    growing = {"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 1000}
    normalizer = {"type": "Sequence", "normalizers": [growing] * 9}
    edit_tokenizer(chat_folder(tmp_path), lambda document: document.update(normalizer=normalizer))
    with pytest.raises(ckptscope.UsageError, match="took too"):
        ckptscope.tokens(tmp_path, "a")


@pytest.mark.hub
@pytest.mark.parametrize(
    "repo",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
        "openai/whisper-tiny",
    ],
)
def test_published_tokenizers(published, repo):
    file = published(repo, "tokenizer.json")
    real = tokenizers.Tokenizer.from_file(str(file))
    ours = tokenizer_in(file.parent).encoder.encode(TEXTS, add_special=True)
    assert ours == [real.encode(text).ids for text in TEXTS]
