"""Every command takes every layout, and finds in it the tensors that were saved."""

import copy
import json
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import diffusers
import gguf
import numpy as np
import onnx
import ports
import pytest
import safetensors.numpy
import torch
import torch.distributed.checkpoint
from builders import export
from models import llama
from sharded import SHARDED, truth

import ckptscope
from ckptscope.commands.browse import Explorer
from ckptscope.layouts.registry import layouts


@dataclass(frozen=True)
class Saved:
    """A target, and the values that its library was given."""

    target: Path
    arrays: Mapping[str, np.ndarray]
    checkpoints: int = 1  # for the commands that list each one under a folder
    not_parameters: int = 0

    @property
    def parameters(self):
        return sum(array.size for array in self.arrays.values()) - self.not_parameters

    @property
    def folder(self):
        if self.target.is_dir():
            return self.target
        return self.target.parent

    @property
    def last_name(self):
        return max(self.arrays)


def arrays_of(module, prefix=""):
    return {prefix + name: value.numpy() for name, value in module.state_dict().items()}


def perceptron(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Sequential()
    layers.add_module("up", torch.nn.Linear(6, 40))
    layers.add_module("act", torch.nn.ReLU())
    layers.add_module("down", torch.nn.Linear(40, 5))
    return layers


def single_file(folder):
    module = perceptron(0)
    torch.save(module.state_dict(), folder / "weights.pt")
    return Saved(folder / "weights.pt", arrays_of(module))


def indexed_shards(folder):
    model = llama(tie_word_embeddings=False)
    model.save_pretrained(folder, max_shard_size="20KB")
    return Saved(folder, arrays_of(model))


def numbered_shards(folder):
    arrays = arrays_of(perceptron(0))
    writer = gguf.GGUFWriter(folder / "model.gguf", "mlp", split_max_tensors=2)
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Saved(folder / "model-00002-of-00002.gguf", arrays)


def distributed(folder):
    module = perceptron(0)
    torch.distributed.checkpoint.save(module.state_dict(), checkpoint_id=folder)
    return Saved(folder / "__0_0.distcp", arrays_of(module))


def graph_data(folder):
    module = perceptron(0)
    graph = export(module, torch.ones(1, 2, 6), folder / "model.onnx", dynamo=False)
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="w", size_threshold=0)
    return Saved(folder / "w", arrays_of(module))


def graph_folders(folder):
    arrays = {}
    for seed, name in enumerate(["encoder", "decoder"]):
        module = perceptron(seed)
        export(module, torch.ones(1, 2, 6), folder / f"{name}.onnx", dynamo=False)
        arrays |= arrays_of(module, f"{name}.")
    return Saved(folder, arrays, checkpoints=2)


def pipelines(folder):
    torch.manual_seed(0)
    sizes = {"block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(**sizes, **blocks, attention_head_dim=2)
    vqvae = diffusers.VQModel(**sizes, num_vq_embeddings=8)
    diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()).save_pretrained(folder)
    return Saved(folder, arrays_of(unet, "unet.") | arrays_of(vqvae, "vqvae."), checkpoints=2)


def config(folder):
    model = llama(tie_word_embeddings=False)
    model.save_pretrained(folder)
    return Saved(folder / "config.json", arrays_of(model))


def of_ranks(name, folder):
    shutil.copytree(SHARDED / name, folder, dirs_exist_ok=True)
    arrays = {key: value.numpy() for key, value in truth(name).items()}
    return Saved(folder, arrays)


def zero(folder):
    shutil.copytree(SHARDED / "zero3/global_step4", folder, dirs_exist_ok=True)
    arrays = {key: value.numpy() for key, value in truth("zero3").items()}
    return Saved(folder, arrays, not_parameters=7 + 2 * 11 + 1 + 13 * 7)  # buffers, and a tie


def megatron(folder):
    return of_ranks("megatron_gated/iter_0000002", folder)


def consolidated(folder):
    weights = {"norm.weight": torch.rand(8), "wo.weight": torch.randn(8, 8)}
    for rank, piece in enumerate(weights["wo.weight"].chunk(2, 1)):
        torch.save(weights | {"wo.weight": piece.clone()}, folder / f"consolidated.0{rank}.pth")
    return Saved(folder, {name: value.numpy() for name, value in weights.items()})


def hf_writer(folder):
    return of_ranks("hf_writer_tp", folder)


def rank_files(folder):
    return of_ranks("dtensor_tp", folder)


def orbax(folder):
    arrays = ports.expected("orbax/transformer")
    weights = {name.removeprefix("params."): array for name, array in arrays.items()}
    return Saved(ports.copy_of("orbax/transformer", folder), weights)


def named_indexes(folder):
    saved_model = ports.copy_of("tensorflow/saved_model", folder)
    return Saved(saved_model, ports.expected("tensorflow/saved_model"), not_parameters=8)


# Each is named after its layout's module.
SAVERS = [
    single_file,
    indexed_shards,
    numbered_shards,
    distributed,
    zero,
    megatron,
    consolidated,
    hf_writer,
    rank_files,
    orbax,
    named_indexes,
    graph_data,
    graph_folders,
    pipelines,
    config,
]


@pytest.fixture(scope="module", params=SAVERS)
def saved(request, tmp_path_factory):
    with warnings.catch_warnings(action="ignore"):
        return request.param(tmp_path_factory.mktemp(request.param.__name__))


@pytest.fixture
def with_values(saved):
    if saved.target.name == "config.json":
        pytest.skip("a config has no values")
    return saved


def test_every_layout_has_a_saver():
    modules = {type(layout).__module__.rpartition(".")[2] for layout in layouts()}
    assert modules == {saver.__name__ for saver in SAVERS}


def test_read_manifest(saved):
    manifest = ckptscope.read_manifest(saved.target)
    assert {tensor.label for tensor in manifest.tensors} == saved.arrays.keys()
    assert manifest.totals.parameters == saved.parameters
    assert [item for item in manifest.findings if item.severity != "note"] == []


def test_open(with_values):
    with ckptscope.open(with_values.target) as checkpoint:
        for name, array in with_values.arrays.items():
            np.testing.assert_array_equal(checkpoint[name], array)


def test_inspect(saved):
    overviews = ckptscope.inspect(saved.target).checkpoints
    assert len(overviews) == saved.checkpoints
    assert sum(item.manifest.totals.parameters for item in overviews) == saved.parameters


def test_manifest(saved):
    listing = ckptscope.manifest(saved.target)
    assert len(listing.checkpoints) == saved.checkpoints
    assert listing.totals["parameters"] == saved.parameters


def test_check(saved):
    verdicts = [item.verdict for item in ckptscope.check(saved.target).checkpoints]
    assert verdicts == ["pass"] * saved.checkpoints


def test_tree(saved):
    root = ckptscope.tree(saved.target).to_json()["tree"]
    assert root["parameters"] == saved.parameters


def test_meta(run, saved):
    outcome = run("meta", saved.target, "--json")
    assert outcome.code == 0
    assert outcome.json["path"] == ckptscope.read_manifest(saved.target).path


def test_stats(with_values):
    statistics = ckptscope.stats(with_values.target)
    found = {t.label: statistics.tensors[t.name].stats.max for t in statistics.manifest.tensors}
    assert found == {name: array.max() for name, array in with_values.arrays.items()}


def test_show(with_values):
    name = with_values.last_name
    excerpt = ckptscope.show(with_values.target, name, slice=":")
    np.testing.assert_array_equal(excerpt.values, with_values.arrays[name])


def test_diff(with_values):
    assert ckptscope.diff(with_values.arrays, with_values.target).ok


def test_diff_finds_the_one_tensor_that_changed(with_values):
    changed = copy.deepcopy(with_values.arrays)
    changed[with_values.last_name] += 1
    pairs = ckptscope.diff(changed, with_values.target).to_json()["pairs"]
    assert [pair["a"] for pair in pairs if pair["status"] != "same"] == [with_values.last_name]


def test_convert(with_values, out):
    ckptscope.convert(with_values.target, out)
    np.testing.assert_equal(safetensors.numpy.load_file(out), with_values.arrays)


def test_history(with_values, tmp_path):
    for step in (1, 2):
        shutil.copytree(with_values.folder, tmp_path / f"checkpoint-{step}")
    stages = ckptscope.history(tmp_path).to_json()["checkpoints"]
    assert {stage["verdict"] for stage in stages} == {"pass"}
    assert stages[-1]["drift"] == 0 or stages[-1]["copies"]  # a save may record its own step


def test_hash_and_verify(saved, tmp_path):
    record = tmp_path / "record.json"
    record.write_text(json.dumps(ckptscope.hash(saved.folder).to_json()))
    files = [path for path in saved.folder.rglob("*") if path.is_file()]
    assert ckptscope.verify(saved.folder, against=record).tally == {"ok": len(files)}


def test_report(saved, tmp_path):
    report = ckptscope.report(saved.target, tmp_path / "page.html")
    assert report.verdict == "pass"
    assert report.overview.manifest.totals.parameters == saved.parameters


def test_browse(with_values):
    with ckptscope.open(with_values.target) as checkpoint:
        explorer = Explorer(checkpoint, with_values.target, None, {})
        assert explorer.tree(collapse=False).parameters == with_values.parameters
        assert len(explorer.check(True, explorer.session).checkpoints) == with_values.checkpoints
        assert explorer.compare(explorer.session).verdict == "identical"


def test_the_index_of_bin_shards_that_were_not_downloaded_is_passed_over(tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "model.safetensors")
    index = {"weight_map": {"w": "pytorch_model-00001-of-00002.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    assert ckptscope.check(tmp_path).ok
    (tmp_path / "model.safetensors").unlink()
    assert not ckptscope.check(tmp_path).ok
