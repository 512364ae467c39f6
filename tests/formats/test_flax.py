"""Flax's MessagePack files, beyond what the library's own samples show."""

import json

import msgspec
import numpy as np
import pytest
from builders import write
from invariants import codes, read
from ports import PORTS, arrays_in, fault_codes
from safetensors.numpy import save_file

import ckptscope


def array(values, type_name=None):
    fields = (values.shape, type_name or values.dtype.name, values.tobytes())
    return msgspec.msgpack.Ext(1, msgspec.msgpack.encode(fields))


def flax_file(path, tree):
    return write(path, msgspec.msgpack.encode(tree))


ONES = array(np.ones(2, "f4"))


def test_other_leaves_are_metadata():
    assert read(PORTS / "flax/odd.msgpack").metadata == {"lr": 0.1, "note": "text", "nothing": None}


@pytest.mark.parametrize("size", [0, 1, 5, 300, 70_000])
def test_every_width_of_a_length_and_a_number(size, tmp_path):
    numbers = {
        "small": -size,
        "large": size << 20,
        "text": "x" * size,
        "list": [True] * min(size, 20),
    }
    values = np.arange(size, dtype="u1")
    path = flax_file(
        tmp_path / "a", numbers | {str(n): n for n in range(20)} | {"w": array(values)}
    )
    np.testing.assert_array_equal(arrays_in(path)["w"], values)
    metadata = read(path).metadata
    assert [metadata[key] for key in ("small", "large", "text")] == [-size, size << 20, "x" * size]


def test_a_cut_file_lists_what_survives(tmp_path):
    data = (PORTS / "flax/transformer.msgpack").read_bytes()
    manifest = read(write(tmp_path / "cut", data[:2000]))
    assert [tensor.complete for tensor in manifest.tensors] == [True, False]
    assert codes(manifest) == {"truncated"}


@pytest.mark.parametrize(
    ("leaf", "code"),
    [
        (array(np.ones(2, "f4"), "float64"), "malformed"),
        (
            {"__msgpack_chunked_array__": True, "shape": {"0": 3}, "chunks": {"0": ONES}},
            "malformed",
        ),
        (array(np.ones(2, "f4"), "float33"), "unknown-dtype"),
        ("PLACEHOLDER://w", "not-checked"),
        (bytes(5000), "not-checked"),
    ],
)
def test_a_leaf_that_cannot_be_read_leaves_the_list_partial(leaf, code, tmp_path):
    manifest = read(flax_file(tmp_path / "a", {"first": ONES, "w": leaf}))
    assert codes(manifest) == {code}
    assert manifest.totals.partial


def test_deep_nesting_passes_a_limit(tmp_path):
    tree = ONES
    for _ in range(150):
        tree = {"a": tree}
    assert codes(read(flax_file(tmp_path / "a", {"w": ONES, "deep": tree}))) == {"limit-exceeded"}


def test_other_messagepack_is_no_checkpoint(tmp_path):
    flax_file(tmp_path / "records.msgpack", {"names": ["a", "b"]})
    assert codes(read(tmp_path / "records.msgpack")) == {"unknown-format"}
    flax_file(tmp_path / "checkpoint_100", {"w": ONES})
    assert fault_codes(tmp_path) == set()


def test_the_shards_of_transformers(tmp_path):
    shards = {f"h/{n}/kernel": f"flax_model-0000{n}-of-00002.msgpack" for n in (1, 2)}
    for number, name in enumerate(shards.values(), 1):
        flax_file(tmp_path / name, {"h": {str(number): {"kernel": ONES}}})
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": shards}))
    assert list(arrays_in(tmp_path)) == ["h.1.kernel", "h.2.kernel"]
    assert fault_codes(tmp_path) == set()


def test_an_index_whose_shards_were_not_downloaded(tmp_path):
    shards = {"kernel": "flax_model-00001-of-00001.msgpack"}
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": shards}))
    assert not ckptscope.check(tmp_path).ok
    save_file({"w": np.arange(4.0)}, tmp_path / "model.safetensors")
    assert ckptscope.check(tmp_path).ok


LAYER = {"kernel": ONES}


@pytest.mark.parametrize(
    ("tree", "names"),
    [
        ({"model": LAYER, "lm_head": LAYER}, ["model.kernel", "lm_head.kernel"]),
        ({"model": LAYER, "final_logits_bias": ONES}, ["model.kernel", "final_logits_bias"]),
        ({"model": LAYER, "optimizer": LAYER, "ema": LAYER}, ["kernel"]),
        ({"params": LAYER, "cache": LAYER}, ["kernel"]),
        (
            {"params": LAYER, "batch_stats": {"mean": ONES}, "ema_params": LAYER},
            ["params.kernel", "batch_stats.mean"],
        ),
    ],
)
def test_a_module_that_is_called_model_is_not_the_whole(tree, names, tmp_path):
    assert list(arrays_in(flax_file(tmp_path / "a", tree))) == names


def test_adams_state_and_a_random_key_are_no_parameters(tmp_path):
    zeros = {"kernel": array(np.zeros((8, 8), "f4"))}
    adam = {"count": array(np.array(0, "i4")), "mu": zeros, "nu": zeros}
    latent = {"mu": ONES, "nu": ONES}
    tree = {"0": latent, "1": {"0": adam}, "dropout_rng": array(np.ones(2, "u4"))}
    path = flax_file(tmp_path / "a", tree)
    assert read(path).totals.parameters == 4
    assert fault_codes(path) == set()
