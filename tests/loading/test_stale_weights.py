"""Of two sets of weights in a component's folder, we read the one that diffusers loads."""

import diffusers
import numpy as np
import pytest
import torch
from invariants import message

import ckptscope

BIAS = "conv_in.bias"
LATER_SAVES = {
    "shards over a single file": ({}, {"max_shard_size": "10KB"}),
    "a single file over shards": ({"max_shard_size": "10KB"}, {}),
    "a .bin over safetensors": ({}, {"safe_serialization": False}),
    "shards over a .bin": (
        {"safe_serialization": False},
        {"safe_serialization": False, "max_shard_size": "10KB"},
    ),
}


@pytest.fixture(params=LATER_SAVES)
def pipeline(request, tmp_path):
    """A pipeline whose UNet was changed, and then saved again in another form."""
    first, second = LATER_SAVES[request.param]
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(
        block_out_channels=(4,), norm_num_groups=2, attention_head_dim=2, **blocks
    )
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path, **first)
    torch.nn.init.ones_(unet.get_parameter(BIAS))
    unet.save_pretrained(tmp_path / "unet", **second)
    return tmp_path


def loaded_bias(pipeline):
    return diffusers.DDPMPipeline.from_pretrained(pipeline).unet.get_parameter(BIAS).detach()


def test_the_values_are_those_that_diffusers_loads(pipeline):
    with ckptscope.open(pipeline) as checkpoint:
        np.testing.assert_array_equal(checkpoint[f"unet.{BIAS}"], loaded_bias(pipeline))


@pytest.mark.parametrize("pipeline", ["shards over a single file"], indirect=True)
def test_check_names_the_set_that_diffusers_loads(pipeline):
    taken = ckptscope.check(pipeline).worst_first[0].manifest
    conflict = message(taken, "conflicting-weights")
    assert "will take diffusion_pytorch_model.safetensors.index.json" in conflict
