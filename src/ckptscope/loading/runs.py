"""Finds the saves of a training run: files, or folders of weights and a trainer's files."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from posixpath import basename

from ckptscope.core.errors import CkptscopeError, UsageError
from ckptscope.core.formatting import natural_order
from ckptscope.layouts.discovery import checkpoints_in, main_checkpoints
from ckptscope.layouts.files import read_headers
from ckptscope.layouts.layout import Composite
from ckptscope.layouts.names import (
    DIFFUSERS_WEIGHTS,
    PIPELINE_INDEX,
    TRAINER_STATE,
    is_named_as_graph,
    loader_name,
    loading_order,
)
from ckptscope.layouts.registry import find_composite, place_of
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_candidate
from ckptscope.loading.targets import (
    Candidate,
    Targets,
    as_list,
    locate,
    no_checkpoint_in,
    ranks_named_by,
)
from ckptscope.model.training.optimizers import (
    Optimizer,
    optimizers_in,
    parameters_among,
    state_names,
)
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session

TRAINER_RECORD = "trainer_state.json"
_IN_TRAINERS_FOLDER = re.compile(r"(^|/)(trainer_state\.json|checkpoint-\d+/[^/]+)$")
# What accelerate calls the folders of DeepSpeed and FSDP, and FSDP's copy of the weights.
_PART_OF_SAVE = re.compile(r"(pytorch_model(_fsdp)?|optimizer)(_\d+)?|pytorch_model_fsdp\.bin")
_SAVE = re.compile(r"checkpoint-\d+")
_MOST_SERIES_COMPARED = 20

Places = Mapping[Location, Location]  # by each checkpoint's file, the path that it goes by


@dataclass(frozen=True)
class Save:
    """What a trainer wrote at one step.

    Attributes:
        place: Its file or its folder.
        weights: The model; None where the save stopped before that.
        others: The optimizer's state and the like.
        is_folder: Whether it is a folder of files, and not one checkpoint that holds everything.
        is_by_ranks: Whether its weights are in the files of a distributed trainer.
    """

    place: Location
    weights: Candidate | None
    others: list[Location]
    is_folder: bool = True
    is_by_ranks: bool = False


def saves_in(targets: Targets, session: Session, failures: list[CkptscopeError]) -> list[Save]:
    """Return the saves under the targets, in the natural order of their paths.

    What can't be found or read is added to `failures`, and doesn't stop the rest.
    """
    found: dict[Location, Save] = {}
    for target in as_list(targets):
        try:
            location, kind = locate(target, session)
            if kind is PathKind.FILE:
                saves = [_save_of_file(location, failures)]
            else:
                saves = saves_under(location, failures)
        except CkptscopeError as error:
            failures.append(error)
            continue
        found |= {save.place: save for save in saves}
    return sorted(found.values(), key=lambda save: natural_order(str(save.place)))


def optimizer_state_names(checkpoint: Checkpoint, session: Session) -> dict[str, str]:
    """Return, for each tensor of optimizer state, a name after its parameter's.

    The weights that give those names are in the same file, or in one beside it.
    """
    optimizers = optimizers_in(checkpoint.contents.tensors, checkpoint.contents.metadata)
    if not optimizers:
        return {}
    file = checkpoint.companions.checkpoint
    if file is None or not TRAINER_STATE.fullmatch(file.name):
        return _name_state(optimizers, checkpoint)
    try:
        main = main_checkpoints(file.parent, lambda error: None)
        models = [location for location in main if loader_name(location.name)]
        if len(models) != 1:
            return {}
        with open_candidate(Candidate(models[0]), {"session": session}) as weights:
            return _name_state(optimizers, weights)
    except CkptscopeError:
        return {}


def _name_state(optimizers: list[Optimizer], weights: Checkpoint) -> dict[str, str]:
    # Only a single file of torch's keeps the parameters in the order that the optimizer counts.
    in_order = weights.format.holds_trainer_state and not weights.contents.has_index
    return state_names(optimizers, parameters_among(weights.model.tensors), in_order)


def _save_of_file(file: Location, failures: list[CkptscopeError]) -> Save:
    """Return the save that a file is. A Trainer's weights stand for their whole folder."""
    if ranks := ranks_named_by(file):
        return Save(file, ranks, [], is_folder=False, is_by_ranks=True)
    may_be_trainers = loader_name(file.name) is not None and file.listable
    if may_be_trainers and file.parent.child(TRAINER_RECORD).exists():
        for save in saves_under(file.parent, failures):
            if save.weights and save.weights.location == file:
                return save
    return Save(file, Candidate(file), [], is_folder=False)


def saves_under(root: Location, failures: list[CkptscopeError]) -> list[Save]:
    """Return the saves in a folder and below it, and add what can't be read to `failures`."""
    names, _ = root.walk()
    trainers = {root.child(name).parent for name in names if _IN_TRAINERS_FOLDER.search(name)}
    files = checkpoints_in(root, failures.append)
    if not files and not trainers:
        raise no_checkpoint_in(root)
    composites = _composite_saves(root, names, files)
    component_folders: set[Location] = set()
    for composite in composites.values():
        component_folders |= _component_folders(composite, files)
    by_folder: dict[Location, list[Location]] = {folder: [] for folder in (*trainers, *composites)}
    places = {file: place_of(file) for file in files}
    for file in files:
        if file.parent in composites or file.parent not in component_folders:
            by_folder.setdefault(_folder_of_save(file, places[file], trainers), []).append(file)

    saves = []
    without_weights = []
    for folder, own_files in by_folder.items():
        is_root = str(folder).rstrip("/\\") == str(root).rstrip("/\\")
        is_inside_save = folder.parent in trainers and _SAVE.fullmatch(folder.parent.name)
        if is_inside_save and not is_root:
            continue  # such as a sentence-transformers module
        states = [file for file in own_files if TRAINER_STATE.fullmatch(places[file].name)]
        models = {file: places[file] for file in own_files if file not in states}
        if folder in composites:
            saves += _saves_with_components(composites[folder], models, states)
        elif models:
            saves += _saves_in_folder(folder, models, states, folder in trainers)
        elif not is_root or len(by_folder) == 1:  # a run's own folder has a record too
            without_weights.append(Save(folder, None, states))

    # verl keeps a step's data loader above its models' folders.
    enclosing = {save.place.parent for save in saves if save.is_by_ranks} - trainers
    nested = [save.place for save in saves if save.is_by_ranks and save.place.parent != root]
    _refuse_several_series(nested, depth=2)
    return saves + [save for save in without_weights if save.place not in enclosing]


def _folder_of_save(file: Location, place: Location, trainers: Collection[Location]) -> Location:
    """Return the folder of a checkpoint's save, given its file and the path that it goes by."""
    if file.parent.name.startswith("mp_rank_"):  # Megatron's, with its optimizer's state too
        return file.parent.parent
    if file.parent.name == "variables":  # a SavedModel's
        return file.parent.parent
    is_own_folder = place == file.parent
    if is_own_folder and (
        _PART_OF_SAVE.fullmatch(place.name) or _is_in_trainers_save(place, trainers)
    ):
        return place.parent
    return file.parent


def _is_in_trainers_save(folder: Location, trainers: Collection[Location]) -> bool:
    """Return whether a folder is inside one of Trainer's saves, and not a sibling of them."""
    has_saves = any(other.parent == folder.parent for other in trainers)
    return folder.parent in trainers and not has_saves


def _composite_saves(
    root: Location, names: Sequence[str], files: Sequence[Location]
) -> dict[Location, Composite]:
    """Return each folder that is one save of a model with several components.

    A pipeline's index shows that, as do a name like `checkpoint-500` and graphs of several kinds.
    In any other folder, several checkpoints may well be the saves of one model.
    """
    pipelines = [root.child(name).parent for name in names if basename(name) == PIPELINE_INDEX]
    by_save: dict[Location, list[Location]] = {folder: [] for folder in pipelines}
    for file in files:
        for folder in (file.parent, file.parent.parent):
            if _SAVE.fullmatch(folder.name) and not TRAINER_STATE.fullmatch(file.name):
                by_save.setdefault(folder, []).append(file)
    for folder, graphs in _graphs_by_folder(files).items():
        if folder not in by_save and _are_of_several_kinds(graphs):
            by_save[folder] = graphs

    composites = {}
    for folder, models in by_save.items():
        composite = find_composite(folder, models) or _trained_components(folder, models)
        if composite:
            composites[folder] = composite
    return composites


def _graphs_by_folder(files: Sequence[Location]) -> dict[Location, list[Location]]:
    by_folder = defaultdict(list)
    for file in files:
        if is_named_as_graph(file.name):
            by_folder[file.parent].append(file)
    return by_folder


def _are_of_several_kinds(graphs: Sequence[Location]) -> bool:
    """Return whether graphs take or give different values, as an encoder and a decoder do."""
    if len(graphs) < 2:
        return False
    ports = []
    for graph in graphs:
        contents = read_headers(graph)
        if not contents.partial:  # a graph that is cut has lost them
            ports.append((contents.details.get("inputs"), contents.details.get("outputs")))
    return any(own != ports[0] for own in ports)


def _component_folders(composite: Composite, files: Sequence[Location]) -> set[Location]:
    if not composite.faults:
        return {file.parent for file in composite.components.values()}
    # With no index to go by, every subfolder but another save is taken for a component's.
    subfolders = {file.parent for file in files if file.parent.parent == composite.folder}
    return {folder for folder in subfolders if not _SAVE.fullmatch(folder.name)}


def _trained_components(folder: Location, models: Sequence[Location]) -> Composite | None:
    """Return what diffusers' training scripts save: some components' folders, with no index."""
    components: dict[str, Location] = {}
    for file in sorted(models, key=loading_order):
        if file.parent == folder:
            return None
        if loader_name(file.name):
            components.setdefault(file.parent.name, file)
    if not any(file.name.startswith(DIFFUSERS_WEIGHTS) for file in components.values()):
        return None
    return Composite(folder, components, is_pipeline=True)


def _saves_with_components(
    composite: Composite, models: Places, states: list[Location]
) -> list[Save]:
    """Return a composite as one save, and each other model in its folder as one."""
    whole = Save(composite.folder, Candidate(composite.folder, composite=composite), states)
    components = composite.components.values()
    others = {file: place for file, place in models.items() if file not in components}
    return [whole, *_as_series(others, [])]


def _saves_in_folder(
    folder: Location, models: Places, states: list[Location], is_trainers: bool
) -> list[Save]:
    """Return a folder as one save, or each of its models as one."""
    first = min(models, key=loading_order)
    weights = Candidate(first, was_discovered=True)
    if loader_name(first.name):
        others = {file: place for file, place in models.items() if not loader_name(file.name)}
        # A distributed trainer resumes from its own copy of the weights.
        copies = [file for file, place in others.items() if _is_trainers_copy(file, place)]
        series = {file: place for file, place in others.items() if file not in copies}
        return [Save(folder, weights, [*states, *copies]), *_as_series(series, [])]

    is_by_ranks = _is_by_ranks(first, models[first])
    if len(models) == 1 and (states or is_by_ranks):
        is_standalone = models[first] in (folder, first) and not (states or is_trainers)
        return [Save(folder, weights, states, is_folder=not is_standalone, is_by_ranks=is_by_ranks)]
    return _as_series(models, states)


def _is_by_ranks(file: Location, place: Location) -> bool:
    return place != file or file.name.endswith((".metadata", ".distcp"))


def _is_trainers_copy(file: Location, place: Location) -> bool:
    return _is_by_ranks(file, place) or _PART_OF_SAVE.fullmatch(file.name) is not None


def _as_series(models: Places, states: Sequence[Location]) -> list[Save]:
    """Return a save for each model of one folder, with the states that have its numbers."""
    _refuse_several_series(list(models.values()))
    states_by_numbers: dict[tuple[str, ...], list[Location]] = defaultdict(list)
    for state in states:
        numbers = _numbers_in(place_of(state).name)
        if numbers:
            states_by_numbers[numbers].append(state)
    return [
        Save(
            place,
            Candidate(file, was_discovered=True),
            states_by_numbers[_numbers_in(place.name)],
            is_folder=False,
            is_by_ranks=_is_by_ranks(file, place),
        )
        for file, place in models.items()
    ]


def _refuse_several_series(places: Sequence[Location], depth: int = 1) -> None:
    """Raise UsageError where two kinds of name have the same numbers, as `G_*` and `D_*` do.

    With a `depth` of 2, a name includes its folder's, as in `global_step_*/actor`.
    """
    steps: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for place in places:
        name = place.name if depth == 1 else f"{place.parent.name}/{place.name}"
        steps[re.sub(r"\d+", "*", name)].add(_numbers_in(name))
    patterns = list(steps)[:_MOST_SERIES_COMPARED]
    for first, second in combinations(patterns, 2):
        if steps[first] == steps[second] and len(steps[first]) > 1:
            folder = places[0].parent if depth == 1 else places[0].parent.parent
            message = f"{folder} holds several series of saves, {first} and {second}"
            raise UsageError(message, "name one of them, with its wildcard")


def _numbers_in(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d+", name))
