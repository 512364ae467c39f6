"""Writes an edit's files, all or none, and proves that what was copied is what was there."""

import os
import shutil
from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from ckptscope.commands.edit.draft import Draft
from ckptscope.commands.outputs import local_output
from ckptscope.core.errors import AccessError, UsageError
from ckptscope.core.formatting import some_of
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.names import NUMBERED, extension_of
from ckptscope.sources.base import Memory, Source
from ckptscope.sources.inputs import not_recording_inputs
from ckptscope.sources.local import LocalFile, LocalPath
from ckptscope.sources.output import Staging, claim, staged
from ckptscope.sources.overlay import NewFiles, Spliced
from ckptscope.sources.session import Target


class Written(NamedTuple):
    """The files that were written, and how many of their bytes are a copy that was verified."""

    files: list[Path]
    verified_bytes: int


def refuse_in_place(draft: Draft) -> None:
    """Raise UsageError if a target is remote, or is a blob that is named after its hash."""
    if not isinstance(draft.folder, LocalPath):
        raise UsageError(f"{draft.target} is on another machine", "name an output with -o")
    for path in draft.members:
        file = draft.folder.child(path)
        if file.named_hash and not os.path.islink(file.path):
            message = f"{file} is a blob that is named after its hash, and other models may use it"
            raise UsageError(message, "name an output with -o, and add that to the store")


@not_recording_inputs()  # this is the one way in which an input may change
def write_in_place(draft: Draft, new_files: NewFiles) -> Written:
    """Replace the files that have changed. A link is replaced, and what it leads to is left."""
    assert isinstance(draft.folder, LocalPath)
    folder = Path(draft.folder.path)
    removed = [folder / path for path, new in new_files.items() if new is None]
    verified = 0
    with staged(force=True, outdated=lambda: removed) as staging:
        for path, new in new_files.items():
            file = folder / path
            if path in draft.renamed and staging.link(file, folder / draft.renamed[path]):
                continue
            if new is None:
                continue
            verified += _write(staging, file, new)
            if file.exists():
                shutil.copymode(file, staging.temporary[file])
    return Written(list(staging.temporary), verified)


def write_copy(draft: Draft, new_files: NewFiles, output: Target, force: bool) -> Written:
    """Write the whole target elsewhere, with the changes."""
    paths = [path for path in {*draft.members, *new_files} if new_files.get(path, True)]
    outputs = _output_paths(draft, sorted(paths), output)
    sources = {path: new_files.get(path) or draft.open(path) for path in outputs}
    claim(list(outputs.values()), force)
    _refuse_misleading_names({path: outputs[path] for path in outputs if path in new_files})
    if draft.is_whole_folder:
        _refuse_leftovers(Path(output), known={*outputs, *new_files})

    # An earlier output there may still have a file that this edit removes.
    removed = [Path(output) / path for path, new in new_files.items() if new is None]
    verified = 0
    with staged(force, lambda: filter(os.path.lexists, removed)) as staging:
        for path, file in outputs.items():
            verified += _write(staging, file, sources[path])
    return Written(list(outputs.values()), verified)


def _output_paths(draft: Draft, paths: list[str], output: Target) -> Mapping[str, Path]:
    """Return where each file goes: into a folder, or under the name that the output gives."""
    out = local_output(output)
    ends_in_slash = os.fspath(output).endswith(("/", os.sep))
    if draft.is_whole_folder or ends_in_slash or out.is_dir() or not out.suffix:
        if out.exists() and not out.is_dir():
            message = f"{out} is a file, and the output must be a folder"
            raise UsageError(message, "name another output")
        return {path: out / path for path in paths}
    if len(paths) == 1:
        return {paths[0]: out}

    numbered = [NUMBERED.fullmatch(path) for path in paths]
    splits = [name for name in numbered if name and name["extension"] == out.suffix]
    if len(splits) < len(paths):
        raise UsageError(f"{draft.target} is several files", "name a folder as the output")
    given = NUMBERED.fullmatch(out.name)
    stem = given["stem"] if given else out.stem
    return {name[0]: out.with_name(stem + name[0].removeprefix(name["stem"])) for name in splits}


def _refuse_misleading_names(edited: Mapping[str, Path]) -> None:
    """Raise UsageError if an edited file's new name would claim another hash or format."""
    for path, file in edited.items():
        if LocalPath(str(file)).named_hash and not file.is_symlink():
            message = f"{file} is named after a hash that the edited file won't have"
            raise UsageError(message, "name a file, such as fixed.gguf")
        if {extension_of(path), extension_of(file.name)} == {".gguf", ".safetensors"}:
            message = f"{file} is named for another format, and edit converts nothing"
            raise UsageError(message, "use `ckptscope convert`")


def _refuse_leftovers(folder: Path, known: Container[str]) -> None:
    """Raise UsageError if a folder has further files, which a loader may prefer to the copy's."""
    if not folder.is_dir():
        return
    present = LocalPath(str(folder)).files(recursive=False)
    leftovers = [
        name
        for name in sorted(present)
        if name not in known and (name.endswith((".json", ".jinja")) or claims_to_be_weights(name))
    ]
    if leftovers:
        message = f"{folder} holds {some_of(leftovers)}, which a loader may take for the copy's"
        raise UsageError(message, "name a new folder")


def _write(staging: Staging, path: Path, source: Source) -> int:
    """Stage a file, read it back, and return how many of its bytes are a verified copy.

    Raises:
        AccessError: It can't be written, or reads back as other bytes.
    """
    with ThreadPoolExecutor(1) as reader:
        with staging.create(path) as file:
            file.writelines(source.chunks())
            file.flush()
            # It is read back while it is synced, which leaves the processor idle.
            is_same = reader.submit(_has_same_bytes, staging.temporary[path], source)
        if not is_same.result():
            message = f"{path} reads back as other bytes than were written"
            raise AccessError(message, "nothing was changed; check the disk")
    if isinstance(source, Spliced):
        return source.rest.size
    return 0 if isinstance(source, Memory) else source.size


def _has_same_bytes(path: Path, source: Source) -> bool:
    with closing(LocalFile(str(path), str(path))) as written:
        offsets = range(0, source.size, source.chunk_bytes)
        return written.size == source.size and all(
            written.read_some(at, source.chunk_bytes) == source.read_some(at, source.chunk_bytes)
            for at in offsets
        )
