"""GPTQ and AWQ are measured in their stored order, with the figures of their decoded values."""

import json

import numpy as np
import pytest
import torch
from builders import safetensors_file, write

import ckptscope
from ckptscope.values import scaled_rows

INPUTS, OUTPUTS = 384, 64


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def gptq(bits=4, group=32, is_reordered=False):
    per_word, groups = 32 // bits, INPUTS // group
    order = torch.randperm(INPUTS) if is_reordered else torch.arange(INPUTS)
    parts = {
        "qweight": words(INPUTS // per_word, OUTPUTS),
        "qzeros": words(groups, OUTPUTS // per_word),
        "scales": torch.randn(groups, OUTPUTS).half(),
        "g_idx": (order // group).int(),
    }
    return parts, {"quant_method": "gptq", "bits": bits, "group_size": group}


def awq():
    parts = {
        "qweight": words(INPUTS, OUTPUTS // 8),
        "qzeros": words(INPUTS // 32, OUTPUTS // 8),
        "scales": torch.randn(INPUTS // 32, OUTPUTS).half(),
    }
    return parts, {"quant_method": "awq", "bits": 4, "group_size": 32}


SCHEMES = {
    "awq": awq,
    "gptq": gptq,
    "2 bits": lambda: gptq(bits=2),
    "8 bits": lambda: gptq(bits=8),
    "one group": lambda: gptq(group=INPUTS),
    "groups across pieces": lambda: gptq(group=96),
    "reordered": lambda: gptq(is_reordered=True),
}


@pytest.mark.parametrize("one_scale", [0.5, 0.0, np.inf, np.nan])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_figures_are_those_of_the_decoded_weight(scheme, one_scale, tmp_path, monkeypatch):
    monkeypatch.setattr(scaled_rows, "_PIECE_ELEMENTS", 256 * OUTPUTS)
    torch.manual_seed(0)
    parts, config = SCHEMES[scheme]()
    parts["scales"][-1, 3] = one_scale
    safetensors_file(tmp_path / "model.safetensors", {f"fc.{k}": v for k, v in parts.items()})
    write(tmp_path / "config.json", json.dumps({"quantization_config": config}))
    with ckptscope.open(tmp_path) as checkpoint:
        decoded = {"fc.weight": checkpoint.read("fc.weight", dequantize=True)}

    found = ckptscope.stats(tmp_path, dequantize=True, histogram=True).tensors["fc.weight"]
    expected = ckptscope.stats(decoded, histogram=True).tensors["fc.weight"]
    assert found.stats.to_json() == pytest.approx(expected.stats.to_json(), rel=1e-11)
    assert found.histogram == expected.histogram
