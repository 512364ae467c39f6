"""From what a user names to an open checkpoint."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Unpack

from ckptscope.formats.contents import Contents
from ckptscope.loading import shards
from ckptscope.loading.architecture import config_beside
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.files import OpenFiles, names_beside, stem_and_extension
from ckptscope.loading.options import Options, globs_of, session_of
from ckptscope.model.errors import CkptscopeError, EmptyFolderError, NotFoundError, UsageError
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import did_you_mean, some_of
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target

Targets = Target | Sequence[Target]

_CONFIG_EXTENSIONS = (".json", ".py", ".yml", ".yaml")


def open(target: Target = ".", **options: Unpack[Options]) -> Checkpoint:
    """Opens a file, a shard index, a config, a URL, or a folder's main checkpoint.

    Damage is listed in the manifest's findings, and raises DamageError only when nothing is left.
    """
    checkpoint = open_main(target, options)
    if checkpoint.manifest.unreadable:
        with checkpoint:
            checkpoint.refuse_damage()
    return checkpoint


def read_manifest(target: Target = ".", **options: Unpack[Options]) -> Manifest:
    """The manifest of `open(target)`, as plain data. No file stays open."""
    with open(target, **options) as checkpoint:
        return checkpoint.manifest


def open_main(target: Target, options: Options) -> Checkpoint:
    """Never raises for damage. A selection that leaves nothing is a mistake."""
    first, *equals = main_locations(target, session_of(options))
    if equals:
        raise several([first, *equals])
    checkpoint = open_location(first, options)
    include = globs_of(options.get("include"))
    if not checkpoint.manifest.tensors and checkpoint.contents.tensors:
        checkpoint.close()
        labels = (tensor.label for tensor in checkpoint.contents.tensors)
        hint = did_you_mean(include[0].strip("*."), labels) if include else "loosen --exclude"
        raise UsageError(
            f"no tensor of {first} is selected", f"a glob must match a whole name; {hint}"
        )
    return checkpoint


def several(equals: Sequence[Location]) -> UsageError:
    names = some_of([str(location) for location in equals], 20)
    return UsageError(f"the folder holds several checkpoints: {names}", "name one of them")


def main_locations(target: Target, session: Session) -> list[Location]:
    location, entity = locate(target, session)
    if entity is Entity.FILE:
        return [location]
    from ckptscope.loading.discovery import main_checkpoints

    found = main_checkpoints(location) or _none_in(location)
    if len(found) == 1:
        session.notify(f"using {found[0]}")
    return found


def open_each(
    targets: Targets, options: Options, failures: list[CkptscopeError]
) -> Iterator[Checkpoint]:
    """Every checkpoint under the targets, each closed before the next. Failures don't stop it."""
    seen: set[str] = set()
    for target in as_list(targets):
        try:
            location, entity = locate(target, session_of(options))
            found = [location] if entity is Entity.FILE else _all_in(location)
        except CkptscopeError as error:
            failures.append(error)
            continue
        for place in found:
            if str(place) in seen:  # a shard of a checkpoint that came earlier
                continue
            try:
                checkpoint = open_location(place, options, alone=entity is Entity.FOLDER)
            except CkptscopeError as error:
                failures.append(error)
                continue
            with checkpoint:
                seen.update(file.path for file in checkpoint.manifest.files)
                yield checkpoint


def as_list(targets: Targets) -> list[Target]:
    return [targets] if isinstance(targets, str | os.PathLike) else list(targets) or ["."]


def locate(target: Target, session: Session) -> tuple[Location, Entity]:
    location = session.locate(target)
    try:
        return location, location.entity()
    except NotFoundError as error:
        path = os.fspath(target)
        is_repo_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", path)
        if is_repo_name and not os.path.exists(path.partition("/")[0]):
            hint = f"for a repository on the Hugging Face hub, write hf://{path}"
            raise NotFoundError(error.message, hint) from None
        raise


def open_location(location: Location, options: Options, alone: bool = False) -> Checkpoint:
    """`alone` says that no index lists this file, which saves looking for one."""
    files = OpenFiles()
    try:
        contents = _read(location, files, options.get("trust_config", False), alone)
        wants_config = contents.tensors and contents.format != "gguf"
        return Checkpoint(contents, config_beside(location) if wants_config else {}, files, options)
    except BaseException:
        files.close()
        raise


def _read(location: Location, files: OpenFiles, trust_config: bool, alone: bool) -> Contents:
    name = location.name
    if name.endswith(".index.json") or shards.INDEX_NAME.fullmatch(name):
        return shards.read_indexed(location, files)
    if stem_and_extension(name)[1] in _CONFIG_EXTENSIONS:
        from ckptscope.loading.configs import read_config

        return read_config(location, trust_config) or files.read(location)
    if name.endswith(".distcp"):
        return _read_distributed(location, files)
    if not alone and (index := shards.index_of(location)):
        return shards.read_indexed(index, files)
    if numbered := shards.NUMBERED.fullmatch(name):
        return shards.read_numbered(location, numbered, files)
    contents = files.read(location)
    shards.report_lone_split(contents)
    return contents


def _read_distributed(part: Location, files: OpenFiles) -> Contents:
    names = sorted(name for name in names_beside(part) if name.endswith(".metadata")) or [
        ".metadata"
    ]
    try:
        return files.read(part.beside(names[0]))
    except NotFoundError:
        contents = Contents(str(part))
        contents.format, contents.partial = "pytorch", True
        message = f"{part} is part of a distributed checkpoint whose .metadata file is missing"
        contents.report("missing-file", message, "copy it too; `cp *` leaves hidden files behind")
        return contents


def _all_in(folder: Location) -> list[Location]:
    from ckptscope.loading.discovery import checkpoints_in

    return checkpoints_in(folder) or _none_in(folder)


def _none_in(folder: Location) -> list[Location]:
    raise EmptyFolderError(
        f"{folder} holds no checkpoint", "name a checkpoint file, or a folder that has one"
    )
