"""The saves of a training run. One is a file, or a folder of weights and a trainer's files."""

import posixpath
from contextlib import suppress
from typing import NamedTuple

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.discovery import TRAINER_STATE, checkpoints_in, main_checkpoints
from ckptscope.loading.names import UNLISTED, loader_name
from ckptscope.loading.targets import Targets, all_in, as_list, locate, open_location
from ckptscope.model.errors import CkptscopeError
from ckptscope.model.words import natural_order
from ckptscope.semantics.optimizers import Optimizer, optimizers_in, parameters_among, state_names
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session

TRAINER_RECORD = "trainer_state.json"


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
                [Save(location, location, [])]
                if entity is Entity.FILE
                else _in_folder(location, failures)
            )
            found |= {save.place: save for save in saves}
        except CkptscopeError as error:
            failures.append(error)
    return sorted(found.values(), key=lambda save: natural_order(str(save.place)))


def _in_folder(root: Location, failures: list[CkptscopeError]) -> list[Save]:
    records = [name for name in root.walk()[0] if posixpath.basename(name) == TRAINER_RECORD]
    by_folder: dict[str, list[Location]] = {str(root.child(name).parent): [] for name in records}
    for place in checkpoints_in(root, failures.append) if records else all_in(root, failures):
        by_folder.setdefault(str(place.parent), []).append(place)
    saves, folders = [], {str(root.child(name).parent): root.child(name).parent for name in records}
    for path, places in by_folder.items():
        if (
            places
            and path not in folders
            and str(places[0].parent.parent) in folders.keys() - {str(root)}
        ):
            continue  # DeepSpeed's or FSDP's own files, inside a save
        states = [place for place in places if TRAINER_STATE.fullmatch(place.name)]
        models = sorted(
            (place for place in places if place not in states),
            key=lambda place: loader_name(place.name) or UNLISTED,
        )
        is_one_save = bool(models and loader_name(models[0].name)) or (
            len(models) <= 1 and bool(states or path in folders)
        )
        if not is_one_save:
            saves += [Save(place, place, []) for place in models]
        elif (
            models or path != str(root) or len(by_folder) == 1
        ):  # a run's own folder has a record too
            saves.append(
                Save(folders.get(path) or places[0].parent, next(iter(models), None), states)
            )
            saves += [Save(place, place, []) for place in models[1:] if not loader_name(place.name)]
    return saves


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
        state_names(optimizers, parameters_among(weights.model_tensors), in_order)
        if optimizers
        else {}
    )
