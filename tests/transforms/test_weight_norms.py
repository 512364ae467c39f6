"""Folded weight norms, against torch's own."""

import pytest
import torch
from builders import torch_file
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
    larger = {name: value.float() * 1.001 for name, value in model.state_dict().items()}
    assert ckptscope.diff(source, larger, include=["*weight"]).verdict == "different"


def test_a_weight_that_is_stored_beside_its_norm_is_not_replaced(tmp_path, out):
    state = {"weight": torch.ones(2, 3), "weight_g": torch.ones(2, 1), "weight_v": torch.ones(2, 3)}
    conversion = ckptscope.convert(torch_file(tmp_path / "a.pt", state), out, fold=["weight-norm"])
    assert conversion.warning_codes == ["unmatched"]
    torch.testing.assert_close(load_file(out), state)
