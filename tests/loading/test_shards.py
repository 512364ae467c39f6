import json

import pytest
import torch
from builders import FIXTURES, LFS_POINTER, safetensors_file, sharded, weights, write
from invariants import assert_holds, codes, read, rows, torch_rows

import ckptscope


@pytest.mark.parametrize("extension", ["safetensors", "bin"])
def test_shards_open_by_folder_by_index_or_by_any_shard(tmp_path, extension):
    index = sharded(tmp_path, weights(), extension=extension)
    shards = sorted(tmp_path.glob("model-*"))
    for target in (tmp_path, index, shards[1], shards):
        manifest = read(target)
        assert sorted(rows(manifest)) == sorted(torch_rows(weights()))
        assert len(manifest.files) == 3
    index.unlink()
    assert_holds(tmp_path, weights())


def test_a_missing_shard_makes_the_total_partial(tmp_path, run):
    sharded(tmp_path, weights())
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    manifest = read(tmp_path)
    assert manifest.totals.partial is True
    assert len(manifest.tensors) == 3
    assert len(manifest.findings[0].tensors) == 2
    outcome = run("inspect", tmp_path)
    assert outcome.code == 1
    assert "partial" in outcome.out
    assert "00002-of-00002" in outcome.out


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
        manifest = read(target)
        assert sorted(rows(manifest)) == whole
        assert manifest.details["architecture"] == "llama"
    first = min(split.iterdir())
    for name in (first.name, "renamed.gguf"):
        assert codes(read(write(tmp_path / name, first.read_bytes()))) == {"missing-shard"}


def test_an_index_that_is_a_pointer(tmp_path):
    assert codes(read(write(tmp_path / "model.safetensors.index.json", LFS_POINTER))) == {
        "lfs-pointer"
    }


def test_of_a_name_in_two_shards_the_index_names_the_true_one(tmp_path):
    index = sharded(tmp_path, {"a": torch.ones(2), "b": torch.ones(2)})
    safetensors_file(
        tmp_path / "model-00001-of-00002.safetensors", {"a": torch.ones(2), "b": torch.zeros(2)}
    )
    with ckptscope.open(index) as checkpoint:
        assert checkpoint["b"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("error", "found"), [(0, set()), (1, {"index-mismatch"}), (-1, {"index-mismatch"})]
)
def test_the_parameters_that_an_index_states(tmp_path, error, found):
    index = sharded(tmp_path, weights())
    document = json.loads(index.read_text())
    document["metadata"]["total_parameters"] = 80 + error
    assert codes(read(write(index, json.dumps(document)))) == found
