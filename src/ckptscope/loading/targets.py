"""Resolves a target, which is what a user names, to the checkpoints that it may mean."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from ckptscope.core.errors import (
    AccessError,
    CkptscopeError,
    EmptyFolderError,
    NotFoundError,
    UsageError,
)
from ckptscope.core.findings import CODES
from ckptscope.core.formatting import natural_order, some_of
from ckptscope.formats.tensorflow import INDEX as TENSORFLOW_INDEX
from ckptscope.layouts.layout import Composite
from ckptscope.layouts.names import PIPELINE_INDEX, loader_name
from ckptscope.layouts.registry import find_composite, place_of
from ckptscope.loading.options import Options, session_of
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target, is_url

Targets = Target | Sequence[Target]
StateDict = Mapping[str, Any]  # names to arrays or torch tensors

_REPOSITORY_NAME = r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?"
_MOST_NAMED = 20


class Scope(Enum):
    """Which of a folder's checkpoints a command wants."""

    MODEL = auto()  # the one model that it is: its components together, or else its main checkpoint
    MAIN = auto()  # its main checkpoint, or each of several that rank equally
    ALL = auto()  # every checkpoint under it


class Candidate(NamedTuple):
    """A checkpoint that is yet to be opened.

    Attributes:
        location: One of its files, or the folder of its components.
        was_discovered: Whether a folder's search gave it, so that no other file stands for it.
        composite: Its components, if it has any.
        component: Its name in a larger model, with which a state key or a glob may start.
    """

    location: Location
    was_discovered: bool = False
    composite: Composite | None = None
    component: str = ""

    @property
    def components(self) -> "dict[str, Candidate]":
        """Each of its components, by name."""
        files = self.composite.components if self.composite else {}
        return {
            name: Candidate(file, was_discovered=True, component=name)
            for name, file in files.items()
        }

    def narrowed(self, state_key: str | None) -> "Candidate":
        """Return the component that a state key names or is inside; or else the whole."""
        if self.composite and state_key and (name := self.composite.component_of(state_key)):
            return self.components[name]
        return self


def resolve(
    target: Target,
    options: Options,
    scope: Scope,
    on_unreadable: Callable[[AccessError], None] | None = None,
) -> list[Candidate]:
    """Return the checkpoints that a target means. There is at least one.

    Args:
        target: A file, a folder or a URL.
        options: A `state_key` that names a component gives that one alone. The session is told
            which checkpoint of a folder was taken.
        scope: Which of a folder's checkpoints are wanted. MODEL gives exactly one.
        on_unreadable: Called for each subfolder that is skipped. By default the session is told.

    Raises:
        NotFoundError: There is no such target; or, as EmptyFolderError, it holds no checkpoint.
        UsageError: One model is wanted, and the folder holds several.
    """
    session = session_of(options)
    location, kind = locate(target, session)
    if kind is PathKind.FILE:
        _refuse_pipeline_index(location)
        return [ranks_named_by(location) or Candidate(location)]

    def notify(error: AccessError) -> None:
        session.notify(error.message)

    candidates = _candidates_in(location, options, scope, on_unreadable or notify)
    if scope is not Scope.ALL and len(candidates) == 1:
        _mention_choice(location, candidates[0], session)
    return candidates


def locate(target: Target, session: Session) -> tuple[Location, PathKind]:
    """Return where a target is, and whether it is a file or a folder.

    Raises:
        NotFoundError: There is nothing there.
    """
    location = session.locate(target)
    try:
        return location, location.kind()
    except NotFoundError as error:
        if ranks_named_by(location):
            return location, PathKind.FILE
        index = location.parent.child(location.name + TENSORFLOW_INDEX)
        if location.listable and index.exists():  # TensorFlow names a checkpoint by this prefix
            return index, PathKind.FILE
        path = os.fspath(target)
        owner, _, _ = path.partition("/")
        if re.fullmatch(_REPOSITORY_NAME, path) and not os.path.exists(owner):
            hint = f"for a repository on the Hugging Face hub, write hf://{path}"
            raise NotFoundError(error.message, hint) from None
        raise


def as_list(targets: Targets) -> list[Target]:
    """Return the targets with wildcards expanded, which Windows' shells leave to the program."""
    if isinstance(targets, str | os.PathLike):
        targets = [targets]
    listed = list(targets) or ["."]
    return [match for target in listed for match in _expand_wildcards(target)]


def folders_among(targets: Targets, session: Session) -> Iterator[Location]:
    """Yield the targets that are folders, and can be listed."""
    for target in as_list(targets):
        try:
            location, kind = locate(target, session)
        except CkptscopeError:
            continue  # opening it has said so
        if kind is PathKind.FOLDER and location.listable:
            yield location


def no_checkpoint_in(folder: Location) -> EmptyFolderError:
    """Return the error for a folder with no checkpoint, which names any format that isn't read."""
    from ckptscope.formats.lookalikes import known_by_path

    names, _ = folder.walk()
    if unread := known_by_path([f"{folder.name}/{name}" for name in names]):
        remedy = unread.remedy or CODES["unknown-format"].remedy
        return EmptyFolderError(f"{folder} holds {unread.what}", remedy)
    hint = "name a checkpoint file, or a folder that has one"
    return EmptyFolderError(f"{folder} holds no checkpoint", hint)


def mention_unmatched(by_checkpoint: Sequence[Sequence[str]], session: Session) -> None:
    """Tell the user which globs match nothing at all, given those that fail in each checkpoint."""
    if not by_checkpoint:
        return
    for glob in by_checkpoint[0]:
        if all(glob in globs for globs in by_checkpoint):
            session.notify(f"{glob} matches no tensor; a glob must match a whole name")


def ranks_named_by(pattern: Location) -> Candidate | None:
    """Return the save that a name with `*` for each rank's number stands for, if it is one."""
    if "*" not in pattern.name or not pattern.parent.listable:
        return None
    from ckptscope.layouts.discovery import checkpoints_in

    with suppress(AccessError):
        for file in checkpoints_in(pattern.parent, lambda error: None):
            if place_of(file) == pattern:
                return Candidate(file, was_discovered=True)
    return None


def _refuse_pipeline_index(file: Location) -> None:
    if file.name == PIPELINE_INDEX:
        raise UsageError(f"{file} is only the index of a pipeline", "name its folder")


def _candidates_in(
    folder: Location, options: Options, scope: Scope, on_unreadable: Callable[[AccessError], None]
) -> list[Candidate]:
    from ckptscope.layouts.discovery import checkpoints_in, main_checkpoints

    search = checkpoints_in if scope is Scope.ALL else main_checkpoints
    files = search(folder, on_unreadable)

    # A command that takes each file by itself needs the components only for their names.
    may_name_component = any(map(options.get, ("state_key", "include", "exclude")))
    composite = None
    if scope is Scope.MODEL or may_name_component:
        main = files
        if scope is Scope.ALL:
            main = main_checkpoints(folder, lambda error: None)  # each was reported above
        composite = find_composite(folder, main)
    if composite:
        return _candidates_of_composite(composite, files, options.get("state_key"), scope)

    if not files:
        raise no_checkpoint_in(folder)
    if scope is Scope.MODEL:
        files = [_only_model(files)]
    return [Candidate(file, was_discovered=True) for file in files]


def _candidates_of_composite(
    composite: Composite, files: Sequence[Location], state_key: str | None, scope: Scope
) -> list[Candidate]:
    wanted = Candidate(composite.folder, composite=composite).narrowed(state_key)
    if scope is Scope.MODEL or wanted.component or not files:
        return [wanted]
    return [
        Candidate(file, was_discovered=True, component=composite.component_in(file) or "")
        for file in files
    ]


def _only_model(files: Sequence[Location]) -> Location:
    """Return the one of a folder's main checkpoints that is not a variant, such as `fp16`."""
    plain = [file for file in files if not _variant_of(file)]
    families = {(file.parent, file.name.partition(".")[0]) for file in files}
    is_beside_variants = len(plain) == 1 and len(families) == 1
    if is_beside_variants:
        return plain[0]
    if len(files) == 1:
        return files[0]
    names = some_of([str(place_of(file)) for file in files], _MOST_NAMED)
    raise UsageError(f"the folder holds several checkpoints: {names}", "name one of them")


def _variant_of(file: Location) -> str:
    name = loader_name(file.name)
    return name.variant if name else ""


def _mention_choice(folder: Location, candidate: Candidate, session: Session) -> None:
    """Tell the user which of a folder's checkpoints or components were chosen."""
    from ckptscope.layouts.discovery import has_several_checkpoints

    composite = candidate.composite
    if composite is None:
        if session.mentions_choice and has_several_checkpoints(folder):
            session.notify(f"using {place_of(candidate.location)}")
        return
    labels = []
    for name, file in composite.components.items():
        variant = _variant_of(file)
        labels.append(f"{name} ({variant})" if variant else name)
    if labels:
        names = some_of(labels, _MOST_NAMED)
        session.notify(f"using the components of {composite.folder} as one model: {names}")


def _expand_wildcards(target: Target) -> Sequence[Target]:
    path = os.fspath(target)
    has_wildcard = "*" in path or "?" in path
    if not has_wildcard or is_url(path) or os.path.lexists(path):
        return [target]
    import glob

    # A name with `*` for each rank's number is one save, in whichever folders it matches.
    folder, name = os.path.split(path)
    patterns = [os.path.join(own, name) for own in glob.glob(folder) or [folder]]
    matches = [pattern for pattern in patterns if ranks_named_by(LocalPath(pattern))]
    return sorted(matches or glob.glob(path), key=natural_order) or [target]
