"""Causes of a failure to load that need no knowledge of the architecture, each named once."""

import json
import shutil
from pickle import UnpicklingError

import pytest
import torch
from builders import safetensors_file, torch_file, write
from invariants import faults
from models import edit_json, llama, saved, trained
from transformers import AutoModelForCausalLM

import ckptscope
from ckptscope.checks.loading.sentence_transformers import is_sentence_transformer
from ckptscope.checks.subject import Subject

load = AutoModelForCausalLM.from_pretrained
IDS = torch.tensor([[3, 4]])
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return saved(llama(), tmp_path / "model")


def assert_sole_cause(target, rule_id, code):
    result = ckptscope.check(target)
    assert not result.failures
    (failed,) = (checked for checked in result.checkpoints if checked.faults)
    assert [(item.rule, item.code) for item in failed.faults] == [(rule_id, code)]
    assert (failed.verdict, failed.loads) == ("fail", False)


def without_key(path, key):
    document = json.loads(path.read_text())
    del document[key]
    path.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8-sig", ""), ("utf-16", ""), ("utf-8", ",")]
)
def test_a_config_that_does_not_parse(folder, encoding, ending):
    config = folder / "config.json"
    config.write_text(config.read_text() + ending, encoding)
    with pytest.raises(OSError, match="not a valid JSON"):
        load(folder)
    assert_sole_cause(folder, "config-parses", "invalid-config")


def test_no_model_type(folder):
    without_key(folder / "config.json", "model_type")
    with pytest.raises(ValueError, match="model_type"):
        load(folder)
    assert_sole_cause(folder, "class-named", "invalid-config")


def test_absent_code(folder):
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    with pytest.raises(OSError, match="modeling_own"):
        load(folder, trust_remote_code=True)
    assert_sole_cause(folder, "own-code", "missing-file")


def stage_that_raises(folder):
    stage = "from_pretrained"
    try:
        model = load(folder)
        stage = "the first generate()"
        model.generate(IDS, max_length=4)
    except (ValueError, TypeError, ZeroDivisionError):
        return stage
    return None


SAMPLING = {
    "temperature": [0, 0.0, 1, 2, 0.7, "0.7"],
    "top_k": [-1, 0, 5, 5.0],
    "top_p": [-1, 0, 1.5, "1"],
    "min_p": [0, 2],
    "typical_p": [0, 2],
    "top_h": [0, 1],
}
OTHERS = {
    "temperature": [0.0],
    "repetition_penalty": [0.0, 1, 2, 1.1],
    "num_beams": [0, 2],
    "max_new_tokens": [0, "5", 2],
    "early_stopping": ["x", "never", True],
    "cache_implementation": ["x", "dynamic"],
    "num_return_sequences": [1, 2],
    "pad_token_id": [[1], -1],
    "eos_token_id": ["</s>", [1, 2]],
    "assistant_ensemble_weight": [1, 0.5],
    "compile_config": [{}],
    "streamer": [None],
}
GENERATION = [
    *({"do_sample": True, name: value} for name in SAMPLING for value in SAMPLING[name]),
    *({name: value} for name in OTHERS for value in OTHERS[name]),
    {"num_return_sequences": 2, "do_sample": True},
    {"num_return_sequences": 3, "num_beams": 2, "do_sample": True},
    {"suppress_tokens": [2], "forced_eos_token_id": 2},
    {"suppress_tokens": [2], "forced_eos_token_id": [1, 2]},
]


def test_generation_settings_fail_where_transformers_raises(folder):
    for settings in GENERATION:
        write(folder / "generation_config.json", json.dumps(settings))
        stage = stage_that_raises(folder)
        (checked,) = ckptscope.check(folder, quick=True).checkpoints
        said = [item.message for item in checked.faults if item.rule == "generation-settings"]
        assert [text.rpartition(", so ")[2] for text in said] == [f"{stage} raises"] * bool(stage)
        assert (checked.loads is False) == (stage == "from_pretrained"), settings


def test_the_config_has_the_generation_settings_only_where_no_other_file_does(folder):
    edit_json(folder / "config.json", do_sample=True, temperature=0.0)
    assert stage_that_raises(folder) is None
    assert not faults(folder)
    (folder / "generation_config.json").unlink()
    assert stage_that_raises(folder)
    assert faults(folder) == {("generation-settings", "invalid-config")}


def test_a_newer_pickle_protocol(folder):
    (folder / "model.safetensors").unlink()
    torch_file(folder / "pytorch_model.bin", llama().state_dict(), pickle_protocol=4)
    with pytest.raises(UnpicklingError), pytest.warns(UserWarning, match="protocol"):
        load(folder)
    assert_sole_cause(folder, "loader-format", "loader-refuses")


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_config_without_weights(folder, has_optimizer):
    (folder / "model.safetensors").unlink()
    if has_optimizer:
        torch_file(folder / "optimizer.pt", {"a": torch.ones(2)})
    assert_sole_cause(folder, "weights-beside-config", "missing-file")


def test_a_config_beside_weights_for_another_runtime(folder):
    (folder / "model.safetensors").unlink()
    write(folder / "rust_model.ot", b"\x80")
    assert not ckptscope.check(folder).checkpoints


@pytest.fixture
def sharded(tmp_path):
    return saved(llama(), tmp_path / "sharded", max_shard_size="30KB")


def test_an_index_left_from_a_finer_split(sharded, tmp_path):
    shutil.copy(saved(llama(), tmp_path / "old", max_shard_size="10KB") / INDEX, sharded)
    with pytest.raises(FileNotFoundError):
        load(sharded)
    assert_sole_cause(sharded, "index-current", "index-mismatch")
    assert len(ckptscope.check(sharded, loader="transformers").checkpoints) == 1
    ckptscope.convert(sharded, tmp_path / "mended")
    assert torch.equal(load(tmp_path / "mended")(IDS).logits, llama()(IDS).logits)


def test_a_stale_index_does_not_stop_a_single_file(folder, sharded):
    shutil.copy(sharded / INDEX, folder)
    load(folder)
    (checked,) = ckptscope.check(folder).checkpoints
    assert checked.verdict == "warn"
    assert checked.loads is not False


def test_a_variant_has_an_index_of_its_own(tmp_path):
    llama().save_pretrained(tmp_path / "old", variant="fp16", max_shard_size="4KB")
    llama().save_pretrained(tmp_path / "new", variant="fp16")
    shutil.copy(tmp_path / "old/model.safetensors.index.fp16.json", tmp_path / "new")
    assert faults(tmp_path / "new") == {("index-current", "index-mismatch")}


def test_shards_left_beside_a_single_file(folder, sharded):
    shutil.copytree(sharded, folder, dirs_exist_ok=True)
    (folder / INDEX).unlink()
    load(folder)
    assert not faults(folder)


def test_an_index_that_lists_the_single_file(folder):
    weight_map = dict.fromkeys(llama().state_dict(), "model.safetensors")
    write(folder / INDEX, json.dumps({"weight_map": weight_map}))
    load(folder)
    (checked,) = ckptscope.check(folder, loader="transformers").checkpoints
    assert checked.loader == "transformers"
    assert not checked.faults


def test_an_index_without_metadata(sharded):
    without_key(sharded / INDEX, "metadata")
    with pytest.raises(KeyError):
        load(sharded)
    assert_sole_cause(sharded, "index-usable", "loader-refuses")


def test_an_adapter_beside_merged_weights(tmp_path):
    adapted = trained(llama())
    saved(adapted, tmp_path)
    merged = adapted.merge_and_unload()
    saved(merged, tmp_path)
    assert not torch.allclose(load(tmp_path)(IDS).logits, merged(IDS).logits, atol=1e-3)
    assert faults(tmp_path) == {("no-adapter-beside", "conflicting-weights")}

    (tmp_path / "adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError):
        load(tmp_path)
    assert_sole_cause(tmp_path, "no-adapter-beside", "missing-file")


def dense(folder, inputs):
    write(folder / "config.json", json.dumps({"in_features": inputs, "out_features": 8}))
    tensors = torch.nn.Linear(inputs, 8).state_dict(prefix="linear.")
    safetensors_file(folder / "model.safetensors", tensors)


@pytest.fixture
def embedder(folder):
    """The files that sentence-transformers saves. Published models lack Normalize's folder."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_N"}
    modules = [
        {"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"}
        for kind, path in paths.items()
    ]
    write(folder / "modules.json", json.dumps(modules))
    write(folder / "sentence_bert_config.json", "{}")
    pooling = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True}
    write(folder / "1_Pooling/config.json", json.dumps(pooling))
    dense(folder / "2_Dense", 32)
    return folder


def is_encoder(folder):
    with ckptscope.open(folder) as checkpoint:
        return is_sentence_transformer(Subject(checkpoint, ckptscope.Session()))


def test_a_sound_embedder(embedder, sharded):
    assert not faults(embedder)
    assert is_encoder(embedder)
    assert not is_encoder(sharded)
    edit_json(embedder / "sentence_bert_config.json", transformer_task="sequence-classification")
    assert not is_encoder(embedder)


@pytest.mark.parametrize(
    ("lost", "rule_id"),
    [
        ("modules.json", "module-list"),
        ("1_Pooling/config.json", "listed-modules"),
        ("2_Dense/config.json", "listed-modules"),
        ("2_Dense/model.safetensors", "listed-modules"),
        ("model.safetensors", "weights-beside-config"),
    ],
)
def test_an_embedder_that_lost_a_file(embedder, lost, rule_id):
    (embedder / lost).unlink()
    assert_sole_cause(embedder, rule_id, "missing-file")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda folder: dense(folder / "2_Dense", 16),
        lambda folder: edit_json(folder / "2_Dense/config.json", out_features=4),
        lambda folder: edit_json(folder / "2_Dense/config.json", bias=False),
        lambda folder: edit_json(folder / "1_Pooling/config.json", pooling_mode_max_tokens=True),
    ],
)
def test_a_dense_module_that_does_not_fit(embedder, spoil):
    spoil(embedder)
    assert_sole_cause(embedder, "listed-modules", "config-mismatch")


@pytest.mark.parametrize(
    "text", ["[", "{}", "[]", "[1]", '[{"name": "a", "type": "b", "path": 1}]']
)
def test_a_list_of_modules_that_is_none(embedder, text):
    write(embedder / "modules.json", text)
    assert_sole_cause(embedder, "file-structure", "malformed")


def test_a_way_of_pooling_that_does_not_exist(embedder):
    edit_json(embedder / "1_Pooling/config.json", pooling_mode="average")
    assert_sole_cause(embedder, "listed-modules", "invalid-config")
