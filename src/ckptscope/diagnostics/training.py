"""What a trainer saved beside the weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.analysis.buffers import training_part
from ckptscope.model.tensors import Storage, Tensor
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
_SWAPPED = (
    "mmengine's EMA hook swaps them: state_dict holds the averages, ema_state_dict the raw weights"
)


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
    metadata: Mapping[str, Any],
    file_bytes: int,
    store: Store,
) -> Training | None:
    """None for a file of weights alone."""

    def counter(keys: Sequence[str]) -> int | float | None:
        tables = (metadata, metadata.get("meta"), metadata.get("trainer_state"))
        for value in (
            table.get(key) for table in tables if isinstance(table, dict) for key in keys
        ):
            if isinstance(value, int | float):
                return value
        counters = (tensor for tensor in whole if tensor.name in keys and tensor.elements == 1)
        return next(
            (number for tensor in counters for number in read_scalars(tensor, store) or ()), None
        )

    epoch, step = counter(_EPOCH_KEYS), counter(_STEP_KEYS)
    if entry is None and epoch is None and step is None:
        return None
    parts: dict[str, set[Storage]] = {"weights": set(), "optimizer": set(), "ema": set()}
    for tensor in whole:
        is_weight = entry is not None and tensor.name.startswith(entry + ".")
        part = (
            "weights" if is_weight else training_part(tensor.name) or (None if entry else "weights")
        )
        if part:
            parts[part].update(tensor.storages)
    sizes, counted = {}, set[Storage]()
    for part, storages in parts.items():
        sizes[part] = sum(storage.size - storage.missing for storage in storages - counted)
        counted |= storages
    sizes["other"] = max(0, file_bytes - sum(sizes.values()))
    trainer = next((name for key, name in _TRAINERS.items() if key in metadata), None)
    swapped = trainer == "mmengine" and any(t.name.startswith("ema_state_dict.") for t in whole)
    return Training(trainer, entry, epoch, step, sizes, _SWAPPED if swapped else None)
