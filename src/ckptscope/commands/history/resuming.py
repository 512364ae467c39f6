"""Decides whether a trainer could resume from a save: whether all is there, and fits together."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptscope.commands.history.deltas import Deltas, have_moved
from ckptscope.commands.history.saves import OpenSave
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding, Verdict, verdict_of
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
_OPTIMIZER_FILE = re.compile(r"optim|distrib_optim")
_OF_ONE_RANK = re.compile(r"rank_?\d")
_UNKNOWN_FORM = "its optimizer's state is in a form that is not checked"


@dataclass(frozen=True)
class Resumability:
    """Whether training could go on from a save.

    Attributes:
        possible: None where that isn't known, as for an optimizer's state in an unknown form.
        reasons: Why not, or why it isn't known.
    """

    possible: bool | None
    reasons: list[str]


def resumability(
    save: OpenSave,
    before: OpenSave | None,
    deltas: Deltas,
    findings: Sequence[Finding],
    optimizer_first_seen_at: float | None,
) -> Resumability:
    """Judge a save.

    Args:
        save: The save.
        before: The last one whose weights could be trusted.
        deltas: How its weights differ from that one's.
        findings: Its own.
        optimizer_first_seen_at: The step of the first save whose optimizer has the same values.
    """
    if verdict_of(findings) is Verdict.UNVERIFIED:
        return Resumability(None, ["its layout is not known"])
    if any(item.is_damage for item in findings):
        return Resumability(False, ["it is damaged"])
    if any(item.code == "non-finite" for item in findings):
        return Resumability(False, ["it has NaN or Inf"])

    reasons = []
    missing = _missing_files(save, before) if save.is_folder else _missing_entries(save, before)
    if missing:
        reasons.append(f"it lacks {', '.join(missing)}")
    doubt = _doubt(save)
    if not doubt and (misfit := _misfit(save, before, deltas, optimizer_first_seen_at)):
        reasons.append(misfit)
    if doubt and not reasons:
        return Resumability(None, [doubt])
    return Resumability(not reasons, reasons)


def _doubt(save: OpenSave) -> str | None:
    """Return why it isn't known whether a save's optimizer goes with its weights, if it isn't."""
    has_slots = any(optimizer.slots for optimizer, _ in save.optimizers)
    files = (name for name in save.files if _OPTIMIZER_FILE.match(name))
    if any(map(_OF_ONE_RANK.search, files)) or (_has_optimizer(save) and not save.optimizers):
        return _UNKNOWN_FORM
    if _should_have_state(save) and not has_slots:
        if _has_optimizer_tensors(save):
            return _UNKNOWN_FORM
        return "its optimizer's state is empty, as it is after a reset"
    if save.save.is_by_ranks and not save.records_step_or_epoch:
        return "it records no step that is known"
    return None


def _has_optimizer(save: OpenSave) -> bool:
    """Return whether a save has an optimizer's state, in whichever form."""
    has_file = any(map(_OPTIMIZER_FILE.match, save.files))
    return bool(save.optimizers) or has_file or _has_optimizer_tensors(save)


def _has_optimizer_tensors(save: OpenSave) -> bool:
    for name, file in save.files.items():
        if RecountKind.OPTIMIZER in file.model.trainer_state.values():
            return True
        if _OPTIMIZER_FILE.match(name) and file.contents.tensors:
            return True
    return False


def _missing_files(save: OpenSave, before: OpenSave | None) -> list[str]:
    """Return what transformers' Trainer or accelerate needs in a folder, and doesn't find."""
    weights_name = ""
    if save.save.weights:
        weights_name = save.save.weights.location.name
    # accelerate keeps no record, and is known by this file. Any other name is a script's own.
    is_from_accelerate = any(name.startswith("random_states") for name in save.files)
    is_from_trainer = bool(save.trainer_record) or "training_args.bin" in save.files
    is_from_trainer |= loader_name(weights_name) is not None and not is_from_accelerate

    missing = []
    if not _has_optimizer(save):
        has_own_names = save.save.is_by_ranks or "latest" in save.companions.names
        missing.append("an optimizer's state" if has_own_names else "optimizer.pt")
    needs_scheduler = is_from_trainer or (before is not None and _scheduler_state(before))
    if needs_scheduler and not _scheduler_state(save):
        missing.append("scheduler.pt")
    if is_from_trainer and not save.trainer_record:
        missing.append(TRAINER_RECORD)
    if is_from_trainer and _is_from_zero(save) and "latest" not in save.companions.names:
        missing.append("DeepSpeed's file `latest`")
    if weights_name.startswith("adapter_model") and not _has_adapter_config(save):
        missing.append(ADAPTER_CONFIG)
    return missing


def _is_from_zero(save: OpenSave) -> bool:
    layouts = (file.contents.details.get("layout", "") for file in save.files.values())
    return any(layout.startswith("DeepSpeed") for layout in layouts)


def _has_adapter_config(save: OpenSave) -> bool:
    try:
        return bool(save.companions.json(ADAPTER_CONFIG))
    except DamageError:  # `check` names the damage
        return False


def _scheduler_state(save: OpenSave) -> Mapping[str, Any]:
    for name, file in save.files.items():
        if name.startswith("scheduler") and "last_epoch" in file.contents.metadata:
            return file.contents.metadata
    for file in save.files.values():
        of_deepspeed = file.contents.metadata.get("lr_scheduler")
        if isinstance(of_deepspeed, dict):
            return of_deepspeed
    return {}


def _missing_entries(save: OpenSave, before: OpenSave | None) -> list[str]:
    """Return what a save in one file lacks. A plain one needs a scheduler if the last had one."""
    needed: list[str] = []
    if not save.save.is_by_ranks:  # Lightning leaves the optimizer to DeepSpeed or FSDP
        needed += _NEEDED_ENTRIES.get(save.trainer or "", ())
    if before:
        needed += sorted(filter(_SCHEDULER.search, _top_entries(before)))
    present = _top_entries(save)
    missing = [f"`{entry}`" for entry in dict.fromkeys(needed) if entry not in present]
    if not (_has_optimizer(save) or missing):
        missing.append("an optimizer's state")
    may_hold_step = save.save.is_by_ranks or (_has_optimizer(save) and not save.optimizers)
    if not (save.records_step_or_epoch or may_hold_step):
        missing.append("a step or an epoch")
    return missing


def _top_entries(save: OpenSave) -> set[str]:
    if save.checkpoint is None:
        return set()
    contents = save.checkpoint.contents
    return set(contents.metadata) | {entry for entry in contents.entries if "." not in entry}


def _misfit(
    save: OpenSave, before: OpenSave | None, deltas: Deltas, optimizer_first_seen_at: float | None
) -> str | None:
    """Return the first way in which the optimizer or scheduler doesn't go with the weights."""
    if not (save.checkpoint and save.optimizers):
        return None
    if unmatched := _unmatched_optimizer_shapes(save, save.checkpoint):
        parameters = f"{plural(unmatched.total(), 'parameter')} that they lack"
        shapes = some_of([shape_text(shape) for shape in unmatched], 2)
        return f"its optimizer doesn't fit the weights: it has state for {parameters} ({shapes})"
    if before and (count := _parameters_that_lost_state(save, before, deltas)):
        return f"its optimizer has no state for {plural(count, 'parameter')} that the run trains"
    if _is_optimizer_from_another_step(save, deltas, optimizer_first_seen_at):
        return f"its optimizer is from step {save.optimizer_step:,.0f}"

    scheduler = _scheduler_state(save)
    counts_steps = "lr_lambdas" in scheduler and bool(save.trainer_record)
    scheduler_step = scheduler.get("last_epoch")
    if counts_steps and scheduler_step not in (save.progress.step, save.optimizer_step):
        return f"its scheduler is from step {clip(str(scheduler_step), 20)}"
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


def _is_optimizer_from_another_step(
    save: OpenSave, deltas: Deltas, first_seen_at: float | None
) -> bool:
    """Return whether the optimizer is ahead of the save, or is an earlier save's.

    One that only lags was reset, or its loss scaler skipped some steps.
    """
    step, counted = save.progress.step, save.optimizer_step
    counts_optimizer_steps = bool(save.trainer_record) or save.trainer == "Lightning"
    if step is None or not counted or not counts_optimizer_steps:
        return False
    allowed = step
    if _is_from_zero(save):  # whose older releases take a step as they start
        allowed += 1
    if counted > allowed:
        return True
    is_repeated = first_seen_at is not None and first_seen_at < step - 1
    return is_repeated and have_moved(deltas) is not False
