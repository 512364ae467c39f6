"""Builds the commands that fix findings, as arguments that no shell has to interpret."""

import json
import os
from collections.abc import Iterable, Mapping

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.collapsing import as_ranges
from ckptscope.model.tokenizer.sentencepiece import TokenType
from ckptscope.sources.location import Location

Fix = tuple[str, ...] | None


def edit_settings(checkpoint: Checkpoint, *changes: str) -> Fix:
    """Return the `edit` that changes a model's settings in place: a GGUF's, or its folder's."""
    return _edit(settings_of(checkpoint), changes)


def edit_header(checkpoint: Checkpoint, *changes: str) -> Fix:
    """Return the `edit` that changes a checkpoint's own metadata in place."""
    return _edit(checkpoint.location, changes)


def _edit(target: Location | None, changes: Iterable[str]) -> Fix:
    if target is None or target.remote:  # only this machine's files can be changed
        return None
    if target.named_hash and not os.path.islink(target):  # a store's blob must keep its hash
        return ("edit", as_argument(target), *changes, "-o", "fixed.gguf")
    return ("edit", as_argument(target), *changes, "--in-place")


def settings_of(checkpoint: Checkpoint) -> Location | None:
    """Return what `edit` must be given for a checkpoint's settings."""
    if checkpoint.model.convention.is_self_describing:
        return checkpoint.location
    return checkpoint.companions.folder


def convert_folder(checkpoint: Checkpoint, *flags: str) -> Fix:
    """Return the `convert` that writes a checkpoint and its config into a new folder."""
    file, folder = checkpoint.location, checkpoint.companions.folder
    if file is None or folder is None:
        return None
    output = "fixed"
    if _may_write_beside(checkpoint) and folder.name not in ("", os.pardir):
        output = as_argument(f"{os.path.normpath(str(folder))}-fixed")
    return ("convert", as_argument(file), *flags, "-o", output + "/")


def convert_file(checkpoint: Checkpoint, *flags: str) -> Fix:
    """Return the `convert` that writes a checkpoint's weights as one new file."""
    file = checkpoint.location
    if file is None or "ranks" in checkpoint.contents.details:
        return None
    stem, _ = os.path.splitext(str(file) if _may_write_beside(checkpoint) else file.name)
    return ("convert", as_argument(file), *flags, "-o", as_argument(f"{stem}-fixed.safetensors"))


def _may_write_beside(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint is this machine's, and lies in no store that prunes its files."""
    return not any(file.remote or file.named_hash for file in checkpoint.files.locations)


def setting(key: str, value: object) -> tuple[str, str]:
    """Return the flag that sets a key to a number, or to a list of numbers."""
    return "--set", f"{key}={json.dumps(value, separators=(',', ':'))}"


def token_types(types: Mapping[int, TokenType]) -> list[str]:
    """Return the flags that give a GGUF's tokens these types, by their ids."""
    flags: list[str] = []
    for token_type in dict.fromkeys(types.values()):
        for first, last in as_ranges(number for number in types if types[number] is token_type):
            items = f"{first}..{last}" if last > first else f"{first}"
            flags += setting(f"tokenizer.ggml.token_type[{items}]", token_type.value)
    return flags


def as_argument(location: Location | str) -> str:
    """Return a path so that it can't be taken for a flag."""
    path = str(location)
    if path.startswith("-"):
        return os.path.join(os.curdir, path)
    return path
