"""Folders, shards, caches, configs, and the choice of tensors."""

import json
import sys
import types
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest
import torch
from builders import (
    FIXTURES,
    LFS_POINTER,
    external_onnx,
    gguf_file,
    onnx_file,
    safetensors_file,
    sharded,
    torch_file,
    weights,
    write,
)
from invariants import assert_holds, codes, read, rows, torch_rows

import ckptscope


@pytest.mark.parametrize("extension", ["safetensors", "bin"])
def test_shards_open_by_folder_by_index_or_by_any_shard(tmp_path, extension):
    index = sharded(tmp_path, weights(), extension=extension)
    shards = sorted(tmp_path.glob("model-*"))
    for target in (tmp_path, index, shards[1], shards):
        manifest = read(target)
        assert (sorted(rows(manifest)), len(manifest.files)) == (sorted(torch_rows(weights())), 3)
    index.unlink()
    assert_holds(tmp_path, weights())


def test_a_missing_shard_makes_the_total_partial(tmp_path, run):
    sharded(tmp_path, weights())
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    manifest = read(tmp_path)
    assert (manifest.totals.partial, len(manifest.tensors), len(manifest.findings[0].tensors)) == (
        True,
        3,
        2,
    )
    outcome = run("inspect", tmp_path)
    assert (outcome.code, "partial" in outcome.out, "00002-of-00002" in outcome.out) == (
        1,
        True,
        True,
    )


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (
            lambda index: index["weight_map"].update(ghost="model-00001-of-00002.safetensors"),
            "index-mismatch",
        ),
        (lambda index: index["weight_map"].pop("embed.weight"), "index-mismatch"),
        (lambda index: index["metadata"].update(total_size=5), "index-mismatch"),
        (lambda index: index["weight_map"].update(ghost="../other.safetensors"), "unsafe-path"),
        (lambda index: index.update(weight_map=[]), "malformed"),
    ],
)
def test_an_index_is_held_against_its_shards(tmp_path, change, code):
    path = sharded(tmp_path, weights())
    change(index := json.loads(path.read_text()))
    assert codes(read(write(path, json.dumps(index)))) == {code}


def test_split_gguf(tmp_path):
    split = FIXTURES / "pairs/llama/split"
    whole = sorted(rows(read(FIXTURES / "pairs/llama/Q4_K_M.gguf")))
    for target in (split, *split.iterdir()):
        assert (sorted(rows(read(target))), read(target).details["architecture"]) == (
            whole,
            "llama",
        )
    first = min(split.iterdir())
    for name in (first.name, "renamed.gguf"):
        assert codes(read(write(tmp_path / name, first.read_bytes()))) == {"missing-shard"}


def test_a_hub_cache_works_as_it_lies(tmp_path):
    repository = tmp_path / "models--org--name"
    snapshot = repository / "snapshots/abc"
    sharded(snapshot, weights())
    external_onnx(snapshot / "onnx/model.onnx", weights(), "model.onnx_data")
    (repository / "blobs").mkdir()
    for number, path in enumerate([path for path in snapshot.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(repository / f"blobs/{number}"))
    assert_holds(snapshot / "onnx/model.onnx", weights())
    for target in (snapshot, repository):
        assert [item.verdict for item in ckptscope.check(target).checkpoints] == ["pass", "pass"]


def test_a_folder_is_listed_in_natural_order_past_bad_and_foreign_files(tmp_path, run):
    for name in ("step10.pt", "step2.pt", "sub/weights.dat"):
        torch_file(tmp_path / name, weights())
    write(tmp_path / "step5.pt", LFS_POINTER)
    for name in (
        "README.md",
        "config.json",
        "voice.bin",
        "._step2.pt",
        ".git/objects/a.pt",
        "env/pyvenv.cfg",
        "env/lib/site.pth",
        "notes",
    ):
        write(tmp_path / name, b"\1\2 no checkpoint")
    outcome = run("manifest", tmp_path, "--json", "--expect", "step2.pt", "--expect", "conds.pt")
    found = [(Path(item["path"]).name, item["format"]) for item in outcome.json["checkpoints"]]
    assert found == [
        ("step2.pt", "pytorch"),
        ("step5.pt", None),
        ("step10.pt", "pytorch"),
        ("weights.dat", "pytorch"),
        ("conds.pt", None),
    ]
    assert outcome.json["checkpoints"][-1]["findings"][0]["code"] == "missing-file"
    assert (outcome.code, outcome.json["totals"]["parameters"]) == (1, 240)


def test_the_main_checkpoint_of_a_folder(tmp_path, run):
    def chosen():
        return Path(ckptscope.read_manifest(tmp_path).path).name

    torch_file(tmp_path / "optimizer.pt", weights())
    assert chosen() == "optimizer.pt"
    onnx_file(tmp_path / "onnx/model.onnx", weights())
    assert chosen() == "model.onnx"
    torch_file(tmp_path / "pytorch_model.bin", weights())
    assert chosen() == "pytorch_model.bin"
    safetensors_file(tmp_path / "t3.safetensors", weights())
    assert "t3.safetensors" in run("tree", tmp_path).err

    gguf_file(tmp_path / "ve.gguf", weights())
    refusal = run("tree", tmp_path)
    assert (refusal.code, "ve.gguf" in refusal.err, "t3.safetensors" in refusal.err) == (
        2,
        True,
        True,
    )
    assert len(run("inspect", tmp_path, "--json").json["checkpoints"]) == 2
    assert len(run("inspect", tmp_path).out.splitlines()) == 4


def test_targets_that_are_not_there(tmp_path, run):
    assert run("inspect", tmp_path).code == 2
    assert "hf://owner/repo" in run("inspect", "owner/repo").err
    outcome = run("manifest", tmp_path / "nope.pt", FIXTURES / "model.safetensors")
    assert (outcome.code, "nope.pt does not exist" in outcome.err, "head.bias" in outcome.out) == (
        2,
        True,
        True,
    )


def test_the_choice_of_tensors(tmp_path, run):
    path = torch_file(tmp_path / "a.pt", {"model": weights(1), "ema": {"shadow": weights(0)}})

    def names(**options):
        return [name for name, _, _ in rows(read(path, **options))]

    assert names() == list(weights(1))
    assert names(state_key="ema.shadow") == ["embed.weight"]
    assert names(all=True, include=["*embed*"]) == ["model.embed.weight", "ema.shadow.embed.weight"]
    assert names(include=["layers.*"], exclude=["*.bias"]) == ["layers.0.fc.weight"]
    assert "the nearest keys: ema" in run("tree", path, "--state-key", "emaa").err
    assert run("stats", path, "--include", "nothing").code == 2


def test_a_prefix_of_flat_names_is_no_wrapper(tmp_path):
    state = {"model.w": torch.ones(1), "lm_head.weight": torch.ones(1)}
    assert_holds(torch_file(tmp_path / "a.bin", state), state)


def test_a_transformers_config(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=20, n_positions=6)
    model = transformers.GPT2LMHeadModel(config).bfloat16()
    model.save_pretrained(tmp_path)
    manifest = read(tmp_path / "config.json")
    assert (manifest.format, rows(manifest)) == ("config", torch_rows(model.state_dict()))
    assert manifest.totals.parameters == model.num_parameters() == read(tmp_path).totals.parameters
    comparison = ckptscope.diff(tmp_path / "config.json", tmp_path)
    assert (comparison.verdict, comparison.values_compared) == ("equivalent", False)


def test_remote_code_is_never_run(tmp_path, run):
    write(tmp_path / "custom.py", f"open({str(tmp_path / 'witness')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}
    outcome = run(
        "tree",
        write(tmp_path / "config.json", json.dumps({"model_type": "custom", "auto_map": auto_map})),
    )
    assert (outcome.code, "remote code" in outcome.err, (tmp_path / "witness").exists()) == (
        2,
        True,
        False,
    )


def test_a_missing_package_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "ckptscope[transformers]" in run("tree", FIXTURES / "pairs/llama/hf/config.json").err


def test_an_mmpretrain_config_needs_trust(tmp_path, run):
    path = write(tmp_path / "net.py", f"open({str(tmp_path / 'witness')!r}, 'w')\nmodel = dict()\n")
    outcome = run("tree", path)
    assert (outcome.code, "--trust-config" in outcome.err, (tmp_path / "witness").exists()) == (
        2,
        True,
        False,
    )


@pytest.mark.filterwarnings("ignore")
def test_mmpretrain_configs(tmp_path, monkeypatch):
    # mmpretrain imports torchvision, which has no build that goes with the CPU torch of the tests.
    for suffix in (
        "",
        ".ops",
        ".ops.boxes",
        ".transforms",
        ".transforms.functional",
        ".transforms.transforms",
    ):
        module = types.ModuleType(f"torchvision{suffix}")
        module.__spec__, module.InterpolationMode = ModuleSpec(module.__name__, None), object
        monkeypatch.setitem(sys.modules, module.__name__, module)
    import mmengine
    import mmpretrain

    source = Path(mmpretrain.__file__).parent / ".mim/configs/resnet/resnet18_8xb16_cifar10.py"
    paths = [source, tmp_path / "net.json", tmp_path / "net.yml"]
    for path in paths[1:]:
        mmengine.Config.fromfile(source).dump(path)
    for path in paths:
        totals = read(path, trust_config=True).totals
        assert (totals.tensors, totals.parameters) == (122, 11_173_962)


def test_an_index_that_is_a_pointer(tmp_path):
    assert codes(read(write(tmp_path / "model.safetensors.index.json", LFS_POINTER))) == {
        "lfs-pointer"
    }


def test_the_architecture_that_a_file_or_its_config_states(tmp_path):
    write(tmp_path / "config.json", '{"model_type": "bert"}')
    paths = [
        onnx_file(tmp_path / "onnx/a.onnx", weights()),
        torch_file(tmp_path / "a.pt", {"arch": "vgg", "model": weights()}),
    ]
    assert [read(path).details["architecture"] for path in paths] == ["bert", "vgg"]
