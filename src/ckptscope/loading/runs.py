"""The saves of a training run. One is a file, or a folder of weights and a trainer's files."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import NamedTuple

from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.formatting import natural_order
from ckptscope.layouts.discovery import TRAINER_STATE, checkpoints_in, main_checkpoints
from ckptscope.layouts.names import UNLISTED, loader_name
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.targets import Targets, all_in, as_list, locate, open_location
from ckptscope.model.training.optimizers import (
    Optimizer,
    optimizers_in,
    parameters_among,
    state_names,
)
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session

TRAINER_RECORD = "trainer_state.json"
_IN_TRAINERS_FOLDER = re.compile(r"(^|/)(trainer_state\.json|checkpoint-\d+/[^/]+)$")
_SAVE = re.compile(r"checkpoint-\d+")


class Save(NamedTuple):
    place: Location
    weights: Location | None  # None where a save stopped before them
    others: list[Location]  # the optimizer's state and the like


def saves_in(targets: Targets, session: Session, failures: list[CkptscopeError]) -> list[Save]:
    """In the natural order of their paths."""
    found: dict[Location, Save] = {}
    for target in as_list(targets):
        try:
            location, entity = locate(target, session)
            saves = (
                _of_file(location, failures)
                if entity is Entity.FILE
                else _in_folder(location, failures)
            )
            found |= {save.place: save for save in saves}
        except CkptscopeError as error:
            failures.append(error)
    return sorted(found.values(), key=lambda save: natural_order(str(save.place)))


def _of_file(file: Location, failures: list[CkptscopeError]) -> list[Save]:
    """A Trainer's weights stand for their folder."""
    is_trainers = (
        loader_name(file.name) and file.listable and file.parent.child(TRAINER_RECORD).exists()
    )
    whole = _in_folder(file.parent, failures) if is_trainers else []
    return [save for save in whole if save.weights == file] or [Save(file, file, [])]


def _in_folder(root: Location, failures: list[CkptscopeError]) -> list[Save]:
    trainers = {
        root.child(name).parent for name in root.walk()[0] if _IN_TRAINERS_FOLDER.search(name)
    }
    by_folder: dict[Location, list[Location]] = {folder: [] for folder in trainers}
    for place in checkpoints_in(root, failures.append) if trainers else all_in(root, failures):
        by_folder.setdefault(place.parent, []).append(place)
    saves = []
    for folder, places in by_folder.items():
        is_root = str(folder).rstrip("/\\") == str(root).rstrip("/\\")
        if _SAVE.fullmatch(folder.parent.name) and folder.parent in trainers and not is_root:
            # Such as DeepSpeed's files, or a sentence-transformers module.
            continue
        states = [place for place in places if TRAINER_STATE.fullmatch(place.name)]
        models = sorted(
            (place for place in places if place not in states),
            key=lambda place: loader_name(place.name) or UNLISTED,
        )
        if models and loader_name(models[0].name):
            saves += [
                Save(folder, models[0], states),
                *_as_series([m for m in models if not loader_name(m.name)], []),
            ]
        elif len(models) == 1 and states:
            saves.append(Save(folder, models[0], states))
        elif models:
            saves += _as_series(models, states)
        elif not is_root or len(by_folder) == 1:  # a run's own folder has a record too
            saves.append(Save(folder, None, states))
    return saves


def _as_series(models: Sequence[Location], states: Sequence[Location]) -> list[Save]:
    """Files of one folder. An optimizer's goes with the weights that have its numbers."""
    families: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for model in models:
        families[re.sub(r"\d+", "*", model.name)].add(_numbers_in(model))
    for (first, numbers), (second, others) in combinations(list(families.items())[:20], 2):
        if numbers == others and len(numbers) > 1:
            message = f"{models[0].parent} holds several series of saves, {first} and {second}"
            raise UsageError(message, "name one of them, with its wildcard")
    beside: dict[tuple[str, ...], list[Location]] = defaultdict(list)
    for state in states:
        beside[_numbers_in(state)].append(state)
    return [
        Save(model, model, beside[_numbers_in(model)] if _numbers_in(model) else [])
        for model in models
    ]


def _numbers_in(place: Location) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", place.name))


def optimizer_state_names(checkpoint: Checkpoint, session: Session) -> dict[str, str]:
    """Names state after its parameter. The weights are in the same file, or in one beside it."""
    optimizers = optimizers_in(checkpoint.contents.tensors, checkpoint.contents.metadata)
    place = checkpoint.companions.checkpoint
    if not (optimizers and place and TRAINER_STATE.fullmatch(place.name)):
        return _named(optimizers, checkpoint)
    with suppress(CkptscopeError):
        beside = [
            item
            for item in main_checkpoints(place.parent, lambda error: None)
            if loader_name(item.name)
        ]
        if len(beside) == 1:
            with open_location(beside[0], {"session": session}) as weights:
                return _named(optimizers, weights)
    return {}


def _named(optimizers: list[Optimizer], weights: Checkpoint) -> dict[str, str]:
    in_order = weights.format.holds_trainer_state and not weights.contents.has_index
    return (
        state_names(optimizers, parameters_among(weights.model.tensors), in_order)
        if optimizers
        else {}
    )
