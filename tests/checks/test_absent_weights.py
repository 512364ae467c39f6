"""A file of weights that gives none fails, and a file that was never meant for weights passes."""

import hashlib
import pickle
from argparse import Namespace

import numpy as np
import pytest
import torch
from builders import torch_file, weights, write
from invariants import faults

NO_TENSORS = {("weights-present", "no-tensors")}
MATRIX = [[0.5] * 10 for _ in range(20)]
RAW = np.random.default_rng(0).bytes(800)


def as_lists(module):
    return {name: tensor.tolist() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    "state",
    [
        {"model": {}},
        {"model": None},
        {"state_dict": None},
        {"epoch": 3, "model": {"state_dict": {}}},
        as_lists(torch.nn.Conv2d(3, 4, 3)),
        as_lists(torch.nn.Sequential(torch.nn.Conv2d(1, 2, 1))),
        {"state_dict": {"table": MATRIX}},
        {"fc": {"kernel": RAW}},
    ],
    ids=range(8),
)
def test_a_key_claims_weights(tmp_path, state):
    assert faults(torch_file(tmp_path / "saved", state)) == NO_TENSORS


@pytest.mark.parametrize("name", ["model.pt", "best_model.pth", "checkpoint-5.pkl", "a.ckpt"])
@pytest.mark.parametrize("state", [{}, {"first": MATRIX}, {"first": RAW}], ids=range(3))
def test_the_name_claims_weights(tmp_path, name, state):
    assert faults(torch_file(tmp_path / name, state)) == NO_TENSORS


def test_an_empty_file_with_a_checkpoints_extension(tmp_path):
    assert faults(torch_file(tmp_path / "a.pt", {})) == NO_TENSORS


def test_a_loaders_file_that_holds_something_else(tmp_path):
    assert faults(torch_file(tmp_path / "pytorch_model.bin", {"epoch": 3})) == NO_TENSORS


@pytest.mark.parametrize("make", [lambda: RAW * 2000, lambda: torch.rand(400, 400).tolist()])
def test_much_unread_data_fails_under_any_name(tmp_path, make):
    assert faults(torch_file(tmp_path / "saved", {"first": make()})) == NO_TENSORS


def test_a_weight_kept_as_lists_beside_tensors(tmp_path):
    state = weights() | {"conv.weight": torch.rand(4, 3, 3, 3).tolist()}
    assert faults(torch_file(tmp_path / "a.pt", state)) == {("all-weights-read", "unknown-dtype")}


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("history.pt", {"confusion": MATRIX, "loss": [0.5] * 30}),
        ("model_metrics.pt", {"confusion": MATRIX}),
        ("args.pt", Namespace(model=None, lr=0.1)),
        ("config.pt", {"model": "resnet50", "weights": [0.3, 0.7]}),
        ("custom_checkpoint_0.pkl", {}),
        ("a.ckpt", {"state_dict": weights(), "hyper_parameters": {"weight": MATRIX}}),
    ],
)
def test_what_torch_saved_for_another_purpose_passes(tmp_path, name, state):
    assert not faults(torch_file(tmp_path / name, state))


@pytest.mark.parametrize(
    ("name", "state"),
    [("metrics.pkl", {"per_class": MATRIX}), ("params.pkl", {"lr": 0.1}), ("cache.pkl", {})],
)
def test_a_pickle_for_another_purpose_passes(tmp_path, name, state):
    assert not faults(write(tmp_path / name, pickle.dumps(state)))


@pytest.mark.parametrize("count", [5, 20_000])
def test_digests_pass_however_many(tmp_path, count):
    digests = {f"{n}.jpg": hashlib.sha512(str(n).encode()).digest() for n in range(count)}
    assert not faults(write(tmp_path / "hashes.pkl", pickle.dumps(digests)))


def test_digests_under_the_names_of_weights_pass(tmp_path):
    digests = {name: hashlib.sha256(name.encode()).digest() for name in weights()}
    assert not faults(write(tmp_path / "hashes.pkl", pickle.dumps(digests)))


def test_a_model_on_the_meta_device(tmp_path):
    assert faults(torch_file(tmp_path / "a.pt", {"w": torch.ones(3, device="meta")})) == NO_TENSORS


def optimizer_state():
    layer = torch.nn.Linear(3, 3)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


def test_an_empty_state_dict_beside_an_optimizer(tmp_path):
    state = {"state_dict": {}, "optimizer": optimizer_state()}
    assert faults(torch_file(tmp_path / "a.ckpt", state)) == NO_TENSORS


def test_no_model_is_needed_beside_its_average(tmp_path):
    """As Ultralytics saves a run."""
    state = {"model": None, "ema": weights(), "optimizer": optimizer_state()}
    assert not faults(torch_file(tmp_path / "last.pt", state))
