"""A state key that names a component gives every command that component, as it is alone."""

import json
import shutil

import pytest
import torch
from builders import FIXTURES, export, safetensors_file, weights, write

import ckptscope
from ckptscope.commands.browse import Explorer

LISTINGS = ["inspect", "manifest", "check", "stats", "tree"]


def pipeline(folder, text_model=FIXTURES / "tuning/base"):
    shutil.copytree(text_model, folder / "text")
    safetensors_file(folder / "unet/model.safetensors", weights())
    write(folder / "unet/config.json", '{"sample_size": 8}')
    index = {name: ["diffusers", "SomeModel"] for name in ("text", "unet")}
    index["_class_name"] = "SomePipeline"
    write(folder / "model_index.json", json.dumps(index))
    return folder


@pytest.fixture
def pipe(tmp_path):
    return pipeline(tmp_path / "pipe")


@pytest.fixture
def graphs(tmp_path):
    """Two graphs with anonymous weights, of which one's name starts with the other's."""
    for name in ("model", "model.fp16"):
        layer = torch.nn.Sequential(torch.nn.Linear(8, 16))
        export(layer, torch.ones(1, 2, 8), tmp_path / f"{name}.onnx", dynamo=False)
    return tmp_path


@pytest.mark.parametrize("command", LISTINGS)
def test_a_listing_is_that_of_the_components_file(pipe, command):
    function = getattr(ckptscope, command)
    alone = function(pipe / "text/model.safetensors")
    assert function(pipe, state_key="text").to_json() == alone.to_json()


@pytest.mark.parametrize("command", LISTINGS)
def test_a_listing_is_that_of_the_graph(graphs, command):
    function = getattr(ckptscope, command)
    alone = function(graphs / "model.onnx")
    assert function(graphs, state_key="model").to_json() == alone.to_json()


def test_a_key_may_go_on_into_the_component(pipe):
    manifest = ckptscope.read_manifest(pipe, state_key="unet.layers.0")
    assert [tensor.name for tensor in manifest.tensors] == ["fc.bias", "fc.weight"]


@pytest.mark.parametrize("command", ["inspect", "manifest", "stats", "tree"])
def test_a_glob_may_start_with_the_component(pipe, command):
    document = getattr(ckptscope, command)(pipe, include="unet.layers.0.*").to_json()
    checkpoints = document.get("checkpoints", [document])
    assert sum(checkpoint["totals"]["tensors"] for checkpoint in checkpoints) == 2


def test_diff_takes_the_components_own_settings(pipe):
    alone = FIXTURES / "tuning/base"
    assert ckptscope.diff(pipe, alone, state_key_a="text", expect_same_settings=True).ok


def test_diff_leaves_out_the_settings_of_the_other_components(pipe, tmp_path):
    other = pipeline(tmp_path / "other")
    write(other / "unet/config.json", '{"sample_size": 16}')
    assert ckptscope.diff(pipe, other, state_key="text").settings == []


def test_diff_applies_an_adapter_to_the_component(pipe, tmp_path):
    lora = FIXTURES / "tuning/lora"
    ckptscope.convert(FIXTURES / "tuning/base", tmp_path / "merged", adapter=lora)
    merged = pipeline(tmp_path / "other", tmp_path / "merged")
    assert ckptscope.diff(pipe, merged, adapter=lora, state_key="text").ok
    assert not ckptscope.diff(pipe, pipe, adapter=lora, state_key="text").ok


def test_report(pipe, tmp_path):
    report = ckptscope.report(pipe, tmp_path / "page.html", against=pipe, state_key="unet")
    assert report.statistics.tensors.keys() == weights().keys()
    assert len(report.comparison.pairs) == len(weights())


def test_browse(pipe):
    options = {"state_key": "unet"}
    with ckptscope.open(pipe, **options) as checkpoint:
        explorer = Explorer(checkpoint, pipe, pipe, options)
        assert len(explorer.compare(explorer.session).pairs) == len(weights())
