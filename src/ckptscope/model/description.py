"""What a model is, in a few figures."""

import re
from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.manifest import Manifest
from ckptscope.model.settings.record import Settings

_ROUTED = r"(?<!shared_)experts\.|_exps\.|moe\.\w+_linear\.weight$"  # the last are Granite's
_MOST_SEARCHED = 10_000  # no diffusion file has more tensors
# In a single diffusion file, the starts of each component's names.
_COMPONENTS = {
    "denoiser": ("model.diffusion_model.",),
    "VAE": ("first_stage_model.", "vae."),
    "text encoder": ("cond_stage_model.", "conditioner.embedders.", "text_encoders."),
}


class ModelKind(StrEnum):
    MODEL = "model"
    ADAPTER = "adapter"
    PIPELINE = "pipeline"


class Description(NamedTuple):
    """What isn't known is None."""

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


def describe(settings: Settings, manifest: Manifest) -> Description:
    if components := _components(manifest):
        return Description(
            ModelKind.PIPELINE,
            components=components,
            absent_components=[name for name in _COMPONENTS if name not in components],
        )
    text = settings.text
    experts, active = text.number("num_experts"), text.number("num_experts_per_tok")
    is_mixture = experts and experts > 1
    figures = Description(
        None,
        text.number("num_hidden_layers")
        or (text.number("encoder_layers") or 0) + (text.number("decoder_layers") or 0)
        or None,
        text.number("hidden_size"),
        text.number("num_attention_heads"),
        text.kv_heads,
        manifest.details.get("vocabulary_size") or text.number("vocab_size"),
        text.number("max_position_embeddings"),
        experts if is_mixture else None,
        active if is_mixture else None,
        _active_parameters(manifest, experts, active)
        if is_mixture and experts and active
        else None,
    )
    return (
        figures._replace(kind=ModelKind.MODEL) if any(figures) or settings.model_type else figures
    )


def _components(manifest: Manifest) -> list[str]:
    if not any(
        tensor.name.startswith(_COMPONENTS["denoiser"])
        for tensor in manifest.tensors[:_MOST_SEARCHED]
    ):
        return []
    return [
        name
        for name, starts in _COMPONENTS.items()
        if any(t.name.startswith(starts) for t in manifest.tensors)
    ]


def _active_parameters(manifest: Manifest, experts: int, active: int) -> int | None:
    routed = sum(manifest.parameters_of(t) for t in manifest.tensors if re.search(_ROUTED, t.name))
    if not routed or manifest.totals.partial or active > experts:
        return None
    return manifest.totals.parameters - routed * (experts - active) // experts
