"""A whole diffusers pipeline, which diffusers must load and draw the same picture with."""

import errno
import os

import diffusers
import peft
import pipelines
import pytest
import torch
from models import edit_json
from safetensors.torch import load_file

import ckptscope


def built(kind, folder, seed=0):
    torch.manual_seed(seed)
    pipeline = kind()
    pipeline.save_pretrained(folder)
    return loaded(folder)


def loaded(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32)


def modules_of(pipeline):
    parts = pipeline.components.items()
    return {name: part for name, part in parts if isinstance(part, torch.nn.Module)}


def pixels(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    torch.manual_seed(0)
    options = {"num_inference_steps": 2, "height": 16, "width": 16, "output_type": "pt"}
    return pipeline("a a", **options).images


def contents_of(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", [pipelines.stable_diffusion, pipelines.flux])
def test_a_cast(tmp_path, kind):
    expected = built(kind, tmp_path / "a")
    options = {"dtype": "bf16", "keep_dtype": "vae.*", "max_shard_size": "20KB", "strict": True}
    conversion = ckptscope.convert(tmp_path / "a", tmp_path / "b", **options)
    for name, module in modules_of(expected).items():
        for parameter in module.parameters() if name != "vae" else ():
            parameter.data = parameter.data.bfloat16().float()
    assert torch.equal(pixels(loaded(tmp_path / "b")), pixels(expected))
    assert sorted(conversion.components) == sorted(modules_of(expected))
    assert ckptscope.check(tmp_path / "b").ok


@pytest.mark.parametrize(
    ("kind", "components"),
    [
        (pipelines.stable_diffusion, ["unet", "text_encoder"]),
        (pipelines.sdxl, ["unet", "text_encoder_2"]),
        (pipelines.flux, ["transformer"]),
    ],
)
def test_a_merged_lora(tmp_path, kind, components):
    tuned = built(kind, tmp_path / "a")
    before = pixels(tuned)
    layers = {}
    for name in components:
        targets = ["to_q", "to_v", "q_proj", "v_proj"]
        module = getattr(tuned, name)
        module.add_adapter(
            peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False)
        )
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(module)
    tuned.save_lora_weights(tmp_path / "lora", **layers)

    ckptscope.convert(tmp_path / "a", tmp_path / "b", adapter=tmp_path / "lora", adapter_scale=1)
    torch.testing.assert_close(pixels(loaded(tmp_path / "b")), pixels(tuned), atol=1e-4, rtol=0)
    assert not torch.allclose(before, pixels(tuned), atol=1e-3)


def test_an_average_and_a_graft(tmp_path):
    a, b = (built(pipelines.stable_diffusion, tmp_path / name, ord(name)) for name in "ab")
    sources = [f"{tmp_path / 'a'}::{{unet,text_encoder}}.*", f"{tmp_path / 'b'}::vae.*"]
    ckptscope.convert(sources, tmp_path / "grafted", strict=True)
    ckptscope.convert([tmp_path / "a", tmp_path / "b"], tmp_path / "soup", average=True)

    own_vae, a.vae = a.vae, b.vae
    assert torch.equal(pixels(loaded(tmp_path / "grafted")), pixels(a))
    a.vae = own_vae
    for ours, theirs in zip(modules_of(a).values(), modules_of(b).values(), strict=True):
        for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
            first.data = (first.data + second.data) / 2
    assert torch.equal(pixels(loaded(tmp_path / "soup")), pixels(a))


def test_a_grafted_component_keeps_its_class_and_its_config(tmp_path):
    def with_tiny_vae():
        pipeline = pipelines.stable_diffusion()
        sizes = {"encoder_block_out_channels": (8,), "decoder_block_out_channels": (8,)}
        pipeline.vae = diffusers.AutoencoderTiny(
            num_encoder_blocks=(1,), num_decoder_blocks=(1,), **sizes
        )
        return pipeline

    def with_other_scale():
        pipeline = pipelines.stable_diffusion()
        pipeline.vae.register_to_config(scaling_factor=0.5)
        return pipeline

    expected = built(pipelines.stable_diffusion, tmp_path / "a")
    for kind in (with_tiny_vae, with_other_scale):
        other, output = tmp_path / kind.__name__, tmp_path / "out" / kind.__name__
        expected.vae = built(kind, other, seed=1).vae
        sources = [f"{tmp_path / 'a'}::{{unet,text_encoder}}.*", f"{other}::vae.*"]
        ckptscope.convert(sources, output, strict=True)
        assert torch.equal(pixels(loaded(output)), pixels(expected))


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("scheduler/scheduler_config.json", {"prediction_type": "v_prediction"}, "prediction_type"),
        ("vae/config.json", {"scaling_factor": 0.5}, "scaling_factor"),
        ("model_index.json", {"scheduler": ["diffusers", "DDPMScheduler"]}, "class of scheduler"),
    ],
)
def test_pipelines_that_disagree_need_a_choice(tmp_path, file, change, words):
    a, b, soup = (tmp_path / name for name in ("a", "b", "soup"))
    built(pipelines.stable_diffusion, a)
    built(pipelines.stable_diffusion, b)
    edit_json(b / file, **change)
    with pytest.raises(ckptscope.UsageError, match=words):
        ckptscope.convert([a, b], soup, average=True)
    with pytest.raises(ckptscope.UsageError, match="not one of the sources"):
        ckptscope.convert([a, a], soup, average=True, config=b)
    ckptscope.convert([a, b], soup, average=True, config=b, strict=True)
    assert torch.equal(pixels(loaded(soup)), pixels(loaded(b)))


def test_a_part_of_a_pipeline_is_one_file(tmp_path):
    built(pipelines.stable_diffusion, tmp_path / "a")
    conversion = ckptscope.convert(tmp_path / "a", tmp_path / "b", exclude="vae.*")
    assert conversion.warning_codes == ["file-not-written"]
    assert "unet.conv_in.weight" in load_file(tmp_path / "b/model.safetensors")


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
@pytest.mark.parametrize("has_older", [False, True])
def test_a_failure_in_the_last_component_changes_nothing(tmp_path, monkeypatch, failure, has_older):
    built(pipelines.stable_diffusion, tmp_path / "a")
    if has_older:
        ckptscope.convert(tmp_path / "a", tmp_path / "b")
    before = contents_of(tmp_path)

    def sync(descriptor):
        if list(tmp_path.glob("b/vae/.diffusion*")):
            raise failure

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises((ckptscope.AccessError, KeyboardInterrupt)):
        ckptscope.convert(tmp_path / "a", tmp_path / "b", dtype="float16", force=True)
    assert contents_of(tmp_path) == before
