"""Finds each of an adapter's modules among a base's names, as the loaders would."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat
from ckptscope.model.names import is_output_head
from ckptscope.model.quantization.weight import table_in

# transformers holds some modules under other names than it saves, and has changed those names.
# A name may need any of these replacements, in this order.
_RESPELLED = (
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
_COMPONENTS = {
    "denoiser": ("unet.", "transformer.", "diffusion_model.", "model.diffusion_model."),
    "text encoder": (
        "text_encoder.",
        "cond_stage_model.transformer.",
        "conditioner.embedders.0.transformer.",
    ),
    "second text encoder": ("text_encoder_2.",),
    "third text encoder": ("text_encoder_3.",),
}


class Places:
    """Gives the base's name for a tensor that an adapter names."""

    def __init__(
        self, adapter: Adapter, base: Mapping[str, Tensor], config: Mapping[str, Any]
    ) -> None:
        self._base = base
        self._outer_levels = list(_outer_levels(adapter, base, config))
        self._head = next(filter(is_output_head, base), None)
        self._by_flat_name: dict[tuple[str | None, str], str] = {}
        if adapter.convention in (AdapterFormat.KOHYA, AdapterFormat.DIFFUSERS):
            self._by_flat_name = {flat_name(name): name for name in base}
            self._claim_bare_names(adapter)

    def __call__(self, name: str) -> str | None:
        if name in self._base:
            return name
        spellings = respelled(name, self._outer_levels)
        found = next((item for item in spellings if item in self._base), None)
        is_head = is_output_head(name) or name == "proj_out.weight"  # Whisper's
        return found or self._by_flat_name.get(flat_name(name)) or (self._head if is_head else None)

    def _claim_bare_names(self, adapter: Adapter) -> None:
        """A component's own file doesn't say which it is; it is the one whose shapes fit best."""
        votes: Counter[str | None] = Counter()
        for update in adapter.updates:
            component, flat = flat_name(f"{update.module}.weight")
            if name := self._by_flat_name.get((None, flat)):
                votes[component] += 1 + 1000 * (self._base[name].shape[:1] == update.up.shape[:1])
        for component, _ in votes.most_common(1):
            self._by_flat_name |= {
                (component, flat): name
                for (own, flat), name in self._by_flat_name.items()
                if own is None
            }


def respelled(name: str, further: Sequence[tuple[str, str]] = ()) -> list[str]:
    """Return a module's name, and each other name that transformers may save it under."""
    spellings = [name]
    for pattern, replacement in (*_RESPELLED, *further):
        changed = [re.sub(pattern, replacement, old, count=1) for old in spellings]
        spellings += [new for new in changed if new not in spellings]
    return spellings


def flat_name(name: str) -> tuple[str | None, str]:
    """A diffusion model's component, and the rest of the name as kohya writes it."""
    found = (
        (component, start)
        for component, starts in _COMPONENTS.items()
        for start in starts
        if name.startswith(start)
    )
    component, start = next(found, (None, ""))
    return component, name.removeprefix(start).replace(".", "_").removeprefix("text_model_")


def _outer_levels(
    adapter: Adapter, base: Mapping[str, Tensor], config: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """transformers loads a bare model's file into one with a head, and the other way round."""
    roots = {name.partition(".")[0] for name in base}
    trained_as = str(table_in(adapter.config, "auto_mapping").get("base_model_class"))
    is_bare = adapter.config.get("task_type") == "FEATURE_EXTRACTION" or _BARE_CLASS.fullmatch(
        trained_as
    )
    model_type = re.sub(r"\W", "_", str(config.get("model_type")))
    for level in dict.fromkeys((*_OUTER_LEVELS, model_type.rpartition("_")[2], model_type)):
        if roots.isdisjoint((*_OUTER_LEVELS, level)):
            yield rf"^{level}\.", ""
        elif is_bare:
            yield "^", f"{level}."


def prefix_fault(modules: Sequence[str], base: Collection[str]) -> str | None:
    """Where no module is in the base: the change to their start that would put them there."""
    levels = f"{modules[0]}.weight".split(".")
    for count in range(len(levels) - 1):
        extra, rest = "".join(f"{level}." for level in levels[:count]), ".".join(levels[count:])
        for lacking in islice(
            (name.removesuffix(rest) for name in base if f".{name}".endswith(f".{rest}")), 8
        ):
            found = sum(
                f"{lacking}{module.removeprefix(extra)}.weight" in base for module in modules
            )
            if found > 0.9 * len(modules):  # a head lies outside the prefix
                how = " and ".join(
                    filter(
                        None, (extra and f"`{extra}` removed", lacking and f"`{lacking}` inserted")
                    )
                )
                return f"{'all' if found == len(modules) else f'{found:,}'} would with {how}"
    return None
