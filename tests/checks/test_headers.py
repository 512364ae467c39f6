"""Each rule that the readers apply or that needs only the headers, by its id."""

import json

import numpy as np
import pytest
import torch
from builders import (
    LFS_POINTER,
    onnx_file,
    raw_gguf,
    raw_safetensors,
    safetensors_file,
    sharded,
    torch_file,
    weights,
    write,
)
from invariants import faults, read, report_of, rules

import ckptscope


def listed(target):
    return rules(read(target))


def noted(target):
    (result,) = ckptscope.check(target).checkpoints
    return rules(result.manifest, "note")


def edit_index(folder, change):
    index = sharded(folder, weights())
    document = json.loads(index.read_text())
    change(document)
    return write(index, json.dumps(document))


class Custom:
    """A class that `torch.load(weights_only=True)` doesn't know."""


def test_the_headers_that_were_read_are_counted(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", weights())
    assert report_of("headers", path).checked == ["the headers of 5 tensors"]


def test_a_pointer_in_place_of_the_file(tmp_path):
    assert listed(write(tmp_path / "a.pt", LFS_POINTER)) == {("file-format", "lfs-pointer")}


def test_a_file_that_is_cut_off(tmp_path):
    path = safetensors_file(tmp_path / "a.safetensors", weights())
    write(path, path.read_bytes()[:-8])
    assert listed(path) == {("file-structure", "truncated")}
    assert ("readable-values", "not-checked") in noted(path)


def test_a_header_beyond_the_limits(tmp_path):
    path = raw_safetensors(tmp_path / "a.safetensors", '{"a":' + "[" * 100_000)
    assert listed(path) == {("limits", "limit-exceeded")}


def test_a_shard_that_is_absent(tmp_path):
    index = sharded(tmp_path, weights())
    max(tmp_path.glob("*.safetensors")).unlink()
    assert ("files-present", "missing-shard") in listed(index)


def test_a_tensor_that_the_index_leaves_out(tmp_path):
    index = edit_index(tmp_path, lambda document: document["weight_map"].popitem())
    assert listed(index) == {("shard-index", "index-mismatch")}


def test_an_index_that_miscounts_the_parameters(tmp_path):
    index = edit_index(tmp_path, lambda document: document["metadata"].update(total_parameters=7))
    assert listed(index) == {("total-parameters", "index-mismatch")}


def test_a_pickle_with_a_foreign_class(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"model": weights(), "extra": Custom()})
    assert listed(path) == {("pickle-imports", "foreign-class")}


def test_no_pickle_is_called_safe(tmp_path):
    assert ("pickle-safety", "not-checked") in noted(torch_file(tmp_path / "a.pt", weights()))


def test_a_type_that_is_not_known(tmp_path):
    path = write(tmp_path / "a.gguf", raw_gguf([("w", [8], 999, 0)], b"\1" * 32))
    assert listed(path) == {("readable-data", "unknown-dtype")}


def test_a_name_that_is_too_long_for_ggml(tmp_path):
    def named(name):
        return write(tmp_path / "a.gguf", raw_gguf([(name, [8], 0, 0)], b"\1" * 32))

    assert not faults(named("w" * 63))
    assert faults(named("w" * 64)) == {("ggml-limits", "loader-refuses")}


@pytest.mark.parametrize("name", ["module.fc.weight", "block._orig_mod.fc.weight"])
def test_a_wrapper_in_the_names(tmp_path, name):
    path = torch_file(tmp_path / "a.pt", {name: torch.ones(2)})
    assert listed(path) == {("plain-names", "wrapper-prefix")}


def test_a_slice_with_its_whole_storage(tmp_path):
    path = torch_file(tmp_path / "a.pt", {"w": torch.ones(250_000)[:10]})
    assert listed(path) == {("storage-size", "oversized-storage")}


def test_a_graph_may_have_empty_tensors(tmp_path):
    empty = {name: np.ones(0, np.float32) for name in ("roi", "scales")}
    assert listed(onnx_file(tmp_path / "a.onnx", empty)) == set()


def test_only_a_file_without_checksums_is_said_to_have_none(tmp_path):
    skip = ("has-checksums", "not-checked")
    assert skip in noted(safetensors_file(tmp_path / "a.safetensors", weights()))
    assert skip not in noted(torch_file(tmp_path / "a.pt", weights()))
