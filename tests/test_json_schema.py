"""docs/schema.json describes every command. The `run` fixture validates all JSON against it."""

import pytest
from builders import FIXTURES
from json_schema import SCHEMA, validator_of
from jsonschema import Draft202012Validator

import ckptscope
from ckptscope.cli.names import COMMANDS

# tests/commands/test_verify_run.py has the files that `verify-run` needs.
EXAMPLES = [
    "inspect chat/base --memory 1MiB",
    "inspect chat/lora",
    "inspect voice.ckpt",
    "inspect quantized/gptq-4",
    "inspect broken/cut.pt",
    "manifest model.onnx absent.pt --ops --collapse",
    "tree llm.gguf --collapse",
    "browse llm.gguf",
    "meta chat/base",
    "meta finetuned.ckpt epoch",
    "show broken/nan.safetensors backbone.layers.3.mlp.2.weight",
    "stats broken/nan.safetensors --collapse --histogram",
    "tokens chat/base --chat",
    "check chat/release broken --like chat/base",
    "history run",
    "history sharded/diverged",
    "diff chat/base chat/model.gguf --expect-same *",
    "diff pairs/llama/hf pairs/llama/Q4_K_M.gguf",
    "diff model.safetensors broken/nan.safetensors",
    "diff tuning/base tuning/twice --adapter tuning/lora",
    "convert model.onnx --exclude head.* -o OUT/model.safetensors",
    "edit chat/base --set rope_theta=1e4 -o OUT/edited/",
    "report llm.gguf --against llm -o OUT/page.html",
    "hash llm",
    "verify llm",
]


def test_the_schema_is_valid():
    Draft202012Validator.check_schema(SCHEMA)


def test_every_command_has_a_definition_and_an_example():
    defined = {reference["$ref"].removeprefix("#/$defs/") for reference in SCHEMA["anyOf"]}
    assert defined | {"browse"} == set(COMMANDS)
    assert {line.split()[0] for line in EXAMPLES} | {"verify-run"} == set(COMMANDS)


@pytest.mark.parametrize("line", EXAMPLES)
def test_an_output_fits_the_schema_as_it_is_published(run, line, tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    arguments = [word.replace("OUT", str(tmp_path)) for word in line.split()]
    assert Draft202012Validator(SCHEMA).is_valid(run(*arguments, "--json").json)


@pytest.mark.parametrize("change", [{"new": 1}, {"verdict": "fine"}, {"loads": "yes"}])
def test_the_tests_refuse_an_unknown_field_or_a_wrong_value(change):
    document = ckptscope.check(FIXTURES / "chat/base").to_json()
    assert validator_of("check").is_valid(document)
    document["checkpoints"][0] |= change
    assert not validator_of("check").is_valid(document)
