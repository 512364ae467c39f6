"""A tokenizer that is rebuilt from a GGUF, against llama.cpp itself."""

import json
import random

import pytest
import tokenizers
from chat_models import (
    LIKE_LLAMA_2,
    byte_level_bpe,
    sentencepiece_keys,
    sentencepiece_model,
    vocabulary_keys,
    write_gguf,
)
from llama_tokenizer import ask_llama_cpp

import ckptscope
from ckptscope.model.tokenizer import llama_cpp as facts
from ckptscope.model.tokenizer.probes import PROBES

KNOWN_BY_TEXT = [*facts._facts()["tokens"]["stops"], *facts._facts()["tokens"]["whole"]]


def texts_with(tokens, count=300):
    """Return the probes, and seeded mixtures of their parts with these tokens."""
    rng, source = random.Random(0), " ".join(PROBES)

    def part():
        start = rng.randrange(len(source))
        return (
            source[start : start + rng.randint(1, 6)] if rng.random() < 0.9 else rng.choice(tokens)
        )

    return [*PROBES, *("".join(part() for _ in range(rng.randint(1, 5))) for _ in range(count))]


def disagreements(paths, texts):
    """Return, by file, a text on which we give other ids than llama.cpp; or other stop tokens."""
    found = {}
    for path, answer in zip(paths, ask_llama_cpp(paths, texts), strict=True):
        with ckptscope.open(path) as checkpoint:
            tokenizer = checkpoint.model.tokenizer
            ours = tokenizer.encoder.encode(texts, add_special=True)
        if wrong := [text for text, a, b in zip(texts, ours, answer["ids"], strict=True) if a != b]:
            found[path.stem] = min(wrong, key=len)
        elif tokenizer.stop_ids != set(answer["stops"]):
            found[path.stem] = {
                tokenizer.tokens[number] for number in tokenizer.stop_ids ^ set(answer["stops"])
            }
    return found


@pytest.fixture(scope="module")
def bpe():
    keys = vocabulary_keys(json.loads(byte_level_bpe(splits_words=False, tokens=1500).to_str()))
    # No merge makes these, so they show which pre-tokenizers take a word whole.
    return with_tokens(keys, ["Ġworld", "Hello", "Ġover"])


def with_tokens(keys, tokens):
    new = [token for token in tokens if token not in keys["tokens"]]
    return keys | {
        "tokens": keys["tokens"] + new,
        "token_type": keys["token_type"] + [1] * len(new),
    }


def test_every_pre_tokenizer(llama_cpp, bpe, tmp_path):
    paths = [
        write_gguf(tmp_path / f"{name}.gguf", bpe | {"pre": name, "bos_token_id": 0})
        for name in (None, *facts.splittings())
    ]
    assert disagreements(paths, texts_with(["<|turn|>", "\n"])) == {}


def test_tokens_that_are_known_by_their_text(llama_cpp, bpe, tmp_path):
    sets = [[token] for token in KNOWN_BY_TEXT]
    sets += [[own["token"], *own["beside"]] for own in facts._facts()["tokens"]["exceptions"]]
    paths = [
        write_gguf(tmp_path / f"{number}.gguf", with_tokens(bpe, tokens))
        for number, tokens in enumerate(sets)
    ]
    assert disagreements(paths, [f"a{token}b" for token in KNOWN_BY_TEXT]) == {}


def test_keys_for_special_tokens(llama_cpp, bpe, tmp_path):
    changes = {
        "both": {
            "add_bos_token": True,
            "add_eos_token": True,
            "bos_token_id": 1,
            "eos_token_id": 2,
        },
        "no_bos": {"pre": "llama-bpe", "add_bos_token": False},
        "further_stops": {"eot_token_id": 1, "eom_token_id": 0, "fim_pad_token_id": 9},
        "beyond_the_last": {"eos_token_id": 99_999},
        "plain_types": {"token_type": [1] * len(bpe["tokens"])},
        "no_types": {"token_type": None},
    }
    paths = [write_gguf(tmp_path / f"{name}.gguf", bpe | own) for name, own in changes.items()]
    assert disagreements(paths, texts_with(["<|turn|>"], 30)) == {}


def test_sentencepiece_bpe(llama_cpp, tmp_path):
    keys = {"model": "llama", **sentencepiece_keys(sentencepiece_model("bpe", **LIKE_LLAMA_2))}
    phi = {"general.name": "Phi-3", **with_tokens(keys, ["<|endoftext|>"])}
    paths = [
        write_gguf(tmp_path / "usual.gguf", keys),
        write_gguf(tmp_path / "no_prefix.gguf", keys | {"add_space_prefix": False}),
    ]
    assert disagreements(paths, texts_with(["<s>", "<|user|>"])) == {}
    phi_path = write_gguf(tmp_path / "phi.gguf", phi | {"scores": [*keys["scores"], 0.0]})
    assert disagreements([phi_path], ["<|user|>\n a", "<s> a", "</s> a", "<|endoftext|> a"]) == {}


def test_unigram(llama_cpp, tmp_path):
    keys = {
        "model": "t5",
        "unknown_token_id": 0,
        "eos_token_id": 2,
        **sentencepiece_keys(sentencepiece_model("unigram")),
    }
    options = {"add_space_prefix": True, "remove_extra_whitespaces": True}
    path = write_gguf(tmp_path / "t5.gguf", keys | options)
    assert disagreements([path], texts_with(["</s>"])) == {}


def test_bpe_with_marked_spaces(llama_cpp, tmp_path):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("\n+"), "isolated")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<bos>", "<eos>"], show_progress=False
    )
    core.train_from_iterator(PROBES[:-3], trainer)
    keys = with_tokens(
        vocabulary_keys(json.loads(core.to_str())), [f"<0x{byte:02X}>" for byte in range(256)]
    )
    path = write_gguf(
        tmp_path / "gemma4.gguf", keys | {"model": "gemma4", "pre": None, "bos_token_id": 0}
    )
    assert disagreements([path], texts_with(["<eos>"])) == {}


def test_wordpiece(llama_cpp, tmp_path):
    core = tokenizers.BertWordPieceTokenizer()
    core.train_from_iterator(PROBES, vocab_size=700, min_frequency=1, show_progress=False)
    ids = core.get_vocab()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = sorted(ids.keys() - special, key=ids.get)
    marked = [piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces]
    keys = {
        "model": "bert",
        "tokens": special + marked,
        "token_type": [3] * len(special) + [1] * len(marked),
        "unknown_token_id": 1,
        "bos_token_id": 2,
        "seperator_token_id": 3,
    }
    assert disagreements([write_gguf(tmp_path / "bert.gguf", keys)], texts_with(special)) == {}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pre": "kimi-k2"}, "how its pre-tokenizer, 'kimi-k2', splits words is not known"),
        ({"model": "rwkv"}, "its kind, 'rwkv', is not supported"),
        ({"model": "llama"}, "its tokens have no scores"),
        ({"model": "llama", "scores": [-1000.0] * 2000}, "most of its tokens have one score"),
        ({"tokenizer.ggml.normalizer.nfc": True}, "normalizer.nfc does is not known"),
    ],
)
def test_a_tokenizer_that_is_not_known_is_refused(bpe, tmp_path, changes, cause):
    with pytest.raises(ckptscope.UsageError, match=cause):
        ckptscope.tokens(write_gguf(tmp_path / "model.gguf", bpe | changes), "a")
