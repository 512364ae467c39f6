"""Folded norms, against torch's own."""

import pytest
import torch
from builders import export, torch_file
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import ckptscope


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 1, 2, None])
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_weight_norms(tmp_path, out, wrap, dim):
    model = nn.Sequential(wrap(nn.Conv1d(4, 6, 3), dim=dim))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + torch.rand_like(parameter))
    source = torch_file(tmp_path / "model.pt", model.state_dict())
    if parametrize.is_parametrized(model[0]):
        parametrize.remove_parametrizations(model[0], "weight")
    else:
        nn.utils.remove_weight_norm(model[0])
    ckptscope.convert(source, out, fold=["weight-norm"], strict=True)
    torch.testing.assert_close(load_file(out), dict(model.state_dict()))
    assert ckptscope.diff(source, model.state_dict()).verdict == "equivalent"
    assert ckptscope.diff(model.half().state_dict(), source).verdict == "equivalent"
    assert (
        ckptscope.diff(
            source,
            {name: value.float() * 1.001 for name, value in model.state_dict().items()},
            include=["*weight"],
        ).verdict
        == "different"
    )


class Block(nn.Module):
    def __init__(self, epsilon=1e-5):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8, epsilon)
        self.tail = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8, epsilon))
        for norm in (self.bn1, self.tail[1]):
            for vector in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(vector, 0.01, 1)
        self.eval()

    def forward(self, x):
        return self.tail(self.bn1(self.conv1(x)).relu())


def test_batch_norms_fold_as_torch_fuses_them(tmp_path, out):
    model = Block()
    conversion = ckptscope.convert(
        torch_file(tmp_path / "model.pt", model.state_dict()), out, fold=["weight-norm,batch-norm"]
    )
    fused = {
        "conv1": nn.utils.fuse_conv_bn_eval(model.conv1, model.bn1),
        "tail.0": nn.utils.fuse_conv_bn_eval(*model.tail),
    }
    expected = {
        f"{name}.{leaf}": value
        for name, layer in fused.items()
        for leaf, value in layer.state_dict().items()
    }
    torch.testing.assert_close(load_file(out), expected)
    assert "epsilon 1e-05" in conversion.notes[0]


def test_a_norm_before_its_namesake_is_kept(tmp_path, out):
    model = nn.ModuleDict({"bn1": nn.BatchNorm2d(4), "conv1": nn.Conv2d(4, 4, 1)})
    conversion = ckptscope.convert(
        torch_file(tmp_path / "model.pt", model.state_dict()), out, fold=["batch-norm"]
    )
    assert "1 batch norm was kept" in conversion.warnings[0]
    assert load_file(out).keys() == model.state_dict().keys()


@pytest.mark.parametrize("epsilon", [1e-5, 1e-3])
@pytest.mark.parametrize("dynamo", [False, True])
def test_diff_verifies_what_an_exporter_fused(tmp_path, dynamo, epsilon):
    model = Block(epsilon)
    graph = export(model, torch.ones(1, 3, 8, 8), tmp_path / "model.onnx", dynamo)
    comparison = ckptscope.diff(model.state_dict(), graph)
    assert comparison.verdict == "equivalent", comparison.causes
    assert f"assuming epsilon {epsilon:g}" in comparison.causes[0]
    model.bn1.running_mean[0] += 0.01
    assert ckptscope.diff(graph, model.state_dict()).verdict == "different"
