"""What can be wrong with a folder of sound files."""

import hashlib
import json
import shutil

import pytest
import torch
from builders import FIXTURES, safetensors_file, torch_file, weights, write
from invariants import faults, message
from models import edit_json, edit_tensors, llama, saved

import ckptscope
from ckptscope.commands.check import pipelines
from ckptscope.core.rules import Failed, Loads, rule


def test_shards_with_no_index(tmp_path):
    (saved(llama(), tmp_path, max_shard_size="30KB") / "model.safetensors.index.json").unlink()
    assert faults(tmp_path) == {("index-present", "missing-file")}


def test_an_indexed_tensor_that_its_shard_lacks(tmp_path):
    edit_tensors(
        min(saved(llama(), tmp_path, max_shard_size="30KB").glob("*.safetensors")), dict.popitem
    )
    assert ("indexed-tensors", "missing-shard") in faults(tmp_path)


@pytest.mark.parametrize(
    ("seed", "expected"), [(0, set()), (1, {("one-set-of-weights", "conflicting-weights")})]
)
def test_two_sets_of_weights(tmp_path, seed, expected):
    torch_file(saved(llama(), tmp_path) / "pytorch_model.bin", llama(seed=seed).state_dict())
    assert faults(tmp_path) == expected


def test_two_sets_of_weights_of_which_one_lacks_a_layer(tmp_path):
    safetensors_file(tmp_path / "model.safetensors", weights(layers=2))
    torch_file(tmp_path / "pytorch_model.bin", weights(layers=1))
    assert faults(tmp_path) == {("one-set-of-weights", "conflicting-weights")}


def test_an_empty_weights_file(tmp_path):
    assert faults(safetensors_file(tmp_path / "model.safetensors", {})) == {
        ("weights-present", "no-tensors")
    }


def test_a_blob_that_no_longer_has_its_hash(tmp_path):
    data = (FIXTURES / "llm.gguf").read_bytes()
    blob = write(tmp_path / f"blobs/sha256-{hashlib.sha256(data).hexdigest()}", data)
    layers = [{"digest": blob.name.replace("-", ":")}]
    write(
        tmp_path / "manifests/registry.ollama.ai/library/tiny/latest",
        json.dumps({"layers": layers}),
    )
    assert ckptscope.inspect(tmp_path).checkpoints[0].name == "tiny:latest"
    assert not faults(tmp_path)
    blob.write_bytes(data[:-40] + bytes([data[-40] ^ 1]) + data[-39:])
    assert ("blob-hash", "checksum-mismatch") in faults(tmp_path)


def test_a_zero_3_folder_says_where_the_weights_are(tmp_path):
    state = {
        "module": {name: torch.empty(0) for name in weights()},
        "param_shapes": [{"w": torch.Size([4, 5])}],
        "ds_version": "0.15.0",
        "dp_world_size": 2,
    }
    path = torch_file(tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt", state)
    assert faults(path) == {("gathered-weights", "empty-tensors"), ("one-save", "one-rank")}
    text = message(ckptscope.check(path).checkpoints[0].manifest, "empty-tensors")
    assert (
        "ZeRO-3 over 2 ranks, with 20 parameters, and the weights are in the optim_states" in text
    )


@pytest.fixture
def pipeline(tmp_path):
    import diffusers

    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        norm_num_groups=4,
        layers_per_block=1,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )
    vqvae = diffusers.VQModel(block_out_channels=(8,), norm_num_groups=4)
    return saved(
        diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()), tmp_path / "pipeline"
    )


def test_a_component_with_no_weights(pipeline):
    assert not faults(pipeline)
    (pipeline / "unet/diffusion_pytorch_model.safetensors").unlink()
    assert faults(pipeline) == {("component-weights", "missing-file")}
    assert ckptscope.inspect(pipeline).checkpoints[0].model.absent_components == ["unet"]


def test_a_component_with_no_config(pipeline):
    (pipeline / "scheduler/scheduler_config.json").unlink()
    assert faults(pipeline) == {("component-config", "missing-file")}


def test_a_component_with_nothing_fails(pipeline):
    shutil.rmtree(pipeline / "unet")
    assert faults(pipeline) == {("component-weights", "missing-file")}


def test_pipelines_are_compared_by_component(pipeline, tmp_path):
    other = shutil.copytree(pipeline, tmp_path / "other")
    edit_tensors(
        other / "unet/diffusion_pytorch_model.safetensors",
        lambda tensors: tensors["conv_in.bias"].add_(1),
    )
    edit_json(other / "scheduler/scheduler_config.json", beta_end=0.5)
    comparison = ckptscope.diff(pipeline, other)
    assert comparison.causes[0] == "unet: 1 differ · vqvae: 93 equal"
    assert [row.name for row in comparison.settings] == ["scheduler_config.beta_end"]


def test_many_checkpoints_get_a_line_each_and_failures_come_first(run):
    lines = run(
        "check", FIXTURES / "tuning/base", FIXTURES / "broken/nan.safetensors"
    ).out.splitlines()
    assert [line[:4] for line in lines if line[:4].isupper()] == ["FAIL", "PASS"]
    assert len(lines) < 8


def test_a_pipeline_gets_one_answer_for_the_whole(pipeline, run):
    (pipeline / "scheduler/scheduler_config.json").unlink()
    (whole,) = ckptscope.check(pipeline).to_json()["pipelines"]
    assert (whole["verdict"], whole["loader"], whole["loads"]) == ("fail", "diffusers", False)
    first_line = run("check", pipeline).out.splitlines()[0]
    assert first_line == f"FAIL  {pipeline} · the pipeline will not load as saved in diffusers"


def rename_unet(pipeline):
    weights = pipeline / "unet/diffusion_pytorch_model.safetensors"
    weights.rename(weights.with_name("model.safetensors"))


def leave_an_index(pipeline):
    index = {"metadata": {}, "weight_map": {"a": "gone-00001-of-00001.safetensors"}}
    write(pipeline / "unet/diffusion_pytorch_model.safetensors.index.json", json.dumps(index))


def writing(name, text):
    return lambda pipeline: write(pipeline / name, text)


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (rename_unet, ("weights-name", "missing-file")),
        (leave_an_index, ("index-current", "index-mismatch")),
        (lambda root: (root / "unet/config.json").unlink(), ("component-config", "missing-file")),
        (writing("unet/config.json", "{"), ("config-parses", "invalid-config")),
        (writing("model_index.json", "{"), ("pipeline-index", "invalid-config")),
        (writing("model_index.json", "{}"), ("pipeline-index", "invalid-config")),
        (
            writing("scheduler/scheduler_config.json", "{"),
            ("component-config-parses", "invalid-config"),
        ),
    ],
)
def test_a_pipeline_that_diffusers_refuses(pipeline, spoil, fault):
    import diffusers

    spoil(pipeline)
    with pytest.raises((OSError, KeyError)):
        diffusers.DiffusionPipeline.from_pretrained(pipeline)
    assert faults(pipeline) == {fault}
    assert ckptscope.check(pipeline).pipelines[0].loads is False


def test_a_tokenizer_without_its_vocabulary(pipeline):
    tokenizer = ["transformers", "CLIPTokenizer"]
    edit_json(pipeline / "model_index.json", _class_name="OwnPipeline", tokenizer=tokenizer)
    write(pipeline / "tokenizer/tokenizer_config.json", "{}")
    assert faults(pipeline) == {("component-config", "missing-file")}
    edit_json(pipeline / "model_index.json", tokenizer=["transformers", "ByT5Tokenizer"])
    assert not faults(pipeline)


@pytest.mark.parametrize(
    ("results", "verdict", "loads"),
    [
        ([Loads("diffusers 9.9", "LDMPipeline")], "pass", True),
        ([Failed("its VAE is too wide"), Failed("its UNet is too narrow")], "fail", False),
    ],
)
def test_a_rule_on_the_whole_decides_for_a_pipeline(pipeline, monkeypatch, results, verdict, loads):
    own = rule("own", code="config-mismatch", loading=True)(lambda whole: results)
    monkeypatch.setattr(pipelines, "rules_in", lambda namespace: [own])
    result = ckptscope.check(pipeline)
    assert (result.pipelines[0].verdict, result.pipelines[0].loads) == (verdict, loads)
    listed = [item.brief for checked in result.checkpoints for item in checked.faults]
    assert listed == [item.message for item in results if isinstance(item, Failed)]
