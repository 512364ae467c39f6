"""Resolves a target, which is what a user names, to the checkpoints that it may mean."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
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
from ckptscope.layouts.layout import Composite
from ckptscope.layouts.registry import find_composite
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target, is_url

Targets = Target | Sequence[Target]
StateDict = Mapping[str, Any]  # names to arrays or torch tensors

_REPOSITORY_NAME = r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?"
_MOST_NAMED = 20


class Scope(Enum):
    """Which of a folder's checkpoints a command wants."""

    MODEL = auto()  # the one model that it is: its components together, or else its main checkpoint
    MAIN = auto()  # its main checkpoint, or each of several with equal claims
    ALL = auto()  # every checkpoint under it


class Candidate(NamedTuple):
    """A checkpoint that is yet to be opened.

    Attributes:
        location: One of its files, or the folder of its components.
        was_discovered: Whether a folder's search gave it, so that no other file stands for it.
        composite: Its components, if it has any.
    """

    location: Location
    was_discovered: bool = False
    composite: Composite | None = None


def resolve(
    target: Target,
    session: Session,
    scope: Scope,
    on_unreadable: Callable[[AccessError], None] | None = None,
) -> list[Candidate]:
    """Return the checkpoints that a target means. There is at least one.

    Args:
        target: A file, a folder or a URL.
        session: Is told which checkpoint of a folder was taken.
        scope: Which of a folder's checkpoints are wanted. MODEL gives exactly one.
        on_unreadable: Is told of each subfolder that is passed over, in place of the session.

    Raises:
        NotFoundError: There is no such target; or, as EmptyFolderError, it holds no checkpoint.
        UsageError: One model is wanted, and the folder holds several.
    """
    location, kind = locate(target, session)
    if kind is PathKind.FILE:
        return [Candidate(location)]
    from ckptscope.layouts.discovery import checkpoints_in, main_checkpoints

    def notify(error: AccessError) -> None:
        session.notify(error.message)

    search = checkpoints_in if scope is Scope.ALL else main_checkpoints
    found = search(location, on_unreadable or notify)
    if scope is Scope.MODEL:
        composite = find_composite(location, found)
        if composite:
            _mention_components(composite, session)
            return [Candidate(location, composite=composite)]
        if len(found) > 1:
            raise _several(found)
    if not found:
        raise no_checkpoint_in(location)
    if scope is not Scope.ALL and len(found) == 1:
        session.notify(f"using {found[0]}")
    return [Candidate(file, was_discovered=True) for file in found]


def locate(target: Target, session: Session) -> tuple[Location, PathKind]:
    """Return where a target is, and whether it is a file or a folder.

    Raises:
        NotFoundError: There is nothing there.
    """
    location = session.locate(target)
    try:
        return location, location.kind()
    except NotFoundError as error:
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
    unread_format = known_by_path([f"{folder.name}/{name}" for name in names])
    if unread_format:
        return EmptyFolderError(f"{folder} holds {unread_format}", CODES["unknown-format"][1])
    hint = "name a checkpoint file, or a folder that has one"
    return EmptyFolderError(f"{folder} holds no checkpoint", hint)


def mention_unmatched(by_checkpoint: Sequence[Sequence[str]], session: Session) -> None:
    """Tell the user which globs match nothing at all, given those that fail in each checkpoint."""
    if not by_checkpoint:
        return
    for glob in by_checkpoint[0]:
        if all(glob in globs for globs in by_checkpoint):
            session.notify(f"{glob} matches no tensor; a glob must match a whole name")


def _several(equals: Sequence[Location]) -> UsageError:
    """Return the error for a folder whose checkpoints have equal claims, and are not one model."""
    names = some_of([str(location) for location in equals], _MOST_NAMED)
    return UsageError(f"the folder holds several checkpoints: {names}", "name one of them")


def _mention_components(composite: Composite, session: Session) -> None:
    if composite.components:
        names = some_of(list(composite.components), _MOST_NAMED)
        session.notify(f"using the components of {composite.folder} as one model: {names}")


def _expand_wildcards(target: Target) -> Sequence[Target]:
    path = os.fspath(target)
    has_wildcard = "*" in path or "?" in path
    if not has_wildcard or is_url(path) or os.path.lexists(path):
        return [target]
    import glob

    return sorted(glob.glob(path), key=natural_order) or [target]
