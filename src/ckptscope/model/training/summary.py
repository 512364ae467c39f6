"""Summarises a training checkpoint: its trainer, its step, and what its bytes are spent on."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural
from ckptscope.core.limits import MAX_RANK
from ckptscope.core.manifest import RecountKind
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

_EPOCH_KEYS = ("epoch", "current_epoch", "epochs")
_STEP_KEYS = (
    "global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num",
    "optimizer/iteration", "optimizer/_iterations", "optimizer/iter",  # Keras's
)  # fmt: skip
_FLATTENED_TABLES = ("", "train_state.", "app.")  # as a distributed checkpoint names their keys
_TRAINERS = {
    "pytorch-lightning_version": "Lightning",
    "message_hub": "mmengine",
    "ds_version": "DeepSpeed",
    "checkpoint_version": "Megatron",
}
# Entries whose presence means that the averages and the trained weights have changed places.
SWAPPED = {"mmengine": "ema_state_dict", "Lightning": "current_model_state"}


class Training(NamedTuple):
    """What a trainer saved beside the weights."""

    trainer: str | None
    weights_entry: str | None
    epoch: int | float | None
    step: int | float | None
    bytes: dict[str, int]  # of weights, optimizer, ema and other; they sum to the files' size
    remark: str | None

    def to_json(self) -> dict[str, Any]:
        """Return it as `inspect --json` gives it."""
        return self._asdict()


def describe_training(
    whole: Sequence[Tensor],
    entry: str | None,
    trainer_state: Mapping[str, RecountKind],
    metadata: Mapping[str, Any],
    file_bytes: int,
    store: Store,
) -> Training | None:
    """Return what a trainer saved beside the weights; None for a file of weights alone.

    Args:
        whole: All of the file's tensors, under their whole paths.
        entry: The entry that holds the weights, where the file holds more.
        trainer_state: What each of a trainer's own tensors is, by whole path.
        metadata: All that the file holds beside tensors.
        file_bytes: The size of the checkpoint's files.
        store: Reads a counter that was saved as a tensor.
    """
    epoch = _counter(_EPOCH_KEYS, metadata, whole, store)
    step = _counter(_STEP_KEYS, metadata, whole, store)
    if entry is None and epoch is None and step is None and not trainer_state:
        return None
    sizes = _bytes_by_part(whole, entry, trainer_state)
    sizes["other"] = max(0, file_bytes - sum(sizes.values()))
    trainer = _trainer_of(metadata)
    return Training(trainer, entry, epoch, step, sizes, _swap_remark(trainer, trainer_state))


def _trainer_of(metadata: Mapping[str, Any]) -> str | None:
    for key, trainer in _TRAINERS.items():
        if key in metadata:
            return trainer
    return None


def _swap_remark(trainer: str | None, trainer_state: Iterable[str]) -> str | None:
    """Return a remark if the averages and the trained weights have changed places."""
    if trainer not in SWAPPED:
        return None
    key = SWAPPED[trainer]
    if not any(name.startswith(f"{key}.") for name in trainer_state):
        return None
    return f"`state_dict` holds the averages, and `{key}` the weights as trained"


def _counter(
    keys: Sequence[str], metadata: Mapping[str, Any], tensors: Sequence[Tensor], store: Store
) -> int | float | None:
    """Return a counter that is saved under one of these keys, as a number or else as a tensor."""
    paths = [f"{parent}{key}" for parent in _FLATTENED_TABLES for key in keys]
    for table in (metadata, metadata.get("meta"), metadata.get("trainer_state")):
        if not isinstance(table, dict):
            continue
        for value in map(table.get, paths):
            if isinstance(value, int | float):
                return value
    for tensor in tensors:
        if tensor.name not in paths or tensor.elements != 1:
            continue
        if values := read_scalars(tensor, store):
            return values[0]
    return None


def _bytes_by_part(
    tensors: Sequence[Tensor], entry: str | None, trainer_state: Mapping[str, RecountKind]
) -> dict[str, int]:
    """Return the bytes that each part takes. A storage that two share counts for the first."""
    parts: dict[str, set[Storage]] = {"weights": set(), "optimizer": set(), "ema": set()}
    for tensor in tensors:
        if tensor.name in trainer_state:
            parts[trainer_state[tensor.name]].update(tensor.storages)
        elif entry is None or tensor.name.startswith(f"{entry}."):
            parts["weights"].update(tensor.storages)

    sizes = {}
    counted: set[Storage] = set()
    for part, storages in parts.items():
        sizes[part] = sum(storage.size - storage.missing for storage in storages - counted)
        counted |= storages
    return sizes


def describe_zero_3(metadata: Mapping[str, Any]) -> str | None:
    """Return where the weights are, if this is a `model_states` file of DeepSpeed's ZeRO-3.

    Ask only for a file whose tensors are empty, as that one's placeholders are.
    """
    groups = metadata.get("param_shapes")
    if "ds_version" not in metadata or not isinstance(groups, list | dict):
        return None
    if isinstance(groups, dict):
        groups = [groups]
    parameters = sum(map(_elements_of_shapes, [*groups, metadata.get("frozen_param_shapes")]))
    ranks = metadata.get("dp_world_size")
    over = f" over {plural(ranks, 'rank')}" if type(ranks) is int else ""
    return (
        f"this is DeepSpeed ZeRO-3{over}, with {plural(parameters, 'parameter')}, "
        "and the weights are in the optim_states files"
    )


def _elements_of_shapes(table: object) -> int:
    """Return the elements that a table of shapes adds up to. Other values are skipped."""
    if not isinstance(table, dict):
        return 0
    return sum(prod(shape) for shape in table.values() if _is_shape(shape))


def _is_shape(value: object) -> bool:
    if not isinstance(value, list) or len(value) > MAX_RANK:
        return False
    return all(type(size) is int for size in value)
