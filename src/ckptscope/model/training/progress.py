"""Reads a training checkpoint's step, epoch, loss and learning rate."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Tensor
from ckptscope.model.training.optimizers import optimizers_in
from ckptscope.model.training.summary import Training

_LOSS_KEYS = ("loss", "train_loss", "val_loss", "valid_loss", "eval_loss")
_RATE_KEYS = ("learning_rate", "lr")
_NAMED_AS_LOSS = re.compile(r"loss|nll", re.I)
_LOGGED_LOSS = re.compile(r"message_hub\.log_scalars\.train/loss\..*log_history")  # mmengine's
_STEP_IN_NAME = re.compile(r"(?:checkpoint|step|iter)[-_=]?(\d{1,12})(?!\d)")


class Score(NamedTuple):
    """A figure that a trainer monitors, such as an accuracy."""

    name: str
    value: float


@dataclass(frozen=True)
class TrainingProgress:
    """How far a run had come, as its trainer recorded it. What isn't known is None."""

    step: int | float | None = None
    epoch: int | float | None = None
    loss: float | None = None
    learning_rate: float | None = None
    score: Score | None = None

    def completed_by(self, other: "TrainingProgress") -> "TrainingProgress":
        """Return this record, with what it lacks taken from another."""
        return TrainingProgress(
            step=_first_known([self.step, other.step]),
            epoch=_first_known([self.epoch, other.epoch]),
            loss=_first_known([self.loss, other.loss]),
            learning_rate=_first_known([self.learning_rate, other.learning_rate]),
            score=self.score or other.score,
        )


def from_trainer_record(record: Mapping[str, Any]) -> TrainingProgress:
    """Return what transformers' `trainer_state.json` says. The loss is the last one logged."""
    return TrainingProgress(
        step=_counter(record.get("global_step")),
        epoch=_counter(record.get("epoch")),
        loss=_last_logged(record, "loss", "eval_loss"),
        learning_rate=_last_logged(record, "learning_rate"),
    )


def logged_losses(record: Mapping[str, Any]) -> list[tuple[float, float]]:
    """Return each step and training loss in `trainer_state.json`."""
    entries = _log_entries(record)
    pairs = [(_counter(entry.get("step")), _number(entry.get("loss"))) for entry in entries]
    return [(step, loss) for step, loss in pairs if step is not None and loss is not None]


def maximises_reward(record: Mapping[str, Any]) -> bool:
    """Return whether `trainer_state.json` logs a reward. Then its loss is not meant to fall."""
    return _last_logged(record, "reward", "objective/scores") is not None


def _last_logged(record: Mapping[str, Any], *keys: str) -> float | None:
    """Return the last number that was logged under the first of these keys that has any."""
    latest_first = _log_entries(record)[::-1]
    return _first_known(_number(entry.get(key)) for key in keys for entry in latest_first)


def _log_entries(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    history = record.get("log_history")
    if not isinstance(history, list):
        return []
    return [entry for entry in history if isinstance(entry, dict)]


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
    scores = list(_monitored(tensors, metadata, read_last))
    losses = [score for score in scores if _NAMED_AS_LOSS.search(score.name)]
    others = [score for score in scores if score not in losses]
    if loss is None and losses:
        loss = losses[0].value
    return TrainingProgress(step, epoch, loss, _learning_rate(metadata), next(iter(others), None))


def _is_loss(name: str) -> bool:
    return name in _LOSS_KEYS or _LOGGED_LOSS.fullmatch(name) is not None


def _monitored(
    tensors: Sequence[Tensor],
    metadata: Mapping[str, Any],
    read_last: Callable[[Tensor], float | None],
) -> Iterator[Score]:
    """Yield what each of Lightning's ModelCheckpoints monitors, or a score that a script saved."""
    for key in ("score", "current_score"):
        if (value := _number(metadata.get(key))) is not None:
            yield Score("score", value)
    callbacks = metadata.get("callbacks")
    if not isinstance(callbacks, dict):
        return
    scores = {tensor.name: tensor for tensor in tensors if tensor.name.endswith(".current_score")}
    for key, state in callbacks.items():
        tensor = scores.get(f"callbacks.{key}.current_score")
        if tensor and (value := read_last(tensor)) is not None:
            name = state.get("monitor") if isinstance(state, dict) else None
            yield Score(clip(str(name or "score"), 30), value)


def _learning_rate(metadata: Mapping[str, Any]) -> float | None:
    """Return the rate of an optimizer's first group, or else one that is saved by itself."""
    groups = [group for optimizer in optimizers_in((), metadata) for group in optimizer.groups]
    tables = [*groups, metadata]
    return _first_known(_number(table.get(key)) for table in tables for key in _RATE_KEYS)


def from_name(name: str) -> TrainingProgress:
    """Return the step that a save's name has, for one that doesn't say."""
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
