"""The command `tokens`."""

import shutil

import pytest
import transformers
from builders import FIXTURES
from chat_models import TURN, add_bos, chat_folder, converted, edit_tokenizer, set_template
from models import edit_json

import ckptscope

TEXT = "Hello world 12"


@pytest.fixture
def folder(tmp_path):
    return chat_folder(tmp_path / "model")


def test_the_ids_and_tokens_are_those_of_transformers(folder, run):
    real = transformers.AutoTokenizer.from_pretrained(add_bos(folder, TURN))
    found = run("tokens", folder, TEXT, "--json").json
    assert found["text"] == TEXT
    assert found["ids"] == real(TEXT).input_ids
    assert found["tokens"] == real.convert_ids_to_tokens(found["ids"])
    assert ckptscope.tokens(folder, TEXT, no_special=True).ids == found["ids"][1:]


def test_a_chat_prompt_gets_no_bos_but_the_templates(folder):
    real = transformers.AutoTokenizer.from_pretrained(add_bos(folder, "<|stop|>"))
    turns = [{"role": "user", "content": TEXT}]
    found = ckptscope.tokens(folder, TEXT, chat=True)
    assert found.text == real.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    assert found.ids == real.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(("bos", "start"), [(0, [0, 1]), (1, [1])])
def test_llama_cpp_adds_a_bos_to_a_prompt_that_lacks_one(folder, bos, start):
    path = converted(folder, {"add_bos_token": True, "bos_token_id": bos})
    in_folder = ckptscope.tokens(folder, TEXT, chat=True).ids
    assert ckptscope.tokens(path, TEXT, chat=True).ids == start + in_folder[1:]


def test_each_token_stands_above_its_id(folder, run):
    *_, tokens, ids = run("tokens", folder, "<|turn|>a\x1b").out.splitlines()
    assert tokens.split() == ["<|turn|>", "a", "ě"]
    assert ids.startswith("1         ")


def test_a_prompt_shows_its_line_ends_and_stays_text(folder, run):
    assert "<|turn|>user\\n\n\\x1b[2J<|turn_end|>" in run("tokens", folder, "\x1b[2J", "--chat").out


@pytest.mark.parametrize("name", ["tokenizer.json", "config.json", "model.safetensors"])
def test_any_file_of_the_model_will_do(folder, name):
    assert ckptscope.tokens(folder / name, TEXT).ids == ckptscope.tokens(folder, TEXT).ids


def test_a_tokenizer_needs_no_weights(folder):
    expected = ckptscope.tokens(folder, TEXT).ids
    for name in ("model.safetensors", "config.json"):
        (folder / name).unlink()
    assert ckptscope.tokens(folder, TEXT).ids == expected


def test_a_remote_model(folder, server):
    shutil.copytree(folder, server.root / "model")
    found = ckptscope.tokens(f"{server.url}/model/model.safetensors", TEXT, chat=True)
    assert found.ids == ckptscope.tokens(folder, TEXT, chat=True).ids


def test_it_says_where_transformers_sets_the_file_aside(folder):
    def split_digits(document):
        steps = [{"type": "Digits", "individual_digits": True}, document["pre_tokenizer"]]
        document["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}

    edit_json(
        edit_tokenizer(folder, split_digits) / "tokenizer_config.json",
        tokenizer_class="GPT2Tokenizer",
    )
    found = ckptscope.tokens(folder, "123")
    assert found.tokens == ["1", "2", "3"]
    assert (
        found.ids_in_transformers
        == transformers.AutoTokenizer.from_pretrained(folder)("123").input_ids
    )
    assert ckptscope.tokens(folder, "Hello").ids_in_transformers is None


def test_what_it_refuses(folder, run):
    def refusal(*arguments):
        outcome = run("tokens", *arguments)
        assert (outcome.code, outcome.out) == (2, "")
        return outcome.err

    assert "has no tokenizer" in refusal(FIXTURES / "llm", "a")
    assert "not valid Unicode" in refusal(folder, "\udcff")
    assert "doesn't parse" in refusal(set_template(folder, "{% if %}"), "a", "--chat")
    (folder / "chat_template.jinja").unlink()
    assert "has no chat template" in refusal(folder, "a", "--chat")
