"""Reads an adapter out of a checkpoint's tensors, its config and its metadata."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod, sqrt
from typing import Any, NamedTuple

from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import clip, natural_order, plural, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.formats.jsontext import json_object
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat, Fault, Update
from ckptscope.model.adapters.module_settings import ModuleSettings
from ckptscope.model.adapters.spellings import Piece, convention_of, name_in_base, parse
from ckptscope.model.names import has_row_for_each_token
from ckptscope.model.quantization.records import ReadScalars
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

_METHODS = {
    "LORA": "LoRA",
    "LOHA": "LoHa",
    "LOKR": "LoKr",
    "ADALORA": "AdaLoRA",
    "VERA": "VeRA",
    "PROMPT_TUNING": "prompt tuning",
    "PREFIX_TUNING": "prefix tuning",
    "P_TUNING": "P-tuning",
}
# With any of these a merge is more than weight + B × A.
_BEYOND_PLAIN = re.compile(
    r"target_parameters|trainable_token_indices|layer_replication|alora_invocation_tokens"
    r"|use_(?!dora|rslora)\w+|(?!loftq|eva|corda|megatron|lora_ga|runtime)\w+_config"
)
_CHANGES_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora_ga")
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

Pieces = dict[Piece | str, Tensor]


class _Sorted(NamedTuple):
    """A checkpoint's tensors, by what they would be in an adapter."""

    modules: dict[str, Pieces]
    whole: dict[str, Tensor]
    repeated: list[str]  # second pieces of one kind for one module


def recognise(
    tensors: Sequence[Tensor], config: Mapping[str, Any], metadata: Mapping[str, Any], store: Store
) -> Adapter | None:
    """None for a model, also one that still has its LoRA layers beside their weights."""
    modules, whole, repeated = _sorted(tensors)
    with_weights = sum(f"{module}.weight" in whole for module in modules)
    is_mostly_model = 2 * with_weights >= len(modules) or 2 * len(whole) > len(tensors)
    if is_mostly_model and "peft_type" not in config:
        return None
    names = (tensor.name for pieces in modules.values() for tensor in pieces.values())
    convention = convention_of(next(names, ""), bool(config))
    config = config or _config_in(metadata)
    method = _method(config, modules)
    is_lora = method in ("LoRA", "DoRA")
    faults: list[Fault] = []
    settings = ModuleSettings(config)
    read = partial(read_scalars, store=store)
    updates = list(_updates(modules, settings, convention, read, faults)) if is_lora else []
    if config.get("ensure_weight_tying") is True:
        updates = _with_tied_heads(updates, settings)
    adapter = Adapter(
        method=method,
        convention=convention,
        targets=sorted(filter(None, modules), key=natural_order),
        updates=updates,
        whole=whole if is_lora else {},
        config=config,
        alpha=_number(config.get("lora_alpha")) or _shared_alpha(updates),
        base=_stated_base(config, metadata),
        training=_training_facts(metadata),
        not_applied=_beyond_us(config, modules, repeated)
        if is_lora
        else f"ckptscope can't apply {method}",
        faults=[],
        store=store,
    )
    if adapter.not_applied:
        return adapter
    return adapter._replace(faults=[*faults, *_against_config(adapter, settings)])


def _sorted(tensors: Iterable[Tensor]) -> _Sorted:
    modules: dict[str, Pieces] = defaultdict(dict)
    whole, repeated = {}, []
    for tensor in tensors:
        if parsed := parse(tensor.name):
            module, piece = parsed
            if isinstance(piece, Piece) and piece in modules[module]:
                repeated.append(tensor.name)
            modules[module][piece] = tensor
        elif ".original_module." not in tensor.name:  # the untrained twin of one saved whole
            whole[name_in_base(tensor.name)] = tensor
    # Many a model has an `alpha` of its own.
    adapted = {name: pieces for name, pieces in modules.items() if set(pieces) != {Piece.ALPHA}}
    return _Sorted(adapted, whole, repeated)


def _shared_alpha(updates: Iterable[Update]) -> float | None:
    alphas = {round(item.scale * item.rank, 6) for item in updates if item.scale is not None}
    return alphas.pop() if len(alphas) == 1 else None


def _stated_base(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> str | None:
    names = (config.get("base_model_name_or_path"), *map(metadata.get, _BASE_KEYS))
    return next((clip(name) for name in names if isinstance(name, str) and name), None)


def _training_facts(metadata: Mapping[str, Any]) -> dict[str, str]:
    """kohya writes `None` for what it doesn't know, and its optimizer as a call of a class."""
    facts = {label: str(metadata.get(key)) for key, label in _KOHYA_FACTS.items()}
    facts["optimizer"] = facts["optimizer"].partition("(")[0].rpartition(".")[2]
    return {label: clip(text, 40) for label, text in facts.items() if text != "None"}


def _config_in(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a file says of itself. diffusers puts a component's name before each of PEFT's keys."""
    if "adapter.lora.alpha" in metadata:
        return {"lora_alpha": metadata["adapter.lora.alpha"]}
    text = metadata.get("lora_adapter_metadata")
    with suppress(DamageError):
        if isinstance(text, str):
            return json_object(text.encode(errors="replace"), "lora_adapter_metadata")
    return {}


def _method(config: Mapping[str, Any], modules: Mapping[str, Pieces]) -> str:
    kinds = {kind for pieces in modules.values() for kind in pieces}
    stated = clip(str(config.get("peft_type", "LORA")), 40)
    if stated != "LORA":
        return _METHODS.get(stated, stated)
    others = sorted(kind for kind in kinds if not isinstance(kind, Piece))
    return (
        others[0]
        if others
        else "DoRA"
        if Piece.MAGNITUDE in kinds or config.get("use_dora") is True
        else "LoRA"
    )


def _beyond_us(
    config: Mapping[str, Any], modules: Iterable[str], repeated: Sequence[str]
) -> str | None:
    if any(".base_layer." in module for module in modules):
        return "ckptscope can't apply an update to a MultiheadAttention, or inside another"
    if repeated:
        return f"it holds several adapters for one module ({some_of(repeated, 1)})"
    if _CHANGES_THE_BASE.fullmatch(start := str(config.get("init_lora_weights")).lower()):
        return f"its initialization, {clip(start, 40)}, also changes the base's weights"
    used = [key for key, value in config.items() if value and _BEYOND_PLAIN.fullmatch(key)]
    return f"ckptscope can't apply its {some_of(used)}" if used else None


def _updates(
    modules: Mapping[str, Pieces],
    settings: ModuleSettings,
    convention: AdapterFormat,
    read: ReadScalars,
    faults: list[Fault],
) -> Iterator[Update]:
    lone, unfit = [], []
    for module, pieces in modules.items():
        down = pieces.get(Piece.DOWN) or pieces.get(Piece.EMBEDDING_DOWN)
        up = pieces.get(Piece.UP) or pieces.get(Piece.EMBEDDING_UP)
        if not (down and up):
            lone += [tensor.name for tensor in pieces.values()]
            continue
        is_embedding = Piece.EMBEDDING_DOWN in pieces
        if convention is AdapterFormat.GGUF and module == "token_embd" and len(down.shape) == 2:
            down, is_embedding = derive.transposed(down), True
        if convention is AdapterFormat.GGUF and len(down.shape) == 3:  # stacked experts
            continue
        if not _can_multiply(up, down):
            unfit += [down.name, up.name]
            continue
        scale = _scale(module, down.shape[0], pieces.get(Piece.ALPHA), settings, convention, read)
        yield Update(
            module,
            down,
            up,
            scale,
            is_embedding,
            pieces.get(Piece.MAGNITUDE),
            pieces.get(Piece.BIAS),
        )
    if lone:
        what = plural(len(lone), "tensor lacks", "tensors lack")
        faults.append(Fault(f"{what} the other half of the update: {some_of(lone)}", lone))
    if unfit:
        what = f"the halves of {plural(len(unfit) // 2, 'update')}"
        faults.append(Fault(f"{what} are empty or differ in rank: {some_of(unfit, 2)}", unfit))


def _with_tied_heads(updates: Sequence[Update], settings: ModuleSettings) -> list[Update]:
    """Mark each update whose halves are an embedding's, transposed.

    PEFT gives those to a tied head though it is no target, and scales them by the head's own rank.
    """
    embeddings = {(update.sides, update.rank) for update in updates if update.is_embedding}
    marked = []
    for update in updates:
        is_mirrored = not update.is_embedding and (update.sides[::-1], update.rank) in embeddings
        rank = settings.get(update.module, "r")
        if is_mirrored and type(rank) is int and rank > 0:
            scale = _scale(update.module, rank, None, settings, AdapterFormat.PEFT, lambda _: None)
            update = update._replace(scale=scale, is_tied_head=True)
        marked.append(update)
    return marked


def _can_multiply(up: Tensor, down: Tensor) -> bool:
    """A convolution's kernel is all in the down half."""
    are_matrices = len(down.shape) > 1 and down.elements > 0 and up.elements > 0
    return are_matrices and up.shape[1:2] == down.shape[:1] and prod(up.shape[2:]) == 1


def _scale(
    module: str,
    rank: int,
    stored_alpha: Tensor | None,
    settings: ModuleSettings,
    convention: AdapterFormat,
    read: ReadScalars,
) -> float | None:
    """Return what the loader multiplies an update by, or None if that isn't known."""
    stored = read(stored_alpha) if stored_alpha and stored_alpha.elements == 1 else None
    alpha = _number(stored[0] if stored else settings.get(module, "lora_alpha"))
    if convention is AdapterFormat.GGUF and not alpha:
        return 1.0  # llama.cpp's rule, for an alpha that is 0 or absent
    if alpha is None or stored == [0]:  # kohya takes a stored 0 for the rank, and ComfyUI for 0
        return None
    is_rank_stabilized = settings.get(module, "use_rslora") is True
    return alpha / (sqrt(rank) if is_rank_stabilized else rank)


def _against_config(adapter: Adapter, settings: ModuleSettings) -> Iterator[Fault]:
    by_problem: dict[str, list[str]] = defaultdict(list)
    lists_targets = bool(adapter.listed("target_modules"))
    for update in adapter.updates:
        name, rank = update.down.name, settings.get(update.module, "r")
        if type(rank) is int and rank != update.rank and not update.is_tied_head:
            by_problem[f"its config says rank {rank}, and the tensors have {update.rank}"].append(
                name
            )
        if type(is_dora := adapter.config.get("use_dora")) is bool and is_dora != bool(
            update.magnitude
        ):
            by_problem[
                "its config says DoRA, and there is no magnitude"
                if is_dora
                else "there is a DoRA magnitude, which its config doesn't ask for"
            ].append(name)
        is_named = adapter.names("target_modules", update.module) or has_row_for_each_token(
            f"{update.module}.weight"
        )
        if lists_targets and not is_named and not update.is_tied_head:
            by_problem["its config's target_modules would have PEFT ignore the tensors"].append(
                name
            )
    for problem, names in by_problem.items():
        yield Fault(f"{problem}, in {plural(len(names), 'module')}: {some_of(names, 2)}", names)


def _number(value: object) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < 1e30 else None
