"""Finds the base's weight for each of an adapter's modules, and the order of its axes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import Adapter, Update
from ckptscope.model.adapters.components import Components
from ckptscope.model.adapters.ldm_names import Place
from ckptscope.model.adapters.peft_config import trained_class
from ckptscope.model.classes import built, class_config
from ckptscope.model.names import is_output_head
from ckptscope.model.settings.config import names_library_class

# transformers holds some modules under other names than it saves, and has changed those names.
# A name may need any of these replacements, in this order.
_RENAMES = (
    (r"^model\.language_model\.", "language_model.model."),
    (r"^model\.language_model\.", "model."),
    (r"^(language_model\.model|model)\.(?=layers|embed_tokens|norm)", "model.language_model."),
    (r"^model\.(?=\w+_(tower|projector)\.|visual\.)", ""),
    (r"^(?=\w+_(tower|projector)\.|visual\.)", "model."),
    (r"(_tower\.)(?=encoder)", r"\1vision_model."),
    # ViT and its kin
    (r"(?<!encoder\.)\blayers\.(?=\d+\.(attention|mlp|layernorm))", "encoder.layer."),
    (r"attention\.q_proj", "attention.attention.query"),
    (r"attention\.k_proj", "attention.attention.key"),
    (r"attention\.v_proj", "attention.attention.value"),
    (r"attention\.attention\.", "attention.self."),
    (r"attention\.o_proj", "attention.output.dense"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
    # DETR
    (r"_attn\.o_proj", "_attn.out_proj"),
    (r"mlp\.(?=fc)", ""),
    # One embedding for an encoder and a decoder
    (r"(en|de)coder\.embed_tokens", "shared"),
)
_OUTER_LEVELS = ("model", "transformer")  # that a model with a head puts around the bare one
_BARE_CLASS = re.compile(r"(?!.*(For|LMHead)).*Model")
_WHISPER_HEAD = "proj_out.weight"
# The only names that transformers gives a Conv1D. Other models have Linear layers of these names.
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")


class BaseNames:
    """Looks up the base's name for a tensor that an adapter names, as the loaders would.

    Attributes:
        components: The base's, where the adapter is for a diffusion model.
    """

    def __init__(
        self, adapter: Adapter, base: Mapping[str, Tensor], config: Mapping[str, Any]
    ) -> None:
        self._base = base
        self._outer_renames = list(_outer_renames(adapter, base, config))
        self._head = next(filter(is_output_head, base), None)
        self.components = Components(adapter, base) if adapter.is_for_diffusion else None

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor, or None if the base doesn't store it by itself."""
        place = self.place(name)
        if place and place == Place(place.name):
            return place.name
        return None

    def place(self, name: str) -> Place | None:
        """Return where the base has a tensor, which may be inside another; None if it lacks it."""
        if name in self._base:
            return Place(name)
        for spelling in spellings_of(name, self._outer_renames):
            if spelling in self._base:
                return Place(spelling)
        if self.components and (place := self.components.find(name)):
            return place
        if self._head and (is_output_head(name) or name == _WHISPER_HEAD):
            return Place(self._head)
        return None


def spellings_of(name: str, more_renames: Sequence[tuple[str, str]] = ()) -> list[str]:
    """Return a module's name, and each other name that transformers may save it under."""
    spellings = [name]
    for pattern, replacement in (*_RENAMES, *more_renames):
        changed = [re.sub(pattern, replacement, old, count=1) for old in spellings]
        spellings += [new for new in changed if new not in spellings]
    return spellings


def _outer_renames(
    adapter: Adapter, base: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield the renames that add or remove the level that a model with a head has.

    transformers loads a bare model's file into one with a head, and the other way round.
    """
    roots = {name.partition(".")[0] for name in base}
    for level in dict.fromkeys((*_OUTER_LEVELS, *_own_levels(config))):
        is_base_bare = roots.isdisjoint((*_OUTER_LEVELS, level))
        if is_base_bare:
            yield rf"^{level}\.", ""
        elif _was_trained_on_bare_model(adapter):
            yield "^", f"{level}."


def _own_levels(config: Mapping[str, Any]) -> list[str]:
    """Return a model's own name for that level: its class's, or else what its type suggests."""
    known = class_config(config)
    if known and (architecture := built(known)) and architecture.base_prefix.isidentifier():
        return [architecture.base_prefix]
    model_type = re.sub(r"\W", "_", str(config.get("model_type")))
    return [model_type.rpartition("_")[2], model_type]  # `xlm_roberta` has the level `roberta`


def _was_trained_on_bare_model(adapter: Adapter) -> bool:
    if adapter.config.get("task_type") == "FEATURE_EXTRACTION":
        return True
    return _BARE_CLASS.fullmatch(trained_class(adapter.config) or "") is not None


class Conv1dDetector:
    """Distinguishes a Conv1D, stored as inputs × outputs, from a Linear layer.

    PEFT goes by the layer's class, and overrides the `fan_in_fan_out` of its config.
    """

    def __init__(
        self,
        adapter: Adapter,
        base: Mapping[str, Tensor],
        config: Mapping[str, Any],
        placed_updates: Sequence[tuple[Update, Place | None]],
    ) -> None:
        """Gather the evidence. `placed_updates` has each update with its weight's place."""
        self._base = base
        self._says_fan_in_fan_out = adapter.config.get("fan_in_fan_out") is True
        self._is_library_model = names_library_class(config)
        self._attention_shape = _fused_attention_shape(base)

        # A weight that is not square shows its order by its shape.
        self._orders_shown: set[bool] = set()
        for update, place in placed_updates:
            outputs, inputs = update.sides
            if place and not update.is_embedding and outputs != inputs:
                self._orders_shown.add(base[place.name].shape == (inputs, outputs))

    def is_inputs_first(self, update: Update, name: str) -> bool | None:
        """Return whether an update must be transposed to fit its weight, or None if unknown."""
        if update.is_embedding:
            return True
        outputs, inputs = update.sides
        if self._base[name].shape != (inputs, outputs):
            return False
        if self._attention_shape:
            rows, columns = self._attention_shape
            has_conv1d = rows < columns  # Q, K and V make the outputs the longer side
            return has_conv1d and _CONV1D.fullmatch(name) is not None
        if self._is_library_model or not self._says_fan_in_fan_out:
            return False
        if outputs != inputs:
            return True
        if len(self._orders_shown) == 1:
            return True in self._orders_shown
        return None


def _fused_attention_shape(base: Mapping[str, Tensor]) -> Shape | None:
    for name, tensor in base.items():
        if name.endswith("c_attn.weight") and len(tensor.shape) == 2:
            return tensor.shape
    return None
