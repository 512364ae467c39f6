"""JSON that Windows' tools saved with a byte order mark, or as UTF-16, is refused as loaders do."""

import json
import shutil

import peft
import pytest
import transformers
from builders import FIXTURES, write
from models import llama, saved, with_tokenizer

import ckptscope

CAUSES = {"utf-8-sig": "starts with a byte order mark", "utf-16": "is in UTF-16"}
each_encoding = pytest.mark.parametrize("encoding", CAUSES)


@pytest.fixture
def model(tmp_path):
    return with_tokenizer(saved(llama(), tmp_path / "model", max_shard_size="20KB"))


def save_as(path, encoding):
    path.write_bytes(path.read_text("utf-8").encode(encoding))


def findings_of(target):
    (checked,) = ckptscope.check(target).checkpoints
    return [(item.code, item.message) for item in checked.manifest.findings]


def refusal(path, encoding):
    return f"{path} {CAUSES[encoding]}, so Hugging Face's libraries can't read it"


@each_encoding
@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("config.json", transformers.AutoConfig),
        ("generation_config.json", transformers.GenerationConfig),
        ("tokenizer.json", transformers.AutoTokenizer),
        ("tokenizer_config.json", transformers.AutoTokenizer),
    ],
)
def test_a_companion_that_transformers_refuses(model, tmp_path, name, loader, encoding):
    save_as(model / name, encoding)
    with pytest.raises((OSError, ValueError)):
        loader.from_pretrained(model)
    code = "invalid-config" if name == "config.json" else "malformed"
    assert (code, refusal(model / name, encoding)) in findings_of(model)
    with pytest.raises(ckptscope.DamageError, match=CAUSES[encoding]):
        ckptscope.convert(model, f"{tmp_path}/out/")


def test_a_file_that_is_only_carried_along_is_refused_too(model, tmp_path):
    write(model / "special_tokens_map.json", "{}".encode("utf-8-sig"))
    with pytest.raises(ckptscope.DamageError, match="byte order mark"):
        ckptscope.convert(model, f"{tmp_path}/out/")


def test_an_adapters_config(tmp_path):
    adapter = shutil.copytree(FIXTURES / "tuning/lora", tmp_path / "lora")
    config = adapter / "adapter_config.json"
    save_as(config, "utf-8-sig")
    with pytest.raises(json.JSONDecodeError):
        peft.PeftConfig.from_pretrained(adapter)
    assert ("invalid-config", refusal(config, "utf-8-sig")) in findings_of(adapter)


@each_encoding
def test_an_index_still_leads_to_its_shards(model, encoding):
    index = model / "model.safetensors.index.json"
    totals = ckptscope.read_manifest(model).totals
    save_as(index, encoding)
    with pytest.raises(ValueError, match=r"BOM|can't decode"):
        transformers.AutoModel.from_pretrained(model)
    assert ("loader-refuses", refusal(index, encoding)) in findings_of(model)
    assert ckptscope.read_manifest(model).totals == totals


def test_a_config_that_is_the_target_still_lists(model):
    config = model / "config.json"
    save_as(config, "utf-8-sig")
    manifest = ckptscope.read_manifest(config)
    assert [item.message for item in manifest.findings] == [refusal(config, "utf-8-sig")]
    assert manifest.tensors
