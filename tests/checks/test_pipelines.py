"""Whether a pipeline's parts fit each other. The oracle loads it with diffusers, and calls it."""

import inspect
import shutil

import diffusers
import pipelines
import pytest
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from invariants import faults
from models import edit_json, edit_tensors, saved

import ckptscope
from ckptscope.architectures import tables
from ckptscope.checks.loading.pipelines import classes
from ckptscope.checks.loading.pipelines.joints import families, joints_of

BUILDERS = (
    pipelines.stable_diffusion, pipelines.inpainting, pipelines.sdxl, pipelines.refiner,
    pipelines.sd3, pipelines.flux, pipelines.flux_fill, pipelines.chroma, pipelines.qwen_image,
    pipelines.pixart, pipelines.sana, pipelines.wan,
)  # fmt: skip
SIZES = {"latents": "latents", "width": "text embeddings", "pooled": "pooled embeddings"}
MISFITS = [
    (build, size)
    for build in BUILDERS
    for size in SIZES
    if size in inspect.signature(build).parameters
]


def runs(folder):
    try:
        pipelines.call(diffusers.DiffusionPipeline.from_pretrained(folder))
    except (RuntimeError, ValueError, OSError, AttributeError):
        return False
    return True


def whole(folder, **options):
    (pipeline,) = ckptscope.check(folder, quick=True, **options).pipelines
    return pipeline


def sole_fault(folder):
    result = ckptscope.check(folder, quick=True)
    assert result.pipelines[0].loads is False
    (fault,) = [fault for checked in result.checkpoints for fault in checked.faults]
    return fault


@pytest.fixture
def folder(tmp_path):
    return saved(pipelines.stable_diffusion(), tmp_path / "pipeline")


def test_the_classes_are_those_of_the_tables_release():
    assert classes.release() == tables.release("diffusers"), "run scripts/make_pipeline_classes.py"


def test_each_family_of_joints_is_called_here():
    called = [joints_of(type(build()).__name__) for build in BUILDERS]
    assert [name for name in families() if joints_of(name) not in called] == []


@pytest.mark.parametrize("build", BUILDERS)
def test_a_sound_pipeline_loads(tmp_path, build):
    saved(pipeline := build(), tmp_path)
    pipelines.call(diffusers.DiffusionPipeline.from_pretrained(tmp_path))
    assert not faults(tmp_path, quick=True)
    result = whole(tmp_path, loader="diffusers")
    assert (result.loads, result.answer.model_class) == (True, type(pipeline).__name__)
    assert result.not_checked == []


@pytest.mark.parametrize(("build", "size"), MISFITS)
def test_a_part_of_another_size(tmp_path, build, size):
    saved(build(**{size: 24 if size == "width" else 12}), tmp_path)
    assert not runs(tmp_path)
    fault = sole_fault(tmp_path)
    assert (fault.rule, fault.code) == ("parts-fit", "config-mismatch")
    assert f"doesn't take the {SIZES[size]}" in fault.message


def test_a_text_encoder_that_differs_in_two_sizes_is_one_cause(tmp_path):
    saved(pipelines.refiner(width=24, pooled=12), tmp_path)
    assert "text_encoder_2.hidden_size is 24" in sole_fault(tmp_path).message


def test_a_wrong_config_is_told_only_of_its_component(folder):
    edit_json(folder / "vae/config.json", latent_channels=16)
    assert not runs(folder)
    assert sole_fault(folder).rule == "tensors-fit"


def test_a_lost_block(folder):
    def lose(tensors):
        for name in [name for name in tensors if name.startswith("mid_block.")]:
            del tensors[name]

    edit_tensors(folder / "unet/diffusion_pytorch_model.safetensors", lose)
    assert not runs(folder)
    assert "mid_block.* is missing" in sole_fault(folder).message


def test_a_vae_of_another_class_than_the_index_names(folder):
    sizes = {"encoder_block_out_channels": (8,), "decoder_block_out_channels": (8,)}
    tiny = diffusers.AutoencoderTiny(num_encoder_blocks=(1,), num_decoder_blocks=(1,), **sizes)
    saved(tiny, folder / "vae")
    assert not runs(folder)
    assert sole_fault(folder).rule == "component-classes"

    edit_json(folder / "model_index.json", vae=["diffusers", "AutoencoderTiny"])
    assert runs(folder)
    assert whole(folder).loads is True


def test_a_text_encoder_with_more_than_the_index_asks_for(folder):
    saved(pipelines.clip(pipelines.WIDTH, projection=8), folder / "text_encoder")
    assert runs(folder)
    assert whole(folder).loads is True


def test_a_config_that_names_more_than_the_index_asks_for(tmp_path):
    saved(pipelines.chroma(), tmp_path)
    edit_json(tmp_path / "text_encoder/config.json", architectures=["T5ForConditionalGeneration"])
    assert runs(tmp_path)
    assert whole(tmp_path).loads is True


def test_a_component_that_the_class_needs_and_the_index_lacks(tmp_path):
    saved(pipelines.sd3(), tmp_path)
    shutil.rmtree(tmp_path / "text_encoder_2")
    edit_json(tmp_path / "model_index.json", text_encoder_2=[None, None])
    assert not runs(tmp_path)
    assert "names no text_encoder_2" in sole_fault(tmp_path).message


def test_a_vocabulary_that_is_cut_short(folder):
    path = folder / "tokenizer/tokenizer.json"
    path.write_bytes(path.read_bytes()[:100])
    assert not runs(folder)
    assert sole_fault(folder).rule == "component-config-parses"


@pytest.mark.parametrize(
    "changes",
    [
        {"_class_name": "NewerPipeline"},
        {"_class_name": ["pipeline", "OwnPipeline"]},
        {"scheduler": ["diffusers", "NewerScheduler"]},
        {"unet": ["own_unet", "UNet2DConditionModel"]},
        {"text_encoder": ["transformers", "T5EncoderModel"]},
    ],
)
def test_a_class_that_is_not_known_is_not_said_to_load(folder, changes):
    edit_json(folder / "model_index.json", **changes)
    assert whole(folder).loads is None
    assert whole(folder, loader="diffusers").verdict == "unverified"


def test_a_safety_checker_is_no_false_alarm(tmp_path):
    sight = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(vision_config=sight | {"num_attention_heads": 2})
    parts = pipelines.stable_diffusion().components
    parts["safety_checker"] = StableDiffusionSafetyChecker(config)
    parts["feature_extractor"] = transformers.CLIPImageProcessor()
    saved(diffusers.StableDiffusionPipeline(**parts), tmp_path)
    assert not faults(tmp_path, quick=True)
    assert whole(tmp_path).answer.why_not_known == "it isn't known for its safety_checker"


def test_a_pipeline_whose_joints_are_not_known_says_so(tmp_path, run):
    sizes = {"sample_size": 16, "num_layers": 1, "norm_num_groups": 4}
    transformer = diffusers.DiTTransformer2DModel(**sizes, **pipelines.HEADS)
    saved(diffusers.DiTPipeline(transformer, pipelines.vae(4), pipelines.ddim()), tmp_path)
    first, second, *_ = run("check", tmp_path, "--quick").out.splitlines()
    assert first.endswith("the pipeline loads in diffusers 0.43 as DiTPipeline")
    assert "not checked  whether its models fit each other" in second


def as_variant(folder, component, variant):
    (file,) = (folder / component).glob("*.safetensors")
    file.rename(file.with_suffix(f".{variant}.safetensors"))


def test_components_that_are_there_only_as_a_variant(folder):
    as_variant(folder, "unet", "fp16")
    assert not runs(folder)
    diffusers.DiffusionPipeline.from_pretrained(folder, variant="fp16")
    assert whole(folder).to_json()["loads_given"] == 'variant="fp16"'

    as_variant(folder, "vae", "bf16")
    with pytest.raises(OSError, match="vae"):
        diffusers.DiffusionPipeline.from_pretrained(folder, variant="fp16")
    assert sole_fault(folder).rule == "one-variant"


@pytest.mark.parametrize(
    "entry",
    [
        {"unet": ["transformers", "UNet2DConditionModel"]},
        {"tokenizer": ["transformers", "NoSuchTokenizer"]},
    ],
)
def test_a_class_that_its_library_lacks(folder, entry):
    edit_json(folder / "model_index.json", **entry)
    assert not runs(folder)
    assert whole(folder).loads is None


def test_a_component_that_the_class_does_not_take_is_ignored(folder):
    edit_json(folder / "model_index.json", refiner=["diffusers", "UNet2DConditionModel"])
    assert runs(folder)
    assert whole(folder).loads is True


def test_a_component_of_diffusers_may_record_a_release_of_transformers(folder):
    edit_json(folder / "unet/config.json", transformers_version="4.30.0")
    assert runs(folder)
    assert whole(folder).loads is True
