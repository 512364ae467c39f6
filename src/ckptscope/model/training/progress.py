"""How far a run had come at a save, as its trainer recorded it."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from math import isfinite
from typing import Any, NamedTuple

from ckptscope.core.tensors import Tensor
from ckptscope.model.training.optimizers import optimizers_in
from ckptscope.model.training.summary import Training

_LOSS_KEYS = ("loss", "train_loss", "val_loss", "valid_loss", "eval_loss", "current_score", "score")
_RATE_KEYS = ("learning_rate", "lr")
_MONITORED = re.compile(r"callbacks\..*\.current_score", re.S)  # Lightning's ModelCheckpoint
_LOGGED_LOSS = re.compile(r"message_hub\.log_scalars\.train/loss\..*log_history")  # mmengine's
_STEP_IN_NAME = re.compile(r"(?:checkpoint|step|iter)[-_=]?(\d{1,12})(?!\d)")


class TrainingProgress(NamedTuple):
    step: int | float | None = None
    epoch: int | float | None = None
    loss: float | None = None
    learning_rate: float | None = None

    def completed_by(self, other: "TrainingProgress") -> "TrainingProgress":
        return TrainingProgress(
            *(theirs if mine is None else mine for mine, theirs in zip(self, other, strict=True))
        )


def from_trainer_record(record: Mapping[str, Any]) -> TrainingProgress:
    """From transformers' `trainer_state.json`. The loss is the last that was logged."""
    history = record.get("log_history")
    entries = (
        [entry for entry in reversed(history) if isinstance(entry, dict)]
        if isinstance(history, list)
        else []
    )

    def latest(*keys: str) -> float | None:
        return next(
            (
                value
                for key in keys
                for entry in entries
                if (value := _number(entry.get(key))) is not None
            ),
            None,
        )

    return TrainingProgress(
        _counter(record.get("global_step")),
        _counter(record.get("epoch")),
        latest("loss", "eval_loss"),
        latest("learning_rate"),
    )


def from_checkpoint(
    training: Training | None,
    tensors: Sequence[Tensor],
    metadata: Mapping[str, Any],
    read_last: Callable[[Tensor], float | None],
) -> TrainingProgress:
    scores = [
        t
        for t in tensors
        if t.name in _LOSS_KEYS or _MONITORED.fullmatch(t.name) or _LOGGED_LOSS.fullmatch(t.name)
    ]
    losses = chain((_number(metadata.get(key)) for key in _LOSS_KEYS), map(read_last, scores))
    groups = [group for optimizer in optimizers_in((), metadata) for group in optimizer.groups]
    rates = (_number(table.get(key)) for table in (*groups, metadata) for key in _RATE_KEYS)
    loss, rate = (
        next((value for value in values if value is not None), None) for values in (losses, rates)
    )
    return TrainingProgress(
        _counter(training and training.step), _counter(training and training.epoch), loss, rate
    )


def from_name(name: str) -> TrainingProgress:
    """For a save that is too damaged to say."""
    found = _STEP_IN_NAME.search(name)
    return TrainingProgress(int(found[1]) if found else None)


def _number(value: object) -> float | None:
    return (
        value if isinstance(value, float) or (type(value) is int and abs(value) < 1 << 63) else None
    )


def _counter(value: object) -> float | None:
    number = _number(value)
    return number if number is not None and isfinite(number) else None
