"""Reads a training checkpoint's step, epoch, loss and learning rate."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any

from ckptscope.core.tensors import Tensor
from ckptscope.model.training.optimizers import optimizers_in
from ckptscope.model.training.summary import Training

_LOSS_KEYS = ("loss", "train_loss", "val_loss", "valid_loss", "eval_loss", "current_score", "score")
_RATE_KEYS = ("learning_rate", "lr")
_MONITORED = re.compile(r"callbacks\..*\.current_score", re.S)  # Lightning's ModelCheckpoint
_LOGGED_LOSS = re.compile(r"message_hub\.log_scalars\.train/loss\..*log_history")  # mmengine's
_STEP_IN_NAME = re.compile(r"(?:checkpoint|step|iter)[-_=]?(\d{1,12})(?!\d)")


@dataclass(frozen=True)
class TrainingProgress:
    """How far a run had come, as its trainer recorded it. What isn't known is None."""

    step: int | float | None = None
    epoch: int | float | None = None
    loss: float | None = None
    learning_rate: float | None = None

    def completed_by(self, other: "TrainingProgress") -> "TrainingProgress":
        """Return this record, with what it lacks taken from another."""
        return TrainingProgress(
            step=_first_known([self.step, other.step]),
            epoch=_first_known([self.epoch, other.epoch]),
            loss=_first_known([self.loss, other.loss]),
            learning_rate=_first_known([self.learning_rate, other.learning_rate]),
        )


def from_trainer_record(record: Mapping[str, Any]) -> TrainingProgress:
    """Return what transformers' `trainer_state.json` says. The loss is the last one logged."""
    history = record.get("log_history")
    return TrainingProgress(
        step=_counter(record.get("global_step")),
        epoch=_counter(record.get("epoch")),
        loss=_last_logged(history, "loss", "eval_loss"),
        learning_rate=_last_logged(history, "learning_rate"),
    )


def _last_logged(history: object, *keys: str) -> float | None:
    """Return the last number that was logged under the first of these keys that has any."""
    if not isinstance(history, list):
        return None
    entries = [entry for entry in reversed(history) if isinstance(entry, dict)]
    return _first_known(_number(entry.get(key)) for key in keys for entry in entries)


def from_checkpoint(
    training: Training | None,
    tensors: Sequence[Tensor],
    metadata: Mapping[str, Any],
    read_last: Callable[[Tensor], float | None],
) -> TrainingProgress:
    """Return what a checkpoint itself says.

    Args:
        training: Its summary, which has the step and the epoch.
        tensors: All of its tensors, under their whole paths.
        metadata: All that it holds beside tensors.
        read_last: Gives a tensor's last value, for a loss that was saved as one.
    """
    step = epoch = None
    if training is not None:
        step = _counter(training.step)
        epoch = _counter(training.epoch)
    loss = _first_known(_number(metadata.get(key)) for key in _LOSS_KEYS)
    if loss is None:
        loss = _first_known(read_last(tensor) for tensor in tensors if _is_loss(tensor.name))
    return TrainingProgress(step, epoch, loss, _learning_rate(metadata))


def _is_loss(name: str) -> bool:
    return name in _LOSS_KEYS or bool(_MONITORED.fullmatch(name) or _LOGGED_LOSS.fullmatch(name))


def _learning_rate(metadata: Mapping[str, Any]) -> float | None:
    """Return the rate of an optimizer's first group, or else one that is saved by itself."""
    groups = [group for optimizer in optimizers_in((), metadata) for group in optimizer.groups]
    tables = [*groups, metadata]
    return _first_known(_number(table.get(key)) for table in tables for key in _RATE_KEYS)


def from_name(name: str) -> TrainingProgress:
    """Return the step that a save's name has, for one that is too damaged to say."""
    if found := _STEP_IN_NAME.search(name):
        return TrainingProgress(step=int(found[1]))
    return TrainingProgress()


def _first_known(values: Iterable[float | None]) -> float | None:
    for value in values:
        if value is not None:
            return value
    return None


def _number(value: object) -> float | None:
    """Return a value if it is a float, or an integer of at most 64 bits."""
    if isinstance(value, float):
        return value
    if type(value) is int and abs(value) < 1 << 63:
        return value
    return None


def _counter(value: object) -> float | None:
    """Return a value if it is a finite number."""
    number = _number(value)
    if number is None or not isfinite(number):
        return None
    return number
