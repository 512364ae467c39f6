"""From what a user names to an open checkpoint."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Unpack

from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import CkptscopeError, EmptyFolderError, NotFoundError, UsageError
from ckptscope.core.findings import CODES, Finding
from ckptscope.core.formatting import did_you_mean, natural_order, plural, some_of
from ckptscope.core.manifest import Manifest
from ckptscope.formats.contents import Contents
from ckptscope.formats.registry import claimed_by_name
from ckptscope.layouts import shards
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.files import OpenFiles, names_beside, stem_and_extension
from ckptscope.layouts.pipelines import Pipeline, pipeline_at
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Loading, Options, globs_of, loading, session_of
from ckptscope.model.quantization.floats import how_to_decode
from ckptscope.model.quantization.records import Quantized
from ckptscope.sources.location import Entity, Location
from ckptscope.sources.session import Session, Target, is_url

Targets = Target | Sequence[Target]
StateDict = Mapping[str, Any]  # names to arrays or torch tensors
_CONFIG_EXTENSIONS = (".json", ".py", ".yml", ".yaml")


@checked_arguments
def open(target: Target = ".", **options: Unpack[Options]) -> Checkpoint:
    """Opens a file, a shard index, a config, a URL, or a folder's main checkpoint.

    Damage is listed in the manifest's findings, and raises DamageError only when nothing is left.
    """
    # The config says how to decode quantized weights, should they be asked for.
    return _open_readable(target, loading(options, seek_companions=True))


@checked_arguments
def read_manifest(target: Target = ".", **options: Unpack[Options]) -> Manifest:
    """The manifest of `open(target)`, as plain data. No file stays open."""
    with _open_readable(target, loading(options)) as checkpoint:
        return checkpoint.manifest


def _open_readable(target: Target, options: Loading) -> Checkpoint:
    checkpoint = open_main(target, options)
    if checkpoint.manifest.unreadable:
        with checkpoint:
            checkpoint.refuse_damage()
    return checkpoint


def open_main(target: Target | StateDict, options: Loading) -> Checkpoint:
    """Never raises for damage. A selection that leaves nothing is a mistake."""
    if isinstance(target, Mapping):
        checkpoint = open_mapping(target, options)
    else:
        first, *equals = main_locations(target, session_of(options))
        if equals:
            raise several([first, *equals])
        checkpoint = open_location(first, options)
    if checkpoint.unselected and not checkpoint.manifest.tensors:
        checkpoint.close()
        include, labels = globs_of(options.get("include")), (t.label for t in checkpoint.unselected)
        hint = did_you_mean(include[0].strip("*."), labels) if include else "loosen --exclude"
        message = f"no tensor of {checkpoint.manifest.path} is selected"
        raise UsageError(message, f"a glob must match a whole name; {hint}")
    mention_unmatched([checkpoint.unmatched_globs], session_of(options))
    return checkpoint


def open_equals(target: Target | StateDict, options: Loading) -> Iterator[Checkpoint]:
    """The main checkpoint, or each of several with equal claims. Each is closed before the next."""
    if isinstance(target, Mapping):
        yield open_mapping(target, options)
        return
    try:
        locations = main_locations(target, session_of(options))
    except EmptyFolderError:
        locations = [session_of(options).locate(target).child("config.json")]
        if not (options.get("settings_suffice") and locations[0].exists()):
            raise
    for location in locations:
        with open_location(location, options, alone=len(locations) > 1) as checkpoint:
            yield checkpoint


def open_mapping(mapping: StateDict, options: Loading) -> Checkpoint:
    from ckptscope.loading.in_memory import read_mapping

    return Checkpoint(read_mapping(mapping), Companions(None), OpenFiles(), options)


def mention_unmatched(by_checkpoint: Sequence[Sequence[str]], session: Session) -> None:
    """Given each checkpoint's globs that match nothing in it, says which match nothing at all."""
    for glob in by_checkpoint[0] if by_checkpoint else ():
        if all(glob in globs for globs in by_checkpoint):
            session.notify(f"{glob} matches no tensor; a glob must match a whole name")


def mention_quantized(weights: Sequence[Quantized], session: Session) -> None:
    """For a command that shows quantized weights as they are stored."""
    if weights:
        schemes = some_of(dict.fromkeys(weight.label for weight in weights))
        what = plural(len(weights), "weight is", "weights are")
        remedy = how_to_decode(weights)
        session.notify(f"{what} quantized ({schemes}) and taken as stored; {remedy}")


def several(equals: Sequence[Location]) -> UsageError:
    names = some_of([str(location) for location in equals], 20)
    return UsageError(f"the folder holds several checkpoints: {names}", "name one of them")


def main_locations(target: Target, session: Session) -> list[Location]:
    location, entity = locate(target, session)
    if entity is Entity.FILE:
        return [location]
    from ckptscope.layouts.discovery import main_checkpoints

    found = main_checkpoints(location, lambda error: session.notify(error.message)) or _none_in(
        location
    )
    if len(found) == 1:
        session.notify(f"using {found[0]}")
    return found


def open_each(
    targets: Targets, options: Loading, failures: list[CkptscopeError]
) -> Iterator[Checkpoint]:
    """Every checkpoint under the targets, each closed before the next. Failures don't stop it."""
    seen: set[str] = set()
    unmatched = []
    for target in as_list(targets):
        try:
            location, entity = locate(target, session_of(options))
            found = [location] if entity is Entity.FILE else all_in(location, failures)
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
                unmatched.append(checkpoint.unmatched_globs)
                yield checkpoint
    mention_unmatched(unmatched, session_of(options))


def as_list(targets: Targets) -> list[Target]:
    """With wildcards expanded, which Windows' shells leave to the program."""
    listed = [targets] if isinstance(targets, str | os.PathLike) else list(targets) or ["."]
    return [match for target in listed for match in _expanded(target)]


def _expanded(target: Target) -> Sequence[Target]:
    path = os.fspath(target)
    if is_url(path) or not re.search(r"[*?]", path) or os.path.lexists(path):
        return [target]
    import glob

    return sorted(glob.glob(path), key=natural_order) or [target]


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


def open_location(location: Location, options: Loading, alone: bool = False) -> Checkpoint:
    """`alone` says that no index lists this file, which saves looking for one."""
    files = OpenFiles()
    try:
        contents = read_contents(location, files, options, alone)
        has_companions = location.listable or options.get("seek_companions")
        return Checkpoint(
            contents, Companions(location if has_companions else None), files, options
        )
    except BaseException:
        files.close()
        raise


def read_contents(location: Location, files: OpenFiles, options: Loading, alone: bool) -> Contents:
    name = location.name
    if name.endswith(".index.json") or shards.INDEX_NAME.fullmatch(name):
        return shards.read_indexed(location, files)
    if stem_and_extension(name)[1] in _CONFIG_EXTENSIONS:
        from ckptscope.loading.configs import read_config

        return read_config(location, options) or files.read(location)
    if name.endswith(".distcp"):
        return _read_distributed(location, files)
    if not alone and (index := shards.index_of(location)):
        return shards.read_indexed(index, files)
    if numbered := shards.NUMBERED.fullmatch(name):
        return shards.read_numbered(location, numbered, files)
    contents = files.read(location)
    if contents.has("unknown-format"):
        from ckptscope.layouts.graph_data import graph_that_uses

        if graph := graph_that_uses(location):
            return files.read(graph)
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
        claimed = claimed_by_name(".pt")
        contents.format, contents.partial = claimed and claimed.name, True
        message = f"{part} is part of a distributed checkpoint whose .metadata file is missing"
        contents.report("missing-file", message, "copy it too; `cp *` leaves hidden files behind")
        return contents


def all_in(folder: Location, failures: list[CkptscopeError]) -> list[Location]:
    from ckptscope.layouts.discovery import checkpoints_in

    return checkpoints_in(folder, failures.append) or _none_in(folder)


def _none_in(folder: Location) -> list[Location]:
    from ckptscope.formats.lookalikes import known_by_path

    if known := known_by_path([f"{folder.name}/{name}" for name in folder.walk()[0]]):
        raise EmptyFolderError(f"{folder} holds {known}", CODES["unknown-format"][1])
    raise EmptyFolderError(
        f"{folder} holds no checkpoint", "name a checkpoint file, or a folder that has one"
    )


def folders_among(targets: Targets, session: Session) -> Iterator[Location]:
    """A target that can't be found is passed over: opening it has said so."""
    for target in as_list(targets):
        with suppress(CkptscopeError):
            location, entity = locate(target, session)
            if entity is Entity.FOLDER and location.listable:
                yield location


def absent(path: str, cause: Finding) -> Manifest:
    """The manifest of a checkpoint that should be there, and isn't."""
    contents = Contents(path)
    contents.findings.append(cause)
    return Checkpoint(contents, Companions(None), OpenFiles(), {}).manifest


def pipeline_of(target: Target | StateDict, session: Session) -> Pipeline | None:
    """Where the target is a diffusers pipeline's folder."""
    if isinstance(target, Mapping):
        return None
    location, entity = locate(target, session)
    return pipeline_at(location) if entity is Entity.FOLDER else None
