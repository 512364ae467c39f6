"""Finds the places in a folder that state a setting, and where one that none states belongs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.commands.edit.folder_files import ABSENT, FolderFiles, Place
from ckptscope.compare.settings.model_config import (
    GENERATION_DEFAULTS,
    IDS_IN_CONFIG,
    generation_keys,
)
from ckptscope.layouts.model_files import ADAPTER_CONFIG
from ckptscope.layouts.names import CONFIG, GENERATION_CONFIG
from ckptscope.model.settings.config import SYNONYMS
from ckptscope.model.settings.record import TEXT_PARTS
from ckptscope.model.tokenizer import config as tokenizer_config

TOKEN_FILES = (tokenizer_config.CONFIG, "special_tokens_map.json")
_OTHER_FILES = (*TOKEN_FILES, ADAPTER_CONFIG, "preprocessor_config.json", "processor_config.json")
# `generation_config.temperature`, as `diff` names it; or any JSON file's path, and a colon.
_IN_FILE = re.compile(r"(?P<file>.+\.json):(?P<keys>.+)|(?P<stem>\w+)\.(?P<rest>.+)", re.S)
_STEMS = [file.removesuffix(".json") for file in (CONFIG, GENERATION_CONFIG, *_OTHER_FILES)]
_ROPE_TABLES = (("rope_parameters",), ("rope_parameters", "full_attention"), ("rope_scaling",))
_KEYS_IN_ROPE_TABLE = {"rope_type": ("rope_type", "type"), "rope_factor": ("factor",)}
_OF_ROPE_SCALING = {  # with their keys in its table
    "rope_factor": "factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
}
_OF_ROPE = ("rope_", "partial_rotary_factor", "original_max_position_embeddings")
_OF_TOKENIZER = re.compile(r"\w+_token|(padding|truncation)_side|model_max_length|add_prefix_space")
_OF_GENERATION = ("max_new_tokens", "min_p", "stop_strings")  # which no config ever had
_USUAL_VALUES: dict[str, Mapping[str, Any]] = {
    GENERATION_CONFIG: GENERATION_DEFAULTS,
    tokenizer_config.CONFIG: dict.fromkeys(
        ("add_bos_token", "add_eos_token", "add_prefix_space"), False
    ),
}


def named_place(key: str) -> Place | None:
    """Return the one place that a dotted key names. Without a file, it is in the config."""
    found = _IN_FILE.fullmatch(key)
    if found is None:
        return None
    if found["file"]:
        return Place(found["file"], tuple(found["keys"].split(".")))
    if found["stem"] in _STEMS:
        return Place(f"{found['stem']}.json", tuple(found["rest"].split(".")))
    return Place(CONFIG, tuple(key.split(".")))


def names_file(key: str) -> bool:
    """Return whether a key says which file it is in."""
    found = _IN_FILE.fullmatch(key)
    return found is not None and (bool(found["file"]) or found["stem"] in _STEMS)


def places_stating(name: str, files: FolderFiles) -> list[Place]:
    """Return each place that states a setting, starting with the one that a loader uses."""
    places = [Place(GENERATION_CONFIG, (name,))]
    for part in reversed(_language_parts(files)):
        places += [Place(CONFIG, (*part, *keys)) for keys in _spellings(name)]
    places += [Place(file, (name,)) for file in _OTHER_FILES]
    return [place for place in places if files.get(place) is not ABSENT]


def places_needed(name: str, is_stated: bool, is_known: bool, files: FolderFiles) -> list[Place]:
    """Return where a setting must be added for a loader to see it; nowhere, if it is unknown.

    Args:
        name: The setting's name in transformers.
        is_stated: Whether any place states it.
        is_known: Whether the model's class has it.
        files: The folder's files.
    """
    has_generation_config = files.has(GENERATION_CONFIG)
    if name in IDS_IN_CONFIG and has_generation_config:  # `generate` then never asks the config
        return [Place(GENERATION_CONFIG, (name,))]
    if is_stated:
        return []
    if name in (*generation_keys(), *_OF_GENERATION) and has_generation_config:
        return [Place(GENERATION_CONFIG, (name,))]
    if _OF_TOKENIZER.fullmatch(name) and files.has(tokenizer_config.CONFIG):
        return [Place(tokenizer_config.CONFIG, (name,))]
    part = _language_parts(files)[-1]
    if name in _OF_ROPE_SCALING and (table := _scaling_table(part, files)):
        return [Place(CONFIG, (*table, _OF_ROPE_SCALING[name]))]
    if not is_known:
        return []
    keys, *in_tables = _spellings(name)
    if name.startswith(_OF_ROPE):
        for table in (("rope_parameters", "full_attention"), ("rope_parameters",)):
            if isinstance(files.get(Place(CONFIG, (*part, *table))), dict):
                own = next(spelled for spelled in in_tables if spelled[:-1] == table)
                return [Place(CONFIG, (*part, *own))]
        if name == "rope_type":
            return [Place(CONFIG, (*part, "rope_scaling", name))]
        if name in _KEYS_IN_ROPE_TABLE:  # without a type, it would have no effect
            return []
    return [Place(CONFIG, (*part, *keys))]


def usual_value(place: Place) -> Any:
    """Return a value of the type that a place takes, where no loader checks that; or None."""
    usual = _USUAL_VALUES.get(place.file, {})
    return usual.get(".".join(place.keys))


def _language_parts(files: FolderFiles) -> list[tuple[str, ...]]:
    """Return the paths of the config's root, and of each part down to its language model's."""
    parts: list[tuple[str, ...]] = [()]
    for path in parts:
        inner = [(*path, key) for key in TEXT_PARTS]
        parts += [own for own in inner if isinstance(files.get(Place(CONFIG, own)), dict)][:1]
    return parts


def _scaling_table(part: tuple[str, ...], files: FolderFiles) -> tuple[str, ...] | None:
    """Return the path of the table that names a kind of RoPE scaling, if there is one."""
    for table in _ROPE_TABLES:
        for key in _KEYS_IN_ROPE_TABLE["rope_type"]:
            if files.get(Place(CONFIG, (*part, *table, key))) not in (ABSENT, None, "default"):
                return (*part, *table)
    return None


def _spellings(name: str) -> Iterator[tuple[str, ...]]:
    """Yield each path under which one part of a config may state a setting."""
    for key in (name, *SYNONYMS.get(name, ())):
        yield (key,)
    if name.startswith(_OF_ROPE):
        for table in _ROPE_TABLES:
            for key in _KEYS_IN_ROPE_TABLE.get(name, (name,)):
                yield (*table, key)
