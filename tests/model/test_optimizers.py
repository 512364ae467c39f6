"""Naming an optimizer's state after the parameters that it belongs to."""

import pytest
import torch
from builders import torch_file
from torch import nn

import ckptscope
from ckptscope.model.training.optimizers import optimizers_in, state_names


@pytest.mark.parametrize(
    ("trained", "expected"),
    [([0, 1], ["0.weight", "1.weight"]), ([1], [])],
    ids=["both layers", "either of two equal layers"],
)
def test_state_is_named_only_where_its_owner_is_certain(tmp_path, trained, expected):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    optimizer = torch.optim.SGD([model[layer].weight for layer in trained], momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()

    with ckptscope.open(torch_file(tmp_path / "model.pt", model.state_dict())) as weights:
        parameters = weights.model.tensors
    with ckptscope.open(torch_file(tmp_path / "optimizer.pt", optimizer.state_dict())) as state:
        contents = state.model.contents
    optimizers = optimizers_in(contents.tensors, contents.metadata)

    names = state_names(optimizers, parameters, in_order=True)
    assert list(names.values()) == [f"momentum_buffer of {name}" for name in expected]
