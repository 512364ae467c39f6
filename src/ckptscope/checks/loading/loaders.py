"""The loaders that `check` can answer for, and which of a folder's files each one takes."""

from collections.abc import Collection, Mapping
from enum import StrEnum
from typing import Any

from ckptscope.layouts.model_files import ADAPTER_CONFIG
from ckptscope.layouts.names import CONFIG, DIFFUSERS_WEIGHTS, loader_name, without_shard_number

WEIGHTS_SETTING = "transformers_weights"


class Loader(StrEnum):
    """A library or program that loads models."""

    TRANSFORMERS = "transformers"
    DIFFUSERS = "diffusers"
    PEFT = "peft"
    LLAMA_CPP = "llama.cpp"


LIBRARIES = (Loader.TRANSFORMERS, Loader.DIFFUSERS)  # which build a model's class of its config

CONFIG_FILES = {Loader.TRANSFORMERS: CONFIG, Loader.DIFFUSERS: CONFIG, Loader.PEFT: ADAPTER_CONFIG}

# The names that each loader looks for, in its order. A variant, such as `.fp16`, goes in the gap.
_WEIGHTS_NAMES = {
    Loader.TRANSFORMERS: (
        "model{}.safetensors",
        "model.safetensors.index{}.json",
        "pytorch_model{}.bin",
        "pytorch_model.bin.index{}.json",
    ),
    Loader.DIFFUSERS: (
        DIFFUSERS_WEIGHTS + ".safetensors.index{}.json",
        DIFFUSERS_WEIGHTS + "{}.safetensors.index.json",  # as older releases named a variant's
        DIFFUSERS_WEIGHTS + "{}.safetensors",
        DIFFUSERS_WEIGHTS + "{}.bin",
        DIFFUSERS_WEIGHTS + ".bin.index{}.json",  # only with use_safetensors=False
    ),
    Loader.PEFT: ("adapter_model.safetensors", "adapter_model.bin"),
}


def usual_name(loader: Loader, extension: str) -> str:
    """Return the name under which a loader finds weights that are one `.safetensors` or `.bin`."""
    names = (name.format("") for name in _WEIGHTS_NAMES[loader])
    return next(name for name in names if name.endswith(extension))


def variant_of(file_name: str) -> str:
    """Return the variant that a file's name has, such as `fp16`; or else nothing."""
    name = loader_name(file_name)
    return name.variant if name else ""


def proviso_for(variant: str) -> str:
    """Return what a loader must be given to take a variant's weights; nothing for the usual."""
    return variant and f'variant="{variant}"'


def names_sought(loader: Loader, config: Mapping[str, Any], variant: str = "") -> list[str]:
    """Return the names under which a loader looks for the weights, in its order."""
    stated = config.get(WEIGHTS_SETTING)
    if loader is Loader.TRANSFORMERS and isinstance(stated, str):
        return [stated.removeprefix("./")]
    gap = f".{variant}" if variant else ""
    return [name.format(gap) for name in _WEIGHTS_NAMES[loader]]


def file_taken(
    loader: Loader, names: Collection[str], config: Mapping[str, Any], variant: str = ""
) -> str | None:
    """Return the one of a folder's files that a loader takes the weights from, if any."""
    return next((name for name in names_sought(loader, config, variant) if name in names), None)


def is_shard_for(loader: Loader, file_name: str) -> bool:
    """Return whether a file is named as the loader names its shards."""
    whole = without_shard_number(file_name)
    return whole != file_name and whole in names_sought(loader, {}, variant_of(file_name))
