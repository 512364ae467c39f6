"""Pairs the names that Stable Diffusion's original code, LDM, gives its layers with diffusers'.

A single file has LDM's names, and a pipeline's folder has diffusers'. A LoRA may have either:
kohya uses diffusers' for SD 1 and SD 2, and LDM's for the UNet of SDXL.
"""

import re
from collections.abc import Collection, Iterator
from itertools import count
from typing import NamedTuple

# Each pair is LDM's name, and diffusers'.
_OUTER_LAYERS = (
    ("input_blocks.0.0", "conv_in"),
    ("out.2", "conv_out"),
    ("time_embed.0", "time_embedding.linear_1"),
    ("time_embed.2", "time_embedding.linear_2"),
    ("label_emb.0.0", "add_embedding.linear_1"),
    ("label_emb.0.2", "add_embedding.linear_2"),
    ("middle_block.1", "mid_block.attentions.0"),
)
_RESNET_LAYERS = (
    ("in_layers.2", "conv1"),
    ("out_layers.3", "conv2"),
    ("emb_layers.1", "time_emb_proj"),
    ("skip_connection", "conv_shortcut"),
)
_OPEN_CLIP_LAYERS = {
    "attn.out_proj.weight": "self_attn.out_proj",
    "mlp.c_fc.weight": "mlp.fc1",
    "mlp.c_proj.weight": "mlp.fc2",
}
_OPEN_CLIP_FUSED = ("q_proj", "k_proj", "v_proj")  # in this order, in `attn.in_proj_weight`
_OPEN_CLIP_BLOCK = re.compile(r"transformer\.resblocks\.(\d+)\.(.+)")


class Place(NamedTuple):
    """Where a base stores a layer's matrix.

    Attributes:
        name: The stored tensor's.
        band: Which of that tensor's equal bands of rows it is.
        bands: How many layers that tensor holds.
        is_transposed: Whether it is known to be stored as inputs × outputs.
    """

    name: str
    band: int = 0
    bands: int = 1
    is_transposed: bool = False


def other_unet_names(names: Collection[str]) -> dict[str, str]:
    """Return the other library's name for each tensor of a UNet. Any other model gets none."""
    modules = {name[: dot.start()] for name in names for dot in re.finditer(r"\.", name)}
    if "input_blocks.1.0" in modules:
        renames = dict(_pairs(_ldm_layout(modules)))
    elif "down_blocks.0.resnets.0" in modules:
        renames = {new: old for old, new in _pairs(_diffusers_layout(modules))}
    else:
        return {}

    others = {}
    for name in names:
        for dot in re.finditer(r"\.", name):
            if other := renames.get(name[: dot.start()]):
                others[name] = other + name[dot.start() :]
    return others


class _Layout(NamedTuple):
    """What LDM's numbers of a UNet's blocks depend on.

    Attributes:
        resnets: How many each level has on the way down. It has one more on the way up.
        attends: For each level on the way up, whether it has attention.
    """

    resnets: int
    attends: list[bool]


def _ldm_layout(modules: Collection[str]) -> _Layout:
    resnets = _how_many("input_blocks.{}.0.in_layers", modules, first=1)
    blocks = range(0, _how_many("output_blocks.{}", modules), resnets + 1)
    return _Layout(resnets, [f"output_blocks.{block}.1.proj_in" in modules for block in blocks])


def _diffusers_layout(modules: Collection[str]) -> _Layout:
    resnets = _how_many("down_blocks.0.resnets.{}", modules)
    levels = range(_how_many("up_blocks.{}", modules))
    return _Layout(resnets, [f"up_blocks.{level}.attentions" in modules for level in levels])


def _how_many(template: str, modules: Collection[str], first: int = 0) -> int:
    """Return how many consecutively numbered modules there are."""
    absent = (number for number in count(first) if template.format(number) not in modules)
    return next(absent) - first


def _pairs(layout: _Layout) -> Iterator[tuple[str, str]]:
    """Yield LDM's name and diffusers' for each module that such a UNet may have."""
    yield from _OUTER_LAYERS
    yield from _resnet_pairs("middle_block.0", "mid_block.resnets.0")
    yield from _resnet_pairs("middle_block.2", "mid_block.resnets.1")
    blocks = layout.resnets + 1  # of one level, in either direction
    for level, attends in enumerate(layout.attends):
        down, up = f"down_blocks.{level}", f"up_blocks.{level}"
        for layer in range(layout.resnets):
            block = f"input_blocks.{1 + level * blocks + layer}"
            yield from _resnet_pairs(f"{block}.0", f"{down}.resnets.{layer}")
            yield f"{block}.1", f"{down}.attentions.{layer}"
        yield f"input_blocks.{(level + 1) * blocks}.0.op", f"{down}.downsamplers.0.conv"

        for layer in range(blocks):
            block = f"output_blocks.{level * blocks + layer}"
            yield from _resnet_pairs(f"{block}.0", f"{up}.resnets.{layer}")
            if attends:
                yield f"{block}.1", f"{up}.attentions.{layer}"
        position = 2 if attends else 1
        yield f"output_blocks.{(level + 1) * blocks - 1}.{position}", f"{up}.upsamplers.0"


def _resnet_pairs(in_ldm: str, in_diffusers: str) -> Iterator[tuple[str, str]]:
    for old, new in _RESNET_LAYERS:
        yield f"{in_ldm}.{old}", f"{in_diffusers}.{new}"


def open_clip_places(name: str, stored_name: str) -> dict[str, Place]:
    """Return transformers' name for each matrix in one tensor of an OpenCLIP text encoder.

    Args:
        name: The tensor's name within the encoder.
        stored_name: Its whole name.
    """
    if name == "text_projection":
        return {"text_projection.weight": Place(stored_name, is_transposed=True)}
    found = _OPEN_CLIP_BLOCK.fullmatch(name)
    if found is None:
        return {}
    layer, part = f"encoder.layers.{found[1]}", found[2]
    if part == "attn.in_proj_weight":
        return {
            f"{layer}.self_attn.{projection}.weight": Place(
                stored_name, band, len(_OPEN_CLIP_FUSED)
            )
            for band, projection in enumerate(_OPEN_CLIP_FUSED)
        }
    if part in _OPEN_CLIP_LAYERS:
        return {f"{layer}.{_OPEN_CLIP_LAYERS[part]}.weight": Place(stored_name)}
    return {}
