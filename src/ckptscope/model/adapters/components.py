"""Finds a diffusion LoRA's layers in a base: a single file, or one component's own."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TypeAlias

from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.adapters.ldm_names import Place, open_clip_places, other_unet_names

# A diffusion pipeline's component, if a name has one, and the rest of it as kohya writes it.
FlatName: TypeAlias = tuple[str | None, str]

_COMPONENTS = {
    "denoiser": ("unet.", "transformer.", "diffusion_model.", "model.diffusion_model."),
    "text encoder": (
        "text_encoder.",
        "cond_stage_model.transformer.",
        "cond_stage_model.model.",
        "conditioner.embedders.0.transformer.",
    ),
    "second text encoder": (
        "text_encoder_2.",
        "conditioner.embedders.1.model.",
        "conditioner.embedders.0.model.",  # SDXL's refiner has this one alone
    ),
    "third text encoder": ("text_encoder_3.",),
}


def flat_name(name: str) -> FlatName:
    """Return the one form that every library's name for a diffusion model's tensor has."""
    component, inner = _split(name)
    return component, _as_kohya_writes(inner)


def _split(name: str) -> tuple[str | None, str]:
    for component, prefixes in _COMPONENTS.items():
        for prefix in prefixes:
            if name.startswith(prefix):
                return component, name.removeprefix(prefix)
    return None, name


def _as_kohya_writes(name: str) -> str:
    return name.replace(".", "_").removeprefix("text_model_")


class Components:
    """The layers of one base, under each name that a diffusion LoRA may have for them.

    Attributes:
        present: The components that the base is known to hold.
        has_unet: Whether one is a UNet, whose layers are found by LDM's names and by diffusers'.
    """

    def __init__(self, adapter: Adapter, base: Mapping[str, Tensor]) -> None:
        stored_names: dict[str | None, dict[str, str]] = defaultdict(dict)
        for name in base:
            component, inner = _split(name)
            stored_names[component][inner] = name

        self.has_unet = False
        self._places = {own: self._places_of(names) for own, names in stored_names.items()}
        bare = self._places.get(None, {})
        if component := _best_fitting_component(adapter, base, bare):
            self._places[component] = self._places.get(component, {}) | bare
        self.present = set(filter(None, self._places))

    def find(self, name: str) -> Place | None:
        """Return where the base has a tensor, or None if it lacks that."""
        component, flat = flat_name(name)
        return self._places.get(component, {}).get(flat)

    def _places_of(self, stored_names: Mapping[str, str]) -> dict[str, Place]:
        """Return one component's places by flat name, given its stored names by its own."""
        places = {}
        for inner, other in other_unet_names(stored_names).items():
            places[other] = Place(stored_names[inner])
            self.has_unet = True
        for inner, stored in stored_names.items():
            places[inner] = Place(stored)
            places |= open_clip_places(inner, stored)
        return {_as_kohya_writes(name): place for name, place in places.items()}


def _best_fitting_component(
    adapter: Adapter, base: Mapping[str, Tensor], bare: Mapping[str, Place]
) -> str | None:
    """Guess the component of a base whose names don't say: by shapes, and then by names."""
    same_name: Counter[str | None] = Counter()
    same_outputs: Counter[str | None] = Counter()
    for update in adapter.updates:
        component, flat = flat_name(f"{update.module}.weight")
        if flat not in bare:
            continue
        same_name[component] += 1
        if base[bare[flat].name].shape[:1] == update.up.shape[:1]:
            same_outputs[component] += 1
    return max(same_name, key=lambda item: (same_outputs[item], same_name[item]), default=None)
