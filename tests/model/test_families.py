"""`inspect` names a diffusion family from headers that have the real classes' names and sizes."""

import json
from functools import cache

import diffusers
import pytest
import torch

import ckptscope
from ckptscope.model.adapters.ldm_names import other_unet_names

XL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "cross_attention_dim": 2048,
}
REFINER = XL | {"block_out_channels": (384, 768, 1536), "cross_attention_dim": 1280}
SD3 = {"num_layers": 2, "num_attention_heads": 24, "caption_projection_dim": 1536}
# Each has the class, its settings, and its family.
MODELS = {
    "sd1": ("UNet2DConditionModel", {"cross_attention_dim": 768}, "SD 1"),
    "sd2": ("UNet2DConditionModel", {"cross_attention_dim": 1024}, "SD 2"),
    "sdxl": ("UNet2DConditionModel", XL, "SDXL"),
    "refiner": ("UNet2DConditionModel", REFINER, "SDXL"),
    "sd3": ("SD3Transformer2DModel", SD3, "SD 3"),
    "flux": ("FluxTransformer2DModel", {}, "Flux"),
    "latent-diffusion": ("UNet2DConditionModel", {"cross_attention_dim": 1280}, None),
    "kolors": ("UNet2DConditionModel", XL | {"encoder_hid_dim": 4096}, None),
    "stable-video": ("UNetSpatioTemporalConditionModel", {}, None),
    "chroma": ("ChromaTransformer2DModel", {}, None),
    "bria": ("BriaTransformer2DModel", {}, None),
    "hunyuan-video": ("HunyuanVideoTransformer3DModel", {}, None),
    "qwen-image": ("QwenImageTransformer2DModel", {"num_layers": 20}, None),
}


@cache
def shapes_of(model):
    class_name, settings, _ = MODELS[model]
    with torch.device("meta"):
        state = getattr(diffusers, class_name)(**settings).state_dict()
    return {name: value.shape for name, value in state.items()}


def header_file(path, shapes, metadata=None):
    """Writes a safetensors file whose values are a hole, so that it takes no room."""
    header, end = {"__metadata__": metadata or {}}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "F16", "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


def kohya(shapes, *layers):
    halves = {}
    for name, shape in shapes.items():
        if name.endswith(tuple(f"{layer}.weight" for layer in layers)):
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            halves[f"{module}.lora_down.weight"] = (4, shape[1])
            halves[f"{module}.lora_up.weight"] = (shape[0], 4)
    return halves


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def family(path):
    return ckptscope.inspect(path).to_json()["checkpoints"][0]["model"]["family"]


@pytest.mark.parametrize("model", MODELS)
def test_a_denoiser(file, model):
    assert family(header_file(file, shapes_of(model))) == MODELS[model][2]


# Those that are left out differ from a family only in layers that no LoRA has.
@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"kolors", "chroma", "bria"}))
def test_a_lora(file, model):
    halves = kohya(shapes_of(model), "to_q", "to_k", "to_v")
    assert family(header_file(file, halves)) == MODELS[model][2]


@pytest.mark.parametrize("model", ["sd1", "sd2", "sdxl"])
def test_the_names_of_a_single_file(file, model):
    shapes = shapes_of(model)
    in_ldm = {new: shapes[old] for old, new in other_unet_names(shapes).items()}
    whole = {f"model.diffusion_model.{name}": shape for name, shape in in_ldm.items()}
    assert family(header_file(file, whole)) == MODELS[model][2]
    assert family(header_file(file, kohya(in_ldm, "to_k"))) == MODELS[model][2]


@pytest.mark.parametrize(
    ("layer", "blocks", "width", "expected"),
    [
        ("double_blocks.{}.img_attn.qkv", 19, 3072, "Flux"),
        ("double_blocks.{}.img_attn_qkv", 20, 3072, None),  # HunyuanVideo
        ("double_blocks.{}.img_attn.qkv", 5, 3072, None),
        ("joint_blocks.{}.x_block.attn.qkv", 38, 2432, "SD 3"),
    ],
)
def test_the_original_names_of_transformers(file, layer, blocks, width, expected):
    shapes = {f"{layer.format(block)}.weight": (3 * width, width) for block in range(blocks)}
    assert family(header_file(file, shapes)) == expected
    assert family(header_file(file, kohya(shapes, "qkv"))) == expected


@pytest.mark.parametrize(
    ("model", "layer", "stated", "expected"),
    [
        ("sd2", "to_q", "", None),
        ("sd2", "to_q", "sd_v2_v", "SD 2"),
        ("sd2", "to_q", "sdxl_base_v1-0", None),
        ("flux", "to_q", "sd_1.5", "Flux"),
        ("qwen-image", "to_q", "sd_1.5", None),
        ("chroma", "to_q", "chroma", None),
    ],
)
def test_metadata_decides_only_what_the_layers_leave_open(file, model, layer, stated, expected):
    halves = kohya(shapes_of(model), layer)
    assert family(header_file(file, halves, {"ss_base_model_version": stated})) == expected


def test_a_pipelines_folder(tmp_path, run):
    index = {"_class_name": "StableDiffusionPipeline", "unet": ["diffusers", MODELS["sd1"][0]]}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    (tmp_path / "unet").mkdir()
    header_file(tmp_path / "unet/diffusion_pytorch_model.safetensors", shapes_of("sd1"))
    assert ["Family", "SD", "1"] in [line.split() for line in run(tmp_path).out.splitlines()]
