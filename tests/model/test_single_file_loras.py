"""A kohya LoRA on a single Stable Diffusion file, held against diffusers' own merge."""

import re

import numpy as np
import pipelines
import pytest
import torch
from builders import safetensors_file, torch_file
from models import saved

import ckptscope
from ckptscope.model.adapters.ldm_names import other_unet_names

RANK = 2
ATTENDING_DOWN, PLAIN_DOWN = "CrossAttnDownBlock2D", "DownBlock2D"
ATTENDING_UP, PLAIN_UP = "CrossAttnUpBlock2D", "UpBlock2D"
LEVELS = {"block_out_channels": (8, 16, 16), "layers_per_block": 2}
# The layers that diffusers takes from a kohya file.
TRAINED = re.compile(r".*(attentions|resnets|samplers|layers)\.\d.*")
NORMS = {"norm1": "in_layers.0", "norm2": "out_layers.0"}
OPEN_CLIP = {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positional_embedding",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


def sd(**changes):
    pipeline = pipelines.stable_diffusion()
    pipeline.unet = pipelines.unet(
        down_block_types=(ATTENDING_DOWN, ATTENDING_DOWN, PLAIN_DOWN),
        up_block_types=(PLAIN_UP, ATTENDING_UP, ATTENDING_UP),
        **LEVELS | changes,
    )
    return pipeline


def sdxl():
    pipeline = pipelines.sdxl()
    pipeline.unet = pipelines.unet(
        down_block_types=(PLAIN_DOWN, ATTENDING_DOWN, ATTENDING_DOWN),
        up_block_types=(ATTENDING_UP, ATTENDING_UP, PLAIN_UP),
        cross_attention_dim=pipelines.WIDTH + 8,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=pipelines.POOLED + 12,
        use_linear_projection=True,
        **LEVELS,
    )
    return pipeline


def ldm_unet(unet):
    """Names a UNet's tensors as LDM does. `test_the_file_is_the_pipeline` holds it to diffusers."""
    state = unet.state_dict()
    names = other_unet_names(state)
    for name in state.keys() - names.keys():
        block, layer, kind = f".{name}".rsplit(".", 2)
        if layer == "conv_norm_out":
            names[name] = f"out.0.{kind}"
        else:
            sibling = names[f"{block[1:]}.conv1.weight"]
            names[name] = sibling.replace("in_layers.2.weight", f"{NORMS[layer]}.{kind}")
    return {names[name]: value for name, value in state.items()}


def own_state(encoder):
    return {name.removeprefix("text_model."): own for name, own in encoder.state_dict().items()}


def clip(encoder):
    return {f"transformer.text_model.{name}": own for name, own in own_state(encoder).items()}


def open_clip(encoder):
    state = own_state(encoder)
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    if "text_projection.weight" in state:
        state["text_projection"] = state.pop("text_projection.weight").T.contiguous()
    for old, new in OPEN_CLIP.items():
        state = {name.replace(old, new): value for name, value in state.items()}
    return {f"model.{name}": value for name, value in state.items()}


# Each has the pipeline, and where and how a single file holds its text encoders.
FAMILIES = {
    "sd1": (sd, {"text_encoder": ("cond_stage_model", clip)}),
    "sd2": (
        lambda: sd(use_linear_projection=True),
        {"text_encoder": ("cond_stage_model", open_clip)},
    ),
    "sdxl": (
        sdxl,
        {
            "text_encoder": ("conditioner.embedders.0", clip),
            "text_encoder_2": ("conditioner.embedders.1", open_clip),
        },
    ),
}


class Family:
    """A pipeline as a folder and as a single file, with a LoRA that kohya could have trained."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        build, self.encoders = FAMILIES[name]
        self.pipeline = build()
        self.folder = saved(self.pipeline, folder / "pipeline")
        self.tensors = self._single_file()
        self.base = safetensors_file(folder / "base.safetensors", self.tensors)
        self.halves = self._kohya(has_ldm_names=name == "sdxl")
        self.lora = safetensors_file(folder / "lora.safetensors", self.halves)

    def _single_file(self):
        parts = {"model.diffusion_model": ldm_unet(self.pipeline.unet)}
        for component, (prefix, convert) in self.encoders.items():
            parts[prefix] = convert(getattr(self.pipeline, component))
        return {f"{at}.{name}": own for at, part in parts.items() for name, own in part.items()}

    def _kohya(self, has_ldm_names):
        state = self.pipeline.unet.state_dict()
        names = other_unet_names(state) if has_ldm_names else {}
        weights = {
            f"lora_unet_{names.get(name, name)}": value
            for name, value in state.items()
            if TRAINED.fullmatch(name)
        }
        roots = ["te1", "te2"] if len(self.encoders) > 1 else ["te"]
        for root, component in zip(roots, self.encoders, strict=True):
            for name, value in own_state(getattr(self.pipeline, component)).items():
                if TRAINED.fullmatch(name):
                    weights[f"lora_{root}_text_model.{name}"] = value

        halves = {}
        for name, weight in weights.items():
            if weight.ndim > 1:
                module = name.removesuffix(".weight").replace(".", "_")
                outputs, inputs, *kernel = weight.shape
                up = torch.randn(outputs, RANK, *[1 for _ in kernel])
                halves[f"{module}.lora_down.weight"] = 0.2 * torch.randn(RANK, inputs, *kernel)
                halves[f"{module}.lora_up.weight"] = 0.2 * up
                halves[f"{module}.alpha"] = torch.tensor(1.0)
        return halves

    def load(self, file):
        return type(self.pipeline).from_single_file(
            str(file), config=str(self.folder), vae=self.pipeline.vae, local_files_only=True
        )

    def fused(self):
        pipeline = self.load(self.base)
        pipeline.load_lora_weights(self.lora)
        pipeline.fuse_lora()
        pipeline.unload_lora_weights()
        return pipeline


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp(request.param))


def pixels(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    options = {"num_inference_steps": 2, "output_type": "np", "height": 16, "width": 16}
    return pipeline("a", generator=torch.manual_seed(0), **options).images


def assert_same_weights(family, ours, theirs):
    for component in ("unet", *family.encoders):
        states = [getattr(pipeline, component).state_dict() for pipeline in (ours, theirs)]
        torch.testing.assert_close(*states)


def test_the_file_is_the_pipeline(family):
    assert_same_weights(family, family.load(family.base), family.pipeline)


def test_it_is_fitted_merged_and_proved(family, out):
    (result,) = ckptscope.check(family.lora, base=family.base).checkpoints
    assert result.verdict == "pass"

    ckptscope.convert(family.base, out, adapter=family.lora, strict=True)
    ours, theirs = family.load(out), family.fused()
    assert_same_weights(family, ours, theirs)
    np.testing.assert_allclose(pixels(ours), pixels(theirs), atol=1e-4)
    assert not np.allclose(pixels(ours), pixels(family.pipeline), atol=1e-2)

    assert ckptscope.diff(family.base, out, adapter=family.lora).ok
    unmerged = ckptscope.diff(family.base, family.base, adapter=family.lora)
    assert "never merged" in unmerged.adapter.answer


def test_it_merges_into_the_unets_own_folder(family):
    comparison = ckptscope.diff(
        family.folder / "unet", family.fused().unet.state_dict(), adapter=family.lora
    )
    assert comparison.ok


def test_a_ckpt_in_half_precision(family, tmp_path, out):
    halved = {name: value.half() for name, value in family.tensors.items()}
    base = torch_file(tmp_path / "base.ckpt", {"state_dict": halved, "global_step": 1})
    ckptscope.convert(base, out, adapter=family.lora)
    assert "rounding of float16" in ckptscope.diff(base, out, adapter=family.lora).adapter.answer


def one_update(module, outputs, inputs):
    return {
        f"{module}.lora_down.weight": torch.randn(RANK, inputs),
        f"{module}.lora_up.weight": torch.randn(outputs, RANK),
        f"{module}.alpha": torch.tensor(float(RANK)),
    }


def test_the_projection_that_open_clip_stores_transposed(tmp_path, out):
    family = Family("sdxl", tmp_path)
    down, up, _ = (halves := one_update("lora_te2_text_projection", 8, 8)).values()
    ckptscope.convert(
        family.base, out, adapter=safetensors_file(tmp_path / "p.safetensors", halves)
    )
    expected = family.pipeline.text_encoder_2.text_projection.weight + up @ down
    torch.testing.assert_close(family.load(out).text_encoder_2.text_projection.weight, expected)


def test_a_lora_whose_text_encoder_alone_fits_is_refused(family, tmp_path, out):
    halves = one_update("lora_te1_text_model_encoder_layers_0_mlp_fc1", 8, pipelines.WIDTH)
    halves |= one_update("lora_unet_double_blocks_0_img_attn_qkv", 24, 8)
    lora = safetensors_file(tmp_path / "flux.safetensors", halves)
    assert not ckptscope.check(lora, base=family.base).ok
    with pytest.raises(ckptscope.DamageError, match="lacks 1 of 2 targets"):
        ckptscope.convert(family.base, out, adapter=lora)


def test_a_lora_of_another_family_is_refused(tmp_path, out):
    lora, base = Family("sd1", tmp_path / "sd1").lora, Family("sdxl", tmp_path / "sdxl").base
    with pytest.raises(ckptscope.DamageError, match="doesn't fit"):
        ckptscope.convert(base, out, adapter=lora)
