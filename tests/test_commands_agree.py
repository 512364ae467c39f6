"""The commands tell one story of a model, and it is that of the library that saved it."""

import hashlib
import json
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path

import diffusers
import gguf
import models
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from builders import gguf_file
from huggingface_hub import save_torch_state_dict
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from invariants import assert_same_bits, torch_rows
from safetensors.torch import load_file, save_file

import ckptscope

TIE = "tie_word_embeddings"
HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class Recipe:
    """How to make a tiny Llama, and what to save with it where the format allows."""

    layers: int
    is_tied: bool
    matrix_dtype: torch.dtype
    vector_dtype: torch.dtype
    prefix: str
    trainer_entry: str | None
    shard_bytes: int
    has_config: bool


def recipes(dtypes):
    return st.builds(
        Recipe,
        layers=st.integers(1, 2),
        is_tied=st.booleans(),
        matrix_dtype=st.sampled_from(dtypes),
        vector_dtype=st.sampled_from(dtypes),
        prefix=st.sampled_from(["", "module.", "_orig_mod."]),
        trainer_entry=st.sampled_from([None, "state_dict", "model"]),
        shard_bytes=st.integers(7_000, 16_000),
        has_config=st.booleans(),
    )


@cache
def llama(layers, is_tied):
    return models.llama(num_hidden_layers=layers, tie_word_embeddings=is_tied)


def state_dict(recipe):
    """Return the recipe's weights. A tied head is the very same tensor as the embedding."""
    state = {}
    for name, tensor in llama(recipe.layers, recipe.is_tied).state_dict().items():
        if tensor.ndim == 2:
            state[name] = tensor.to(recipe.matrix_dtype)
        else:
            state[name] = tensor.to(recipe.vector_dtype)
    if recipe.is_tied:
        state[HEAD] = state[EMBEDDING]
    return {recipe.prefix + name: tensor for name, tensor in state.items()}


def copies(state):
    return {name: tensor.clone() for name, tensor in state.items()}


# Each writer returns the target, and the weights as the format's own library loads them.


def write_torch(folder, recipe, is_zip):
    path = folder / "pytorch_model.bin"
    content = state_dict(recipe)
    if recipe.trainer_entry:
        moments = {0: {"step": torch.tensor(3.0), "exp_avg": torch.ones(96, 32)}}
        optimizer = {"state": moments, "param_groups": [{"lr": 0.1, "params": [0]}]}
        content = {recipe.trainer_entry: content, "optimizer": optimizer, "epoch": 1}
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    loaded = torch.load(path)
    return folder, loaded.get(recipe.trainer_entry, loaded)


def write_safetensors(folder, recipe):
    save_file(copies(state_dict(recipe)), folder / "model.safetensors")
    return folder, load_file(folder / "model.safetensors")


def write_shards(folder, recipe, is_safe):
    """Save as transformers does, which keeps one name of a tied pair in safetensors."""
    state = state_dict(recipe)
    discarded = [recipe.prefix + HEAD]
    save_torch_state_dict(
        state,
        folder,
        max_shard_size=recipe.shard_bytes,
        safe_serialization=is_safe,
        shared_tensors_to_discard=discarded,
    )
    loaded = {}
    for shard in folder.glob("*.safetensors"):
        loaded |= load_file(shard)
    for shard in folder.glob("*.bin"):
        loaded |= torch.load(shard)
    return folder, loaded


def write_distributed(folder, recipe):
    state = state_dict(recipe)
    dcp.save(state, checkpoint_id=folder, no_dist=True)
    loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=folder, no_dist=True)
    return folder, loaded


def write_npz(folder, recipe):
    path = folder / "model.npz"
    np.savez(path, **{name: tensor.numpy() for name, tensor in state_dict(recipe).items()})
    with np.load(path) as arrays:
        return path, {name: torch.tensor(array) for name, array in arrays.items()}


def write_gguf(folder, recipe):
    path = gguf_file(folder / "model.gguf", state_dict(recipe))
    return path, {row.name: torch.tensor(row.data) for row in gguf.GGUFReader(path).tensors}


NUMPY_DTYPES = [torch.float32, torch.float16]
TORCH_DTYPES = [*NUMPY_DTYPES, torch.bfloat16]
FORMATS = {
    "zip": (partial(write_torch, is_zip=True), TORCH_DTYPES),
    "legacy": (partial(write_torch, is_zip=False), TORCH_DTYPES),
    "safetensors": (write_safetensors, TORCH_DTYPES),
    "safetensors shards": (partial(write_shards, is_safe=True), TORCH_DTYPES),
    "bin shards": (partial(write_shards, is_safe=False), TORCH_DTYPES),
    "distributed": (write_distributed, TORCH_DTYPES),
    "npz": (write_npz, NUMPY_DTYPES),
    "gguf": (write_gguf, NUMPY_DTYPES),
}


@pytest.mark.parametrize("format_name", FORMATS)
@settings(max_examples=8, phases=[Phase.generate])  # a recipe is too small to need shrinking
@given(data=st.data())
def test_the_commands_agree(format_name, data):
    write, dtypes = FORMATS[format_name]
    recipe = data.draw(recipes(dtypes))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        folder.mkdir()
        if recipe.has_config:
            llama(recipe.layers, recipe.is_tied).config.save_pretrained(folder)
        target, stored = write(folder, recipe)

        listings = list_with_each_command(target)
        assert_same_names(listings, stored)
        # transformers ties a head that is stored apart. llama.cpp reads no config.
        is_tied_on_loading = recipe.is_tied and recipe.has_config and format_name != "gguf"
        assert_same_counts(listings, stored, is_tied_on_loading)
        assert_same_ties(listings, stored)
        assert_same_values(target, listings["stats"], stored)
        assert_same_files(target, listings)
        assert_converts_to_the_same(target, Path(scratch, "out.safetensors"), stored)
        assert_diff_finds_the_same(target, recipe, stored)


def list_with_each_command(target):
    """Return each command's JSON for the checkpoint."""
    manifest = only_checkpoint(ckptscope.manifest(target))
    return {
        "manifest": manifest,
        "inspect": only_checkpoint(ckptscope.inspect(target)),
        "stats": only_checkpoint(ckptscope.stats(target)),
        "tree": ckptscope.tree(target).to_json(),
        # Unless it is given an entry, `check` counts the whole file.
        "check": only_checkpoint(ckptscope.check(target, state_key=manifest["state_key"])),
    }


def only_checkpoint(result):
    [checkpoint] = result.to_json()["checkpoints"]
    return checkpoint


def leaves(node):
    """Yield the paths of the tensors under a node of `tree`."""
    if node["tensor"]:
        yield node["path"]
    for child in node["children"]:
        yield from leaves(child)


def sorted_rows(tensors):
    return sorted((row["name"], row["dtype"], tuple(row["shape"])) for row in tensors)


def aliases(stored):
    """Return the first name of each tensor that is stored under an earlier name too."""
    first_names = {}
    for name, tensor in stored.items():
        first_names.setdefault(tensor.data_ptr(), name)
    named = {name: first_names[tensor.data_ptr()] for name, tensor in stored.items()}
    return {name: first for name, first in named.items() if first != name}


def assert_same_names(listings, stored):
    assert sorted_rows(listings["manifest"]["tensors"]) == sorted(torch_rows(stored))
    assert sorted_rows(listings["stats"]["tensors"]) == sorted(torch_rows(stored))
    assert sorted(leaves(listings["tree"]["tree"])) == sorted(stored)
    for command, listing in listings.items():
        assert listing["state_key"] == listings["manifest"]["state_key"], command


def assert_same_counts(listings, stored, is_tied_on_loading):
    distinct = {name: tensor for name, tensor in stored.items() if name not in aliases(stored)}
    counted = dict(distinct)
    if is_tied_on_loading and EMBEDDING in distinct:
        counted.pop(HEAD, None)
    expected = {
        "tensors": len(stored),
        "elements": sum(tensor.numel() for tensor in stored.values()),
        "parameters": sum(tensor.numel() for tensor in counted.values()),
        "bytes": sum(tensor.nbytes for tensor in distinct.values()),
    }
    for command, listing in listings.items():
        assert {name: listing["totals"][name] for name in expected} == expected, command

    parameters = expected["parameters"]
    assert listings["tree"]["tree"]["parameters"] == parameters
    assert sum(row["parameters"] for row in listings["manifest"]["tensors"]) == parameters
    assert sum(group["parameters"] for group in listings["inspect"]["groups"]) == parameters
    assert sum(group["count"] for group in listings["inspect"]["groups"]) == len(stored)
    assert sum(listings["inspect"]["bytes_by_dtype"].values()) == expected["bytes"]


def assert_same_ties(listings, stored):
    for command in ("manifest", "stats"):
        rows = listings[command]["tensors"]
        ties = {row["name"]: row["alias_of"] for row in rows if row["alias_of"]}
        assert ties == aliases(stored), command


def assert_same_values(target, stats, stored):
    with ckptscope.open(target) as checkpoint:
        arrays = {name: checkpoint.read(name) for name in checkpoint}
    assert sorted(arrays) == sorted(stored)

    for row in stats["tensors"]:
        values = stored[row["name"]].double().numpy()
        assert np.array_equal(arrays[row["name"]].astype(np.float64), values)
        assert row["stats"]["finite"] == values.size
        assert row["stats"]["min"] == values.min()
        assert row["stats"]["max"] == values.max()
        assert row["stats"]["mean"] == pytest.approx(values.mean(), abs=1e-6)


def assert_same_files(target, listings):
    """Every command names the same files, and `hash` gives each its size and its SHA-256."""
    files = listings["manifest"]["files"]
    for command, listing in listings.items():
        assert listing["files"] == files, command

    hashed = {Path(row["path"]).name: row for row in ckptscope.hash(target).to_json()["files"]}
    for file in files:
        path = Path(file["path"])
        assert hashed[path.name]["bytes"] == file["bytes"]
        assert hashed[path.name]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def assert_converts_to_the_same(target, output, stored):
    conversion = ckptscope.convert(target, output=output).to_json()
    assert sorted_rows(conversion["tensors"]) == sorted(torch_rows(stored))

    written = load_file(output)
    assert sorted(written) == sorted(stored)
    for name, tensor in stored.items():
        assert_same_bits(written[name], tensor)

    comparison = ckptscope.diff(target, output).to_json()
    assert comparison["verdict"] == "identical"
    assert sorted(pair["a"] for pair in comparison["pairs"]) == sorted(stored)


def assert_diff_finds_the_same(target, recipe, stored):
    """The target equals the model in memory, whatever its prefix, until one value is changed."""
    in_memory = {name.removeprefix(recipe.prefix): t for name, t in state_dict(recipe).items()}
    assert ckptscope.diff(target, in_memory).ok
    assert ckptscope.diff(in_memory, target).ok

    changed = copies(stored)
    name = recipe.prefix + EMBEDDING
    changed[name][0, 0] += 1
    pairs = ckptscope.diff(target, changed).to_json()["pairs"]
    assert [(pair["a"], pair["differing"]) for pair in pairs if pair["differing"]] == [(name, 1)]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    """A folder with two components, and their weights as diffusers loads them."""
    torch.manual_seed(0)
    sizes = {"block_out_channels": (4,), "norm_num_groups": 2}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(**sizes, **blocks, attention_head_dim=2)
    vqvae = diffusers.VQModel(**sizes)
    folder = tmp_path_factory.mktemp("pipeline")
    diffusers.LDMPipeline(vqvae, unet, diffusers.DDIMScheduler()).save_pretrained(folder)

    loaded = diffusers.LDMPipeline.from_pretrained(folder)
    stored = loaded.unet.state_dict(prefix="unet.") | loaded.vqvae.state_dict(prefix="vqvae.")
    return folder, stored


@pytest.mark.parametrize("command", ["manifest", "inspect", "stats", "check", "tree"])
def test_each_command_counts_all_of_a_pipeline(pipeline, command):
    folder, stored = pipeline
    document = getattr(ckptscope, command)(folder).to_json()
    # Some commands list each component as a checkpoint of its own.
    totals = [checkpoint["totals"] for checkpoint in document.get("checkpoints", [document])]
    assert sum(total["tensors"] for total in totals) == len(stored)
    assert sum(total["parameters"] for total in totals) == sum(map(torch.numel, stored.values()))


def test_a_pipelines_names_and_values_are_those_of_its_components(pipeline):
    folder, stored = pipeline
    assert sorted(leaves(ckptscope.tree(folder).to_json()["tree"])) == sorted(stored)
    assert_same_values(folder, only_checkpoint(ckptscope.stats(folder)), stored)
    assert ckptscope.diff(folder, stored).verdict == "identical"


def test_a_pipeline_converts_to_the_same(pipeline, out):
    folder, stored = pipeline
    assert_converts_to_the_same(folder, out, stored)


# What a config says of the head. transformers 4 leaves the flag out when it is true.
CONFIGS = {
    "ties": {TIE: True},
    "unties": {TIE: False},
    "is silent in version 4": {"transformers_version": "4.45.0"},
    "is silent": {},
}
HEADS = ["tied", "copied", "absent"]


def write_folder(folder, config_kind, head):
    """Save a Llama whose head, if it has one, equals its embedding."""
    model = llama(1, True)
    config = model.config.to_diff_dict() | {"architectures": ["LlamaForCausalLM"]}
    del config[TIE]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | CONFIGS[config_kind]))

    state = model.state_dict()
    if head == "tied":
        torch.save(state, folder / "pytorch_model.bin")
        return folder
    if head == "absent":
        del state[HEAD]
    save_file(copies(state), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder for each config and each way to store the head."""
    root = tmp_path_factory.mktemp("heads")
    return {
        (config, head): write_folder(root / f"{config}, {head}", config, head)
        for config, head in product(CONFIGS, HEADS)
    }


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("head", ["tied", "copied"])
def test_a_folder_with_its_head_is_sound(folders, config, head):
    assert ckptscope.check(folders[config, head]).ok


def test_check_fails_a_folder_that_lost_an_untied_head(folders):
    assert not ckptscope.check(folders["unties", "absent"]).ok


@pytest.mark.parametrize("head", ["tied", "copied"])
def test_diff_needs_no_head_where_both_configs_tie_it(folders, head):
    assert ckptscope.diff(folders["ties", head], folders["ties", "absent"]).ok


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("sound_config", CONFIGS)
@pytest.mark.parametrize("sound_head", ["tied", "copied"])
def test_check_passes_a_headless_folder_that_diff_calls_equivalent_to_a_sound_one(
    folders, config, sound_config, sound_head
):
    sound = folders[sound_config, sound_head]
    headless = folders[config, "absent"]
    is_equivalent = ckptscope.diff(sound, headless).ok
    assert ckptscope.diff(headless, sound).ok == is_equivalent
    assert ckptscope.check(headless).ok or not is_equivalent
