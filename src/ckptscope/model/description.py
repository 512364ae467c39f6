"""Describes a model in a few figures: its layers, width, heads, vocabulary and experts."""

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor
from ckptscope.model.roles import sample_mentions
from ckptscope.model.settings.record import Settings

_ROUTED = r"(?<!shared_)experts\.|_exps\.|moe\.\w+_linear\.weight$"  # the last are Granite's
_MOST_SEARCHED = 10_000  # no diffusion file has more tensors
# In a single diffusion file, the starts of each component's names.
_COMPONENTS = {
    "denoiser": ("model.diffusion_model.",),
    "VAE": ("first_stage_model.", "vae."),
    "text encoder": ("cond_stage_model.", "conditioner.embedders.", "text_encoders."),
}
# Parts of the names of a denoiser's blocks, or of a text encoder's in kohya's LoRAs.
_DIFFUSION_WORDS = (
    "transformer_blocks",
    "joint_blocks",
    "double_blocks",
    "single_blocks",
    "lora_te",
)
_NAMES_SAMPLED = 128


class ModelKind(StrEnum):
    """What sort of thing a checkpoint holds."""

    MODEL = "model"
    ADAPTER = "adapter"
    PIPELINE = "pipeline"


class Description(NamedTuple):
    """A model's main figures. One that isn't known is None."""

    kind: ModelKind | None = None
    layers: int | None = None
    hidden_size: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    vocabulary: int | None = None
    context_length: int | None = None
    experts: int | None = None
    active_experts: int | None = None
    active_parameters: int | None = None  # for one token, the input embedding included
    components: list[str] | None = None
    absent_components: list[str] | None = None
    family: str | None = None  # of a diffusion model, or of a LoRA for one
    encoder_layers: int | None = None  # only where there is a decoder too
    decoder_layers: int | None = None
    pipeline_class: str | None = None


def describe(settings: Settings, manifest: Manifest) -> Description:
    """Return what a checkpoint's settings and tensors say that it is."""
    if components := _diffusion_components(manifest.tensors):
        absent = [name for name in _COMPONENTS if name not in components]
        return Description(ModelKind.PIPELINE, components=components, absent_components=absent)

    text = settings.text
    encoder_layers, decoder_layers = _encoder_and_decoder_layers(text)
    description = Description(
        layers=_layer_count(text),
        encoder_layers=encoder_layers,
        decoder_layers=decoder_layers,
        hidden_size=text.number("hidden_size"),
        heads=text.number("num_attention_heads"),
        kv_heads=text.kv_heads,
        vocabulary=manifest.details.get("vocabulary_size") or text.number("vocab_size"),
        context_length=text.number("max_position_embeddings"),
    )
    experts = text.number("num_experts")
    if experts and experts > 1:
        active = text.number("num_experts_per_tok")
        description = description._replace(
            experts=experts,
            active_experts=active,
            active_parameters=_active_parameters(manifest, experts, active),
        )
    if any(description) or settings.model_type:
        return description._replace(kind=ModelKind.MODEL)
    return description


def may_be_for_diffusion(tensors: Sequence[Tensor]) -> bool:
    """Return whether a sample of the names shows a denoiser. Every `inspect` asks this."""
    return sample_mentions(tensors, _DIFFUSION_WORDS, _NAMES_SAMPLED)


def _layer_count(settings: Settings) -> int | None:
    """Return the number of layers, which for an encoder and a decoder is the sum of theirs."""
    layers = settings.number("num_hidden_layers")
    if layers and "num_hidden_layers" not in settings.implied:
        return layers
    # An encoder-decoder's class may have `num_hidden_layers` as an alias for the encoder's alone.
    in_encoder = settings.number("encoder_layers") or 0
    in_decoder = settings.number("decoder_layers") or 0
    return in_encoder + in_decoder or layers


def _encoder_and_decoder_layers(settings: Settings) -> tuple[int, int] | tuple[None, None]:
    """Return the layers of the encoder and of the decoder, if the model has both."""
    parts = settings.parts
    if "encoder" in parts and "decoder" in parts:
        in_encoder = parts["encoder"].number("encoder_layers", "num_hidden_layers")
        in_decoder = parts["decoder"].number("decoder_layers", "num_hidden_layers")
    elif settings.get("is_encoder_decoder") is False:  # as when BART's decoder is saved alone
        return None, None
    else:
        in_encoder = settings.number("encoder_layers", "num_encoder_layers", "num_hidden_layers")
        in_decoder = settings.number("decoder_layers", "num_decoder_layers")
    if in_encoder and in_decoder:
        return in_encoder, in_decoder
    return None, None


def _diffusion_components(tensors: Sequence[Tensor]) -> list[str]:
    """Return the components that a single diffusion file holds; none for any other file."""
    if not _has_component("denoiser", tensors[:_MOST_SEARCHED]):
        return []
    return [name for name in _COMPONENTS if _has_component(name, tensors)]


def _has_component(name: str, tensors: Sequence[Tensor]) -> bool:
    prefixes = _COMPONENTS[name]
    return any(tensor.name.startswith(prefixes) for tensor in tensors)


def _active_parameters(manifest: Manifest, experts: int, active: int | None) -> int | None:
    """Return the parameters that one token uses, in a mixture of experts."""
    if active is None or active > experts or manifest.totals.partial:
        return None
    is_routed = re.compile(_ROUTED).search
    of_experts = (tensor for tensor in manifest.tensors if is_routed(tensor.name))
    routed = sum(map(manifest.parameters_of, of_experts))
    if not routed:
        return None
    idle = routed * (experts - active) // experts
    return manifest.totals.parameters - idle
