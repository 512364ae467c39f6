"""`--fold-pair` names the layer before a batch norm."""

from collections import OrderedDict

import pytest
import torch
from builders import safetensors_file, torch_file
from safetensors.torch import load_file
from torch import nn

import ckptscope

PAIRS = ["*.conv_pw=*.bn1", "*.conv_dw=*.bn2"]


def block():
    layers = OrderedDict(
        conv_pw=nn.Conv2d(4, 8, 1, bias=False), bn1=nn.BatchNorm2d(8), act=nn.ReLU6(),
        conv_dw=nn.Conv2d(8, 8, 3, groups=8), bn2=nn.BatchNorm2d(8),
        conv3=nn.Conv2d(8, 4, 1), bn3=nn.BatchNorm2d(4),
    )  # fmt: skip
    return nn.Sequential(layers)


@pytest.fixture
def network():
    torch.manual_seed(0)
    network = nn.Sequential(block(), block())
    for _ in range(30):
        network(torch.randn(8, 4, 9, 9))
    return network.eval()


@pytest.fixture
def source(tmp_path, network):
    return safetensors_file(tmp_path / "a.safetensors", network.state_dict())


@pytest.mark.parametrize(
    ("options", "folded"),
    [
        ({"fold_pair": PAIRS}, ["bn1", "bn2"]),
        ({"fold_pair": PAIRS, "fold": "batch-norm"}, ["bn1", "bn2", "bn3"]),
        ({"fold_pair": "{i}.conv{i}={i}.bn{i}"}, ["bn3"]),
    ],
)
def test_the_outputs_stay_the_same(network, source, out, options, folded):
    images = torch.randn(2, 4, 9, 9)
    expected = network(images)
    ckptscope.convert(source, out, epsilon=1e-5, strict=True, **options)
    for own in network:
        for name in folded:
            setattr(own, name, nn.Identity())
        if "bn1" in folded:
            own.conv_pw.bias = nn.Parameter(torch.zeros(8))
    network.load_state_dict(load_file(out))
    torch.testing.assert_close(network(images), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (["conv_pw"], "not a layer and a norm"),
        (["conv_pw=bn1"], "no such layer"),
        ([*PAIRS, "*.conv3=*.bn4"], "at .*conv3: no such layer"),
        (["*.conv_pw=*.bn3"], "4 channels"),
        (["*.conv_pw=*.bn1", "*.conv_dw=*.bn1"], "after both"),
    ],
)
def test_a_wrong_pair_is_refused(source, out, pairs, words):
    with pytest.raises(ckptscope.UsageError, match=words):
        ckptscope.convert(source, out, fold_pair=pairs, epsilon=1e-5)


def test_a_recorded_order_outweighs_the_pair(tmp_path, network, out):
    with pytest.raises(ckptscope.UsageError, match="another module lies between"):
        ckptscope.convert(torch_file(tmp_path / "a.pt", network), out, fold_pair="*.conv_pw=*.bn2")
