"""Decides whether a trainer could resume from a save: whether all is there, and fits together."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptscope.commands.history.deltas import Deltas
from ckptscope.commands.history.saves import OpenSave
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import clip, plural, shape_text, some_of
from ckptscope.core.manifest import RecountKind
from ckptscope.core.shapes import Shape
from ckptscope.layouts.model_files import ADAPTER_CONFIG
from ckptscope.layouts.names import loader_name
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.runs import TRAINER_RECORD

# For each trainer that keeps all in one file, the entries that it resumes from.
_NEEDED_ENTRIES = {
    "Lightning": ("optimizer_states", "lr_schedulers", "loops"),
    "mmengine": ("optimizer", "message_hub", "meta"),
}
_SCHEDULER = re.compile(r"sched", re.I)
_SHARDED_STATE = re.compile(r"global_step\d+/|optimizer_\d+/")  # DeepSpeed's and FSDP's


@dataclass(frozen=True)
class Resumability:
    """Whether training could go on from a save.

    Attributes:
        possible: None where the optimizer's state is in a form that is not checked.
        reasons: Why not, or why it isn't known.
    """

    possible: bool | None
    reasons: list[str]


def resumability(
    save: OpenSave, before: OpenSave | None, deltas: Deltas, findings: Sequence[Finding]
) -> Resumability:
    """Judge a save, given the one before, how its weights differ from that, and its findings."""
    if any(item.is_damage for item in findings):
        return Resumability(False, ["it is damaged"])
    if any(item.code == "non-finite" for item in findings):
        return Resumability(False, ["it has NaN or Inf"])
    if _has_sharded_optimizer(save):
        return Resumability(None, ["its optimizer is sharded, which is not checked"])

    reasons = []
    missing = _missing_files(save) if save.is_folder else _missing_entries(save, before)
    if missing:
        reasons.append(f"it lacks {', '.join(missing)}")
    if misfit := _misfit(save, before, deltas):
        reasons.append(misfit)
    return Resumability(not reasons, reasons)


def _has_sharded_optimizer(save: OpenSave) -> bool:
    if save.optimizers:
        return False
    # A distributed checkpoint files the state under the parameters' names, and not torch's way.
    if save.checkpoint and RecountKind.OPTIMIZER in save.checkpoint.model.trainer_state.values():
        return True
    if not save.is_folder:
        return False
    paths, _ = save.save.place.walk()
    return any(map(_SHARDED_STATE.match, paths))


def _missing_files(save: OpenSave) -> list[str]:
    """Return what transformers' Trainer or accelerate needs in a folder, and doesn't find."""
    weights_name = ""
    if save.save.weights:
        weights_name = save.save.weights.location.name
    # accelerate keeps no record, and is known by this file.
    is_from_accelerate = any(name.startswith("random_states") for name in save.files)

    missing = []
    if not save.optimizers:
        missing.append("optimizer.pt")
    if loader_name(weights_name):  # any other name is a script's own, which may need no more
        if not _scheduler_state(save):
            missing.append("scheduler.pt")
        if not (save.trainer_record or is_from_accelerate):
            missing.append(TRAINER_RECORD)
    if weights_name.startswith("adapter_model") and not _has_adapter_config(save):
        missing.append(ADAPTER_CONFIG)
    return missing


def _has_adapter_config(save: OpenSave) -> bool:
    try:
        return bool(save.companions.json(ADAPTER_CONFIG))
    except DamageError:  # `check` names the damage
        return False


def _scheduler_state(save: OpenSave) -> Mapping[str, Any]:
    for name, file in save.files.items():
        if name.startswith("scheduler") and "last_epoch" in file.contents.metadata:
            return file.contents.metadata
    return {}


def _missing_entries(save: OpenSave, before: OpenSave | None) -> list[str]:
    """Return what a save in one file lacks. A plain one needs a scheduler if the last had one."""
    needed = list(_NEEDED_ENTRIES.get(save.trainer or "", ()))
    if before:
        needed += sorted(filter(_SCHEDULER.search, _top_entries(before)))
    present = _top_entries(save)
    missing = [f"`{entry}`" for entry in dict.fromkeys(needed) if entry not in present]
    if not (save.optimizers or missing):
        missing.append("an optimizer's state")
    if not save.records_step_or_epoch:
        missing.append("a step or an epoch")
    return missing


def _top_entries(save: OpenSave) -> set[str]:
    if save.checkpoint is None:
        return set()
    contents = save.checkpoint.contents
    return set(contents.metadata) | {entry for entry in contents.entries if "." not in entry}


def _misfit(save: OpenSave, before: OpenSave | None, deltas: Deltas) -> str | None:
    """Return the first way in which the optimizer or scheduler doesn't go with the weights."""
    if not (save.checkpoint and save.optimizers):
        return None
    has_state = any(optimizer.slots for optimizer, _ in save.optimizers)
    if _should_have_state(save) and not has_state:
        return "its optimizer's state is empty"
    if unmatched := _unmatched_optimizer_shapes(save, save.checkpoint):
        parameters = f"{plural(unmatched.total(), 'parameter')} that they lack"
        shapes = some_of([shape_text(shape) for shape in unmatched], 2)
        return f"its optimizer doesn't fit the weights: it has state for {parameters} ({shapes})"
    if before and (count := _parameters_that_lost_state(save, before, deltas)):
        return f"its optimizer has no state for {plural(count, 'parameter')} that the run trains"
    if _is_optimizer_from_another_step(save, before):
        return f"its optimizer is from step {save.optimizer_step:,.0f}"

    scheduler = _scheduler_state(save)
    counts_steps = "lr_lambdas" in scheduler and bool(save.trainer_record)
    if counts_steps and scheduler["last_epoch"] not in (save.progress.step, save.optimizer_step):
        return f"its scheduler is from step {clip(str(scheduler['last_epoch']), 20)}"
    return None


def _should_have_state(save: OpenSave) -> bool:
    """Return whether a step has been taken, by Adam or another optimizer with momentum."""
    if not save.progress.step:
        return False
    groups = [group for optimizer, _ in save.optimizers for group in optimizer.groups]
    return any("betas" in group or group.get("momentum") for group in groups)


def _unmatched_optimizer_shapes(save: OpenSave, checkpoint: Checkpoint) -> Counter[Shape]:
    """Count the shapes that the optimizer has state for, and that no parameter has."""
    adapter = checkpoint.model.adapter
    if adapter and adapter.not_applied:  # peft saves no prompt encoder, though it trains one
        return Counter()
    unmatched = _optimizer_shapes(save) - _parameter_shapes(save, checkpoint)
    if any("experts." in name for name in save.weights):
        # transformers trains experts stacked, and saves them apart.
        return Counter({shape: count for shape, count in unmatched.items() if len(shape) != 3})
    return unmatched


def _parameter_shapes(save: OpenSave, checkpoint: Checkpoint) -> Counter[Shape]:
    """Count the shapes of all that may be parameters: a file may hold several networks."""
    state: set[str] = set()
    for optimizer, _ in save.optimizers:
        for slots in optimizer.slots.values():
            state.update(tensor.name for tensor in slots.values())
    stored = [tensor.shape for tensor in checkpoint.contents.tensors if tensor.name not in state]
    return Counter(stored) | Counter(tensor.shape for tensor in save.weights.values())


def _optimizer_shapes(save: OpenSave) -> Counter[Shape]:
    shapes: Counter[Shape] = Counter()
    for optimizer, _ in save.optimizers:
        shapes |= optimizer.shapes
    return shapes


def _parameters_that_lost_state(save: OpenSave, before: OpenSave, deltas: Deltas) -> int:
    """Count the parameters that moved, and that had state in the save before but have none now."""
    moved = Counter(save.weights[name].shape for name, delta in deltas.items() if delta.has_moved)
    had_state = moved & _optimizer_shapes(before)
    return (had_state - _optimizer_shapes(save)).total()


def _is_optimizer_from_another_step(save: OpenSave, before: OpenSave | None) -> bool:
    """Return whether the optimizer is ahead of the save, or has stood still since the last one.

    It may lag a little, since a loss scaler skips some steps.
    """
    counts_optimizer_steps = bool(save.trainer_record) or save.trainer == "Lightning"
    step, counted = save.progress.step, save.optimizer_step
    if not counts_optimizer_steps or step is None or not counted:
        return False
    if counted > step:
        return True
    if before is None or before.progress.step is None or not before.optimizer_step:
        return False
    should_have_advanced = before.optimizer_step <= before.progress.step < step - 1
    return should_have_advanced and counted <= before.optimizer_step
