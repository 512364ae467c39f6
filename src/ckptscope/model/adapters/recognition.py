"""Reads an adapter out of a checkpoint's tensors, its config and its metadata."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckptscope.core.formatting import clip, natural_order, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.model.adapters import peft_config
from ckptscope.model.adapters.adapter import Adapter, Update
from ckptscope.model.adapters.target_parameters import name_targets, unwrapped
from ckptscope.model.adapters.tensor_names import AdapterTensors, Piece, format_of, group_by_module
from ckptscope.model.adapters.token_rows import with_token_rows
from ckptscope.model.adapters.triggers import triggers_in
from ckptscope.model.adapters.updates import with_updates
from ckptscope.values.store import Store

# By PEFT's `peft_type`. Any other is shown as PEFT spells it.
_METHODS = {
    "LOHA": "LoHa",
    "LOKR": "LoKr",
    "ADALORA": "AdaLoRA",
    "VERA": "VeRA",
    "PROMPT_TUNING": "prompt tuning",
    "PREFIX_TUNING": "prefix tuning",
    "P_TUNING": "P-tuning",
}
_APPLIED_METHODS = ("LoRA", "DoRA")
# The metadata that may name the base: kohya's, Stability's and llama.cpp's.
_BASE_KEYS = (
    "ss_base_model_version",
    "ss_sd_model_name",
    "modelspec.architecture",
    "general.base_model.0.name",
)
_KOHYA_FACTS = {
    "ss_steps": "steps",
    "ss_epoch": "epochs",
    "ss_num_train_images": "images",
    "ss_learning_rate": "learning rate",
    "ss_resolution": "resolution",
    "ss_optimizer": "optimizer",
}


def recognise(
    tensors: Sequence[Tensor], config: Mapping[str, Any], metadata: Mapping[str, Any], store: Store
) -> Adapter | None:
    """Return the adapter that a checkpoint is, or None if it is a model.

    A model that still has its LoRA layers beside their weights is not an adapter.

    Args:
        tensors: The checkpoint's.
        config: Its `adapter_config.json`, which is empty if it has none.
        metadata: Its header's.
        store: Reads its tensors.
    """
    grouped = group_by_module(tensors)
    if _is_mostly_model(grouped, len(tensors)) and "peft_type" not in config:
        return None
    adapter_format = format_of(grouped, has_config=bool(config))
    config = config or peft_config.config_in_metadata(metadata)
    method = _method(config, grouped)
    adapter = Adapter(
        method=method,
        format=adapter_format,
        targets=sorted(filter(None, grouped.modules), key=natural_order),
        updates=[],
        token_rows=[],
        whole={},
        config=config,
        alpha=peft_config.as_number(config.get("lora_alpha")) or None,
        base=_stated_base(config, metadata),
        training=_training_facts(metadata),
        triggers=triggers_in(metadata),
        not_applied=_why_not_applied(method, config, grouped),
        faults=[],
        store=store,
    )
    if method not in _APPLIED_METHODS:
        return adapter
    targets = name_targets(adapter, grouped.modules)
    adapter = adapter._replace(
        targets=sorted(filter(None, targets.pieces), key=natural_order),
        not_applied=adapter.not_applied or targets.doubt,
    )
    adapter = with_updates(adapter, targets.pieces, targets.parameters)
    adapter = with_token_rows(adapter, grouped.token_rows)
    alpha = adapter.alpha or _shared_alpha(adapter.updates)
    return adapter._replace(whole=grouped.whole, alpha=alpha)


def _is_mostly_model(grouped: AdapterTensors, tensor_count: int) -> bool:
    """Return whether half the adapted modules have their weight, or most tensors are ordinary."""
    with_weight = [module for module in grouped.modules if f"{module}.weight" in grouped.whole]
    return 2 * len(with_weight) >= len(grouped.modules) or 2 * len(grouped.whole) > tensor_count


def _method(config: Mapping[str, Any], grouped: AdapterTensors) -> str:
    stated = clip(str(config.get("peft_type", "LORA")), 40)
    if stated != "LORA":
        return _METHODS.get(stated, stated)
    kinds = {kind for pieces in grouped.modules.values() for kind in pieces}
    other_methods = [kind for kind in kinds if not isinstance(kind, Piece)]
    if other_methods:
        return min(other_methods)
    if Piece.MAGNITUDE in kinds or config.get("use_dora") is True:
        return "DoRA"
    return "LoRA"


def _why_not_applied(method: str, config: Mapping[str, Any], grouped: AdapterTensors) -> str | None:
    if method not in _APPLIED_METHODS:
        return f"ckptscope can't apply {method}"
    if any(".base_layer." in unwrapped(module) for module in grouped.modules):
        return "ckptscope can't apply an update to a MultiheadAttention, or inside another"
    if grouped.repeated:
        return f"it holds several adapters for one module ({some_of(grouped.repeated, 1)})"
    return peft_config.why_not_applied(config)


def _shared_alpha(updates: Iterable[Update]) -> float | None:
    scaled = [(update.scale, update.rank) for update in updates if update.scale is not None]
    alphas = {round(scale * rank, 6) for scale, rank in scaled}
    if len(alphas) == 1:
        return alphas.pop()
    return None


def _stated_base(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> str | None:
    for name in (config.get("base_model_name_or_path"), *map(metadata.get, _BASE_KEYS)):
        if isinstance(name, str) and name:
            return clip(name)
    return None


def _training_facts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return what kohya recorded. It writes `None` for what it doesn't know."""
    facts = {label: str(metadata.get(key)) for key, label in _KOHYA_FACTS.items()}
    # The optimizer is written as a call, such as `torch.optim.AdamW(eps=1e-8)`.
    optimizer_class = facts["optimizer"].partition("(")[0]
    facts["optimizer"] = optimizer_class.rpartition(".")[2]
    return {label: clip(text, 40) for label, text in facts.items() if text != "None"}
