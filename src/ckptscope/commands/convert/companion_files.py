"""Carries a model's config, tokenizer and code along with a conversion into a folder."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ckptscope.commands.convert.destination import Destination
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.tensors import Tensor, storages_of
from ckptscope.layouts.model_files import (
    ADAPTER_CONFIG,
    KNOWN_FILES,
    QUANTIZER_FILES,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    ModelFiles,
)
from ckptscope.layouts.names import DIFFUSERS_WEIGHTS
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.name_lists import names_text
from ckptscope.model.names import is_output_head
from ckptscope.model.quantization.config_files import QUANTIZATION_KEYS
from ckptscope.model.roles import is_recomputed
from ckptscope.model.settings.config import with_changes
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.transforms.messages import Messages, WarningCode

_WEIGHTS_FILE_KEY = "transformers_weights"  # it would send the loader to the source's file name
_KEYS_OF_DIFFUSERS = {"_class_name", "_diffusers_version"}
_STEMS_OF_ADAPTERS = ("adapter_model", "pytorch_lora_weights")  # peft's, and diffusers'
_DEEPEST_PART = 3


@dataclass(frozen=True)
class ConfigChanges:
    """What a conversion does that its config must follow.

    Attributes:
        dtype: The weights' new one.
        dequantized: Whether quantized weights become floats.
        adapter: The one that is merged.
        lost_prefixes: What was stripped from each name, as `Namer` records it.
    """

    dtype: str | None
    dequantized: bool
    adapter: FittedAdapter | None
    lost_prefixes: Collection[str]


def name_for_loader(source: Checkpoint, destination: Destination) -> None:
    """Give the weights the file name that the source's loader looks for."""
    if source.model.adapter:
        stem, _, _ = source.companions.file_name.partition(".")
        if stem in _STEMS_OF_ADAPTERS:
            destination.rename(f"{stem}.safetensors")
        elif source.companions.data(ADAPTER_CONFIG) is not None:
            destination.rename("adapter_model.safetensors")
    elif source.model.config_if_readable.keys() & _KEYS_OF_DIFFUSERS:
        destination.rename(f"{DIFFUSERS_WEIGHTS}.safetensors")


def carry_companions(
    source: Checkpoint,
    destination: Destination,
    changes: ConfigChanges,
    messages: Messages,
    is_config_given: bool,
) -> None:
    """Add the source's other files to the output, with the config adjusted to fit.

    A config that the user gave is for the output, and so describes it whatever was left out.

    Raises:
        AccessError, DamageError: One of the files is there, and can't be read.
        UsageError: The output's folder has files that a loader would mix with these.
    """
    described = _no_longer_in_output(source, changes)
    if described and not is_config_given:
        withhold_companions(destination, described, messages)
        return
    config = source.companions.json("config.json")
    if changes.adapter:
        config = with_changes(config, changes.adapter.config_changes)
    add_model_files(files_for(source, config, changes, messages), destination)


def withhold_companions(destination: Destination, described: str, messages: Messages) -> None:
    """Warn that the source's config is not written, since it describes something else.

    Raises:
        UsageError: The output's folder has a config already.
    """
    destination.refuse_leftovers(["config.json"], f"which may describe {described}")
    message = f"the config and tokenizer were not written, since the config describes {described}"
    messages.warn(WarningCode.FILE_NOT_WRITTEN, message)


def add_model_files(files: Mapping[str, bytes], destination: Destination) -> None:
    """Add a model's files to the output. Raise UsageError if the folder has another model's."""
    destination.add_companions(files)
    if "config.json" in files and ADAPTER_CONFIG not in files:
        reason = "which a loader would take for part of the converted model"
        destination.refuse_leftovers((name for name in KNOWN_FILES if name not in files), reason)


def _no_longer_in_output(source: Checkpoint, changes: ConfigChanges) -> str | None:
    """Return what the source's config describes and the output lacks, in words."""
    if left_out := weights_left_out(source):
        names = names_text(left_out, 2)
        return f"{plural(len(left_out), 'tensor')} ({names}) that the selection leaves out"
    # A prefix that every name has is a wrapper's. One that only some have is a module's.
    if len(changes.lost_prefixes) > 1 and source.model.config:
        prefixes = some_of(sorted(filter(None, changes.lost_prefixes)))
        return f"a model in which some names start with {prefixes}"
    return None


def weights_left_out(source: Checkpoint) -> list[str]:
    """Return the weights that the config describes, and that the selection leaves out."""
    if not (source.unselected and source.model.config):
        return []
    tie_flag = source.model.is_head_tied
    written = storages_of(source.manifest.tensors)

    def is_needed(tensor: Tensor) -> bool:
        if is_recomputed(tensor) or source.prefix + tensor.name in source.model.trainer_state:
            return False
        is_tied = tie_flag is True or (tie_flag is None and tensor.storage in written)
        return not (is_tied and is_output_head(tensor.name))

    return [tensor.name for tensor in source.unselected if is_needed(tensor)]


def as_json(document: Mapping[str, Any]) -> bytes:
    """Return the contents of a config file."""
    return json.dumps(document, indent=2).encode() + b"\n"


def files_for(
    source: Checkpoint, config: Mapping[str, Any], changes: ConfigChanges, messages: Messages
) -> dict[str, bytes]:
    """Return the contents of each file that goes with the converted weights."""
    files = read_model_files(source, messages)
    if changes.dequantized:
        files = {name: data for name, data in files.items() if name not in QUANTIZER_FILES}
    if changes.adapter:
        files = with_tokenizer(files, read_model_files(changes.adapter.checkpoint, messages))
    corrected = _corrected(config, changes)
    if corrected != source.companions.json("config.json"):
        files["config.json"] = as_json(corrected)
    return files


def read_model_files(checkpoint: Checkpoint, messages: Messages) -> dict[str, bytes]:
    """Return the files beside a checkpoint that its loader reads."""
    companions = checkpoint.companions
    try:
        found = ModelFiles(companions)
        if companions.file_name.startswith("adapter_model."):  # which is of no use without it
            companions.refuse_forbidden(ADAPTER_CONFIG)
    except CkptscopeError as error:
        error.hint += "; or name a .safetensors file as the output, to convert the weights alone"
        raise
    if found.absent_code:
        message = f"{companions.folder} lacks {some_of(found.absent_code)}, which its config names"
        messages.warn(WarningCode.FILE_NOT_WRITTEN, message)
    if "config.json" in companions.forbidden and not checkpoint.model.adapter:
        message = f"the server refuses access to {companions.path('config.json')}, if there is one"
        messages.warn(WarningCode.FILE_NOT_WRITTEN, message)
    if not checkpoint.model.adapter:  # transformers would apply an adapter that isn't there
        found.data.pop(ADAPTER_CONFIG, None)
    return found.data


def _corrected(config: Mapping[str, Any], changes: ConfigChanges, depth: int = 0) -> dict[str, Any]:
    """Return a config with the new dtype and quantization, which each of its parts may repeat."""
    corrected: dict[str, Any] = {}
    for key, value in config.items():
        is_quantization = key in QUANTIZATION_KEYS
        if key == _WEIGHTS_FILE_KEY or (is_quantization and changes.dequantized):
            continue
        is_part = isinstance(value, dict) and key.endswith("config") and not is_quantization
        if key in ("dtype", "torch_dtype") and changes.dtype:
            corrected[key] = changes.dtype
        elif is_part and depth < _DEEPEST_PART:
            corrected[key] = _corrected(value, changes, depth + 1)
        else:
            corrected[key] = value
    return corrected


def with_tokenizer(base: Mapping[str, bytes], other: Mapping[str, bytes]) -> dict[str, bytes]:
    """Return a model's files with another's tokenizer, such as an adapter's with new tokens."""
    has_own_vocabulary = not other.keys().isdisjoint(VOCABULARY_FILES)
    files = {
        name: data
        for name, data in base.items()
        if not (has_own_vocabulary and name in TOKENIZER_FILES)
    }
    for name, data in other.items():
        if name in TOKENIZER_FILES or name.endswith(".jinja"):
            files[name] = data
        elif name not in KNOWN_FILES:  # that tokenizer's code
            files.setdefault(name, data)
    return files
