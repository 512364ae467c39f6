"""What a trainer saved beside the weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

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
# Entries whose presence means that the averages and the trained weights have changed places.
_SWAPPED = {("mmengine", "ema_state_dict"), ("Lightning", "current_model_state")}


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
    trainers: Mapping[str, str],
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
    if entry is None and epoch is None and step is None and not trainers:
        return None
    parts: dict[str, set[Storage]] = {"weights": set(), "optimizer": set(), "ema": set()}
    for tensor in whole:
        is_weight = entry is None or tensor.name.startswith(entry + ".")
        part = trainers.get(tensor.name, "weights" if is_weight else None)
        if part:
            parts[part].update(tensor.storages)
    sizes, counted = {}, set[Storage]()
    for part, storages in parts.items():
        sizes[part] = sum(storage.size - storage.missing for storage in storages - counted)
        counted |= storages
    sizes["other"] = max(0, file_bytes - sum(sizes.values()))
    trainer = next((name for key, name in _TRAINERS.items() if key in metadata), None)
    swapped = next(
        (
            key
            for maker, key in _SWAPPED
            if maker == trainer and any(name.startswith(f"{key}.") for name in trainers)
        ),
        None,
    )
    remark = swapped and f"`state_dict` holds the averages, and `{swapped}` the weights as trained"
    return Training(trainer, entry, epoch, step, sizes, remark)
