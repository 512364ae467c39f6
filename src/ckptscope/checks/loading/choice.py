"""Finds the loader that a checkpoint's files name, so that it is checked against no other."""

from collections.abc import Mapping
from posixpath import basename
from typing import Any, NamedTuple

from ckptscope.architectures.lookup import library_of
from ckptscope.checks.loading.gguf_kinds import (
    ONLY_A_VOCABULARY,
    is_vocabulary,
    why_for_another_runtime,
)
from ckptscope.checks.loading.loaders import (
    CONFIG_FILES,
    LIBRARIES,
    Loader,
    file_taken,
    is_shard_for,
    names_sought,
    variant_of,
)
from ckptscope.core.errors import AccessError, DamageError
from ckptscope.formats.declaration import ConventionName
from ckptscope.layouts.indexed_shards import stale_indexes
from ckptscope.layouts.names import CONFIG, TRAINER_STATE, index_names_for, loader_name
from ckptscope.loading.checkpoint import Checkpoint

TORCH_FORMATS = ("safetensors", "pytorch")
NAMES_NO_LOADER = "it names no loader"

# A file that shows weights under an unusual name to be meant for another program.
_OTHER_PROGRAMS = {
    "params.json": "its maker's own code",
    "quantize_config.json": "AutoGPTQ",
    "trainer_state.json": "a trainer to resume from",
}


class Choice(NamedTuple):
    """The loader that a checkpoint's files name, or else why there is none."""

    loader: Loader | None
    reason: str = ""


def named_loader(checkpoint: Checkpoint) -> Choice:
    """Return the loader that a checkpoint was made for, as its files tell."""
    name = entry_name(checkpoint)
    if checkpoint.format.convention is ConventionName.LLAMA_CPP:
        return _loader_of_gguf(checkpoint)
    if TRAINER_STATE.fullmatch(name):
        return Choice(None, "it is a trainer's state")
    if "ranks" in checkpoint.contents.details:
        return Choice(None, "no loader takes a save by several ranks")
    if checkpoint.contents.format not in (*TORCH_FORMATS, None):
        return Choice(None, NAMES_NO_LOADER)
    try:
        loader = _loader_of_configs(checkpoint)
        if loader is None:
            return Choice(None, NAMES_NO_LOADER)
        reason = why_for_another_library(checkpoint) or _why_not_its_weights(checkpoint, loader)
    except AccessError as error:
        return Choice(None, error.message)
    if reason:
        return Choice(None, reason)
    return Choice(loader)


def entry_name(checkpoint: Checkpoint) -> str:
    """Return the name by which a loader would find a checkpoint: its index's, if it has one."""
    if checkpoint.contents.has_index:
        return own_names(checkpoint)[0]
    return checkpoint.companions.file_name


def own_names(checkpoint: Checkpoint) -> list[str]:
    """Return the names of a checkpoint's own files."""
    return [basename(file.path.replace("\\", "/")) for file in checkpoint.contents.files]


def names_in_folder(checkpoint: Checkpoint) -> set[str]:
    """Return the names of the files in a checkpoint's folder, as far as they can be listed."""
    return {entry_name(checkpoint), *checkpoint.companions.names}


def folder_has(checkpoint: Checkpoint, name: str) -> bool:
    """Return whether a checkpoint's folder has a file. Where it can be listed, none is fetched."""
    folder = checkpoint.companions.folder
    if folder and folder.listable:
        return name in names_in_folder(checkpoint)
    return checkpoint.companions.has(name)


def stale_index_beside(checkpoint: Checkpoint) -> str | None:
    """Return the name of the index that an earlier save of these weights left behind, if any."""
    folder, name = checkpoint.companions.folder, checkpoint.companions.file_name
    if folder is None or checkpoint.contents.has_index or not loader_name(name):
        return None
    names = names_in_folder(checkpoint)
    present = [index for index in index_names_for(name) if index in names]
    return next((index for index in present if index in stale_indexes(folder, names)), None)


def readable_config(checkpoint: Checkpoint, name: str = CONFIG) -> Mapping[str, Any]:
    """Return a config beside a checkpoint; an empty one if it is absent or damaged."""
    try:
        return checkpoint.companions.json(name)
    except DamageError:
        return {}


def taken_in_its_place(checkpoint: Checkpoint, loader: Loader) -> str | None:
    """Return the name of the other file that a loader takes from a checkpoint's folder, if any."""
    name = entry_name(checkpoint)
    names = names_in_folder(checkpoint)
    config = readable_config(checkpoint)
    taken = file_taken(loader, names, config, variant_of(name)) or file_taken(loader, names, config)
    if taken in (name, *own_names(checkpoint)) or taken == stale_index_beside(checkpoint):
        return None
    return taken


def loader_of_config(config: Mapping[str, Any]) -> Loader | None:
    """Return the loader that a config is written for; None for another library's."""
    if "peft_type" in config:
        return Loader.PEFT
    if library := library_of(config):
        return Loader(library)
    if _was_saved_by_its_loader(config):
        return Loader.TRANSFORMERS
    return None


def why_for_another_library(checkpoint: Checkpoint) -> str | None:
    """Return the reason, if a folder that looks like one of Hugging Face's is another library's."""
    if is_for_mlx(checkpoint):
        return "it was saved for MLX"
    return None


def is_for_mlx(checkpoint: Checkpoint) -> bool:
    """Return whether a checkpoint's header or config shows that MLX saved it."""
    quantization = readable_config(checkpoint).get("quantization")
    has_mlx_entry = isinstance(quantization, dict) and "group_size" in quantization
    return has_mlx_entry or checkpoint.contents.metadata.get("format") == "mlx"


def _loader_of_gguf(checkpoint: Checkpoint) -> Choice:
    if is_vocabulary(checkpoint.contents) and not checkpoint.contents.partial:
        return Choice(None, ONLY_A_VOCABULARY)
    if reason := why_for_another_runtime(checkpoint.contents):
        return Choice(None, reason)
    return Choice(Loader.LLAMA_CPP)


def _loader_of_configs(checkpoint: Checkpoint) -> Loader | None:
    """Return the loader that the config beside a checkpoint is written for."""
    name = entry_name(checkpoint)
    adapter_config = CONFIG_FILES[Loader.PEFT]
    if name in names_sought(Loader.PEFT, {}) and checkpoint.companions.has(adapter_config):
        return Loader.PEFT
    if checkpoint.model.adapter and "peft_type" in readable_config(checkpoint, adapter_config):
        return Loader.PEFT

    try:
        return loader_of_config(checkpoint.companions.json(CONFIG))
    except DamageError:
        return _loader_that_seeks(name)


def _loader_that_seeks(name: str) -> Loader | None:
    for loader in LIBRARIES:
        if name in names_sought(loader, {}, variant_of(name)) or is_shard_for(loader, name):
            return loader
    return None


def _was_saved_by_its_loader(config: Mapping[str, Any]) -> bool:
    """Return whether a config has a key that other libraries' `config.json` don't borrow."""
    return any(key in config for key in ("architectures", "transformers_version", "_class_name"))


def _why_not_its_weights(checkpoint: Checkpoint, loader: Loader) -> str | None:
    """Return the reason, if a file is in the loader's folder but is not meant for that loader."""
    if taken := taken_in_its_place(checkpoint, loader):
        return f"{loader} takes {taken} from this folder"
    name = entry_name(checkpoint)
    config = readable_config(checkpoint)
    if name in names_sought(loader, config, variant_of(name)) or is_shard_for(loader, name):
        return None

    # The loader finds no weights here. That is this file's fault only if it holds them.
    file = checkpoint.companions.checkpoint
    if not (file and file.listable and checkpoint.contents.tensors):
        return NAMES_NO_LOADER
    if loader is Loader.PEFT:
        return None
    names = names_in_folder(checkpoint)
    for sign, program in _OTHER_PROGRAMS.items():
        if sign in names:
            return f"{sign} shows that it was saved for {program}"
    is_bare_model = not (checkpoint.model.adapter or checkpoint.model.weights_entry)
    has_shards = any(is_shard_for(loader, other) for other in names)
    if has_shards or not (is_bare_model and _was_saved_by_its_loader(config)):
        return NAMES_NO_LOADER
    return None
