import json

import pytest
import torch
from builders import safetensors_file, torch_file, weights, write
from invariants import read


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype)


I32, U8, U32 = torch.int32, torch.uint8, torch.uint32
NF4_STATE = torch.tensor(list(b'{"quant_type": "nf4", "shape": [128, 64]}'), dtype=U8)

# Each holds one layer of 128 outputs and 64 inputs.
PACKED = {
    "gptq": {
        "qweight": ones(8, 128, dtype=I32),
        "qzeros": ones(2, 16, dtype=I32),
        "scales": ones(2, 128),
        "g_idx": ones(64, dtype=I32),
    },
    "gptq 3-bit": {
        "qweight": ones(6, 128, dtype=I32),
        "qzeros": ones(2, 12, dtype=I32),
        "scales": ones(2, 128),
    },
    "awq": {
        "qweight": ones(64, 16, dtype=I32),
        "qzeros": ones(2, 16, dtype=I32),
        "scales": ones(2, 128),
    },
    "bitsandbytes": {
        "weight": ones(4096, 1, dtype=U8),
        "weight.absmax": ones(128),
        "weight.quant_map": ones(16),
        "weight.nested_absmax": ones(1),
        "weight.quant_state.bitsandbytes__nf4": NF4_STATE,
    },
    "bitsandbytes in bfloat16": {
        "weight": ones(2048, 1, dtype=torch.bfloat16),
        "weight.absmax": ones(64),
        "weight.quant_state.bitsandbytes__nf4": NF4_STATE,
    },
    "bitsandbytes 8-bit": {
        "weight": ones(128, 64, dtype=torch.int8),
        "SCB": ones(128),
        "weight_format": ones(dtype=U8),
    },
    "mxfp4": {"proj_blocks": ones(128, 2, 16, dtype=U8), "proj_scales": ones(128, 2, dtype=U8)},
    "compressed-tensors": {
        "weight_packed": ones(128, 8, dtype=I32),
        "weight_scale": ones(128, 2),
        "weight_shape": torch.tensor([128, 64]),
    },
    "compressed fp4": {
        "weight_packed": ones(128, 32, dtype=U8),
        "weight_scale": ones(128, 4),
        "weight_global_scale": ones(1),
    },
    "mlx": {"weight": ones(128, 12, dtype=U32), "scales": ones(128, 2), "biases": ones(128, 2)},
    "fp8": {"weight": ones(128, 64, dtype=torch.float8_e4m3fn), "weight_scale_inv": ones(1, 1)},
}


@pytest.mark.parametrize("scheme", PACKED)
def test_packed_weights_are_unpacked_and_labelled_as_inferred(tmp_path, scheme):
    tensors = {
        f"fc.{name}": value for name, value in (PACKED[scheme] | {"bias": ones(128)}).items()
    }
    write(tmp_path / "config.json", json.dumps({"quantization": {"bits": 6}}))
    totals = read(safetensors_file(tmp_path / "model.safetensors", tensors)).totals
    assert totals.elements == sum(value.numel() for value in tensors.values())
    assert totals.parameters == 128 * 64 + 128
    assert all(step.inferred for step in totals.adjustments)


def test_mlx_without_its_config_is_not_guessed(tmp_path, run):
    path = safetensors_file(
        tmp_path / "a.safetensors", {f"fc.{k}": v for k, v in PACKED["mlx"].items()}
    )
    assert read(path).totals.parameters == 128 * 12
    assert "counted as stored" in run("inspect", path).out


def test_buffers_are_left_out_and_their_namesakes_are_not(tmp_path):
    buffers = "bn.running_mean bn.num_batches_tracked rotary.inv_freq emb.position_ids"
    buffers += " dec.causal_mask rope_freqs.weight fc.weight_u fc.weight_v"
    buffers += " codebook.embed codebook.embed_avg codebook.cluster_size codebook.inited"
    tensors = {name: ones(7) for name in buffers.split()} | {"h.0.attn.bias": ones(1, 1, 8, 8)}
    parameters = {
        "h.1.attn.bias": ones(5),
        "mask_token": ones(5),
        "conv.weight_v": ones(5, 1),
        "tokens.embed": ones(5),
        "norm.scales": ones(5),
        "layer.scale": ones(5),
    }
    assert (
        read(safetensors_file(tmp_path / "a.safetensors", tensors | parameters)).totals.parameters
        == 30
    )


def test_a_trainers_state_is_no_parameter(tmp_path):
    state = {
        "model": weights(),
        "ema": weights(seed=1),
        "optimizer": {"state": {0: {"exp_avg": ones(9)}}},
    }
    totals = read(torch_file(tmp_path / "a.pt", state), all=True).totals
    assert totals.parameters == 80
    adjustments = {step.kind: step.elements for step in totals.adjustments}
    assert adjustments == {"ema": -80, "optimizer": -9}


OPTIMIZER = {"state": {0: {"exp_avg": ones(99)}}, "param_groups": [{"lr": 0.1}]}


@pytest.mark.parametrize(
    "state",
    [
        {"model": None, "ema": weights(), "optimizer": OPTIMIZER},
        {"G": weights(), "G_ema": weights(), "whatever": OPTIMIZER},
        {"app": {"model": weights(), "optim": OPTIMIZER}},
        {"state_dict": weights() | {f"model_ema.{k}": v for k, v in weights().items()}},
        {f"opt_model.ema.{name}": value for name, value in weights().items()},
        {"average_pool": {"w": ones(30)}, "swarm": {"w": ones(20)}, "body": {"w": ones(30)}},
        {"decoder": {"w": ones(70)}, "generator": {"w": ones(10)}},
    ],
    ids=[
        "only averages",
        "no usual wrapper",
        "nested",
        "flat averages",
        "modules with such names",
        "entries with such names",
        "an output layer called generator",
    ],
)
def test_the_layouts_of_training_scripts(tmp_path, state):
    assert read(torch_file(tmp_path / "a.pt", state)).totals.parameters == 80
