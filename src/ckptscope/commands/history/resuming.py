"""Whether a trainer could carry on from a save."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from ckptscope.commands.history.movement import WeightDelta
from ckptscope.commands.history.saves import OpenSave
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.shapes import Shape
from ckptscope.layouts.names import loader_name
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.runs import TRAINER_RECORD

# For each trainer that keeps all in one file, the entries that it resumes from.
_ENTRIES = {
    "Lightning": ("optimizer_states", "lr_schedulers", "loops"),
    "mmengine": ("optimizer", "message_hub", "meta"),
}
_SCHEDULER = re.compile(r"(?i)sched")
_SHARDED_STATE = re.compile(r"global_step\d+/|optimizer_\d+/")  # DeepSpeed's and FSDP's


class Resumption(NamedTuple):
    possible: bool | None  # None where the optimizer's state is in a form that we can't judge
    reasons: list[str]


def resumption(
    save: OpenSave,
    before: OpenSave | None,
    moves: Mapping[str, WeightDelta],
    findings: Sequence[Finding],
) -> Resumption:
    if errors := [item.code for item in findings if item.is_damage or item.code == "non-finite"]:
        return Resumption(
            False, ["it has NaN or Inf" if set(errors) == {"non-finite"} else "it is damaged"]
        )
    is_folder = save.save.weights is not save.save.place
    if (
        is_folder
        and not save.optimizers
        and any(map(_SHARDED_STATE.match, save.save.place.walk()[0]))
    ):
        return Resumption(None, ["its optimizer is sharded, which is not checked"])
    missing = _missing_files(save) if is_folder else _missing_entries(save, before)
    reasons = [
        *([f"it lacks {', '.join(missing)}"] if missing else []),
        *_misfits(save, before, moves),
    ]
    return Resumption(not reasons, reasons)


def _missing_files(save: OpenSave) -> list[str]:
    """transformers' Trainer; or accelerate, which keeps no record and has `.bin` files."""
    stems = {name.partition(".")[0] for name in save.files}
    has_record = save.trainer_record or any(stem.startswith("random_states") for stem in stems)
    weights = save.save.weights.name if save.save.weights else ""
    needs: dict[str, object] = {"optimizer.pt": save.optimizers}
    if loader_name(weights):  # any other name is a script's own, which may need no more
        needs |= {"scheduler.pt": _scheduler(save), TRAINER_RECORD: has_record}
    if weights.startswith("adapter_model"):
        needs["adapter_config.json"] = None
        with suppress(DamageError):  # `check` names the damage
            needs["adapter_config.json"] = save.companions.json("adapter_config.json")
    return [name for name, is_there in needs.items() if not is_there]


def _scheduler(save: OpenSave) -> Mapping[str, Any]:
    files = (file for name, file in save.files.items() if name.startswith("scheduler"))
    return next((state for file in files if "last_epoch" in (state := file.contents.metadata)), {})


def _missing_entries(save: OpenSave, before: OpenSave | None) -> list[str]:
    """A plain dictionary needs a scheduler only if the run has saved one."""
    own, earlier = (_entries(item) for item in (save, before))
    trainer = save.checkpoint and save.checkpoint.training and save.checkpoint.training.trainer
    missing = [f"`{entry}`" for entry in _ENTRIES.get(trainer or "", ()) if entry not in own]
    missing += [
        f"`{entry}`"
        for entry in earlier
        if _SCHEDULER.search(entry) and entry not in own and f"`{entry}`" not in missing
    ]
    if not (save.optimizers or missing):
        missing.append("an optimizer's state")
    return missing + ["a step or an epoch"] * (
        save.progress.step is None and save.progress.epoch is None
    )


def _entries(save: OpenSave | None) -> set[str]:
    contents = save and save.checkpoint and save.checkpoint.contents
    return (
        {*contents.metadata, *(entry for entry in contents.entries if "." not in entry)}
        if contents
        else set()
    )


def _misfits(
    save: OpenSave, before: OpenSave | None, moves: Mapping[str, WeightDelta]
) -> Iterator[str]:
    if not (save.checkpoint and save.optimizers):
        return
    scheduler, steps = _scheduler(save), (save.progress.step, save.optimizer_step)
    if not any(optimizer.slots for optimizer, _ in save.optimizers) and _keeps_state(save):
        yield "its optimizer's state is empty"
    elif strangers := _unmatched_optimizer_shapes(save, save.checkpoint):
        what = f"{plural(strangers.total(), 'parameter')} that they lack"
        shapes = some_of(list(map(shape_text, strangers)), 2)
        yield f"its optimizer doesn't fit the weights: it has state for {what} ({shapes})"
    elif before and (count := _forgotten(save, before, moves)):
        yield f"its optimizer has no state for {plural(count, 'parameter')} that the run trains"
    elif _is_of_another_step(save, before):
        yield f"its optimizer is from step {save.optimizer_step:,.0f}"
    elif "lr_lambdas" in scheduler and save.trainer_record and scheduler["last_epoch"] not in steps:
        yield f"its scheduler is from step {clip(str(scheduler['last_epoch']), 20)}"


def _keeps_state(save: OpenSave) -> bool:
    groups = (group for optimizer, _ in save.optimizers for group in optimizer.groups)
    return bool(save.progress.step) and any(
        "betas" in group or group.get("momentum") for group in groups
    )


def _unmatched_optimizer_shapes(save: OpenSave, checkpoint: Checkpoint) -> Counter[Shape]:
    """transformers trains experts stacked and saves them apart; peft saves no prompt encoder."""
    if checkpoint.model.adapter and checkpoint.model.adapter.not_applied:
        return Counter()
    has_experts = any("experts." in name for name in save.weights)
    found = _shapes(save) - _shapes_on_offer(save, checkpoint)
    return Counter(
        {shape: count for shape, count in found.items() if not (has_experts and len(shape) == 3)}
    )


def _shapes_on_offer(save: OpenSave, checkpoint: Checkpoint) -> Counter[Shape]:
    """A plain dictionary may hold several networks, each with an optimizer of its own."""
    slots = (own for optimizer, _ in save.optimizers for own in optimizer.slots.values())
    state = {tensor.name for own in slots for tensor in own.values()}
    stored = Counter(t.shape for t in checkpoint.contents.tensors if t.name not in state)
    return stored | Counter(tensor.shape for tensor in save.weights.values())


def _forgotten(save: OpenSave, before: OpenSave, moves: Mapping[str, WeightDelta]) -> int:
    """Parameters that moved, and whose state the save before still had."""
    moved = Counter(save.weights[name].shape for name, move in moves.items() if move.distance)
    return ((moved & _shapes(before)) - _shapes(save)).total()


def _shapes(save: OpenSave) -> Counter[Shape]:
    return reduce(or_, (optimizer.shapes for optimizer, _ in save.optimizers), Counter())


def _is_of_another_step(save: OpenSave, before: OpenSave | None) -> bool:
    """Only Trainer and Lightning are known to count optimizer steps. A loss scaler skips a few."""
    training, step, counted = (
        save.checkpoint and save.checkpoint.training,
        save.progress.step,
        save.optimizer_step,
    )
    if (
        not (save.trainer_record or (training and training.trainer == "Lightning"))
        or step is None
        or not counted
    ):
        return False
    if (
        before
        and before.optimizer_step
        and before.progress.step is not None
        and before.optimizer_step <= before.progress.step < step - 1
    ):
        return counted > step or counted <= before.optimizer_step
    return counted > step
