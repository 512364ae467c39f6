"""What a trainer saved beside the weights."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.manifest import RecountKind
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

_EPOCH_KEYS = ("epoch", "current_epoch", "epochs")
_STEP_KEYS = ("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num")
_TRAINERS = {
    "pytorch-lightning_version": "Lightning",
    "message_hub": "mmengine",
    "ds_version": "DeepSpeed",
    "checkpoint_version": "Megatron",
}
# Entries whose presence means that the averages and the trained weights have changed places.
SWAPPED = {"mmengine": "ema_state_dict", "Lightning": "current_model_state"}


class Training(NamedTuple):
    trainer: str | None
    weights_entry: str | None
    epoch: int | float | None
    step: int | float | None
    bytes: dict[str, int]  # of weights, optimizer, ema and other; they sum to the files' size
    remark: str | None

    def to_json(self) -> dict[str, Any]:
        return self._asdict()


def describe_training(
    whole: Sequence[Tensor],
    entry: str | None,
    trainer_state: Mapping[str, RecountKind],
    metadata: Mapping[str, Any],
    file_bytes: int,
    store: Store,
) -> Training | None:
    """None for a file of weights alone."""
    epoch, step = (_counter(keys, metadata, whole, store) for keys in (_EPOCH_KEYS, _STEP_KEYS))
    if entry is None and epoch is None and step is None and not trainer_state:
        return None
    sizes = _bytes_by_part(whole, entry, trainer_state)
    sizes["other"] = max(0, file_bytes - sum(sizes.values()))
    trainer = next((name for key, name in _TRAINERS.items() if key in metadata), None)
    remark = None
    if (key := SWAPPED.get(trainer or "")) and any(
        name.startswith(f"{key}.") for name in trainer_state
    ):
        remark = f"`state_dict` holds the averages, and `{key}` the weights as trained"
    return Training(trainer, entry, epoch, step, sizes, remark)


def _counter(
    keys: Sequence[str], metadata: Mapping[str, Any], tensors: Sequence[Tensor], store: Store
) -> int | float | None:
    """Stated as a plain number, or else as a tensor of one element."""
    for table in (metadata, metadata.get("meta"), metadata.get("trainer_state")):
        for value in map(table.get, keys) if isinstance(table, dict) else ():
            if isinstance(value, int | float):
                return value
    for tensor in tensors:
        if tensor.name in keys and tensor.elements == 1 and (read := read_scalars(tensor, store)):
            return read[0]
    return None


def _bytes_by_part(
    tensors: Sequence[Tensor], entry: str | None, trainer_state: Mapping[str, RecountKind]
) -> dict[str, int]:
    """A storage that two parts share counts for the first."""
    parts: dict[str, set[Storage]] = {"weights": set(), "optimizer": set(), "ema": set()}
    for tensor in tensors:
        is_weight = entry is None or tensor.name.startswith(entry + ".")
        if part := trainer_state.get(tensor.name, "weights" if is_weight else None):
            parts[part].update(tensor.storages)
    sizes, counted = {}, set[Storage]()
    for part, storages in parts.items():
        sizes[part] = sum(storage.size - storage.missing for storage in storages - counted)
        counted |= storages
    return sizes


def describe_zero_3(metadata: Mapping[str, Any]) -> str | None:
    """For the metadata of a `model_states` file whose tensors are empty: where the weights are."""
    groups = metadata.get("param_shapes")
    if "ds_version" not in metadata or not isinstance(groups, list | dict):
        return None
    tables = [
        *(groups if isinstance(groups, list) else [groups]),
        metadata.get("frozen_param_shapes"),
    ]
    shapes = [shape for table in tables if isinstance(table, dict) for shape in table.values()]
    known = [
        shape
        for shape in shapes
        if isinstance(shape, list) and len(shape) <= MAX_RANK and all(type(n) is int for n in shape)
    ]
    ranks = metadata.get("dp_world_size")
    over = f" over {plural(ranks, 'rank')}" if type(ranks) is int else ""
    return (
        f"this is DeepSpeed ZeRO-3{over}, with {plural(sum(map(prod, known)), 'parameter')}, "
        "and the weights are in the optim_states files"
    )
