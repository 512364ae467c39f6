"""Reads what sentence-transformers does around an encoder: its modules, pooling and prompts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptscope.core.errors import malformed
from ckptscope.formats.jsontext import json_value
from ckptscope.layouts.companions import Companions, refuse_misencoded_json

MODULES_FILE = "modules.json"
ENCODER_CONFIG = "sentence_bert_config.json"
MODEL_CONFIG = "config_sentence_transformers.json"
_ENCODER_OPTIONS = (
    "do_lower_case",
    "tokenizer_args",
    "processor_kwargs",
    "model_args",
    "model_kwargs",
)
_OWN_PACKAGE = "sentence_transformers."
# Older files have a flag for each mode, and join their results in this order.
_MODE_BY_FLAG = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
POOLING_MODES = tuple(_MODE_BY_FLAG.values())


class Module(NamedTuple):
    """One entry of `modules.json`. Its kind is its class's name, in full if of another package."""

    kind: str
    folder: str


def read_modules(files: Companions) -> list[Module]:
    """Return the modules in their order. Raise DamageError if the list can't be read."""
    path = files.path(MODULES_FILE)
    data = files.data(MODULES_FILE) or b""
    entries = json_value(data, path)
    refuse_misencoded_json(data, path)
    if not (isinstance(entries, list) and entries and all(map(_is_module_entry, entries))):
        raise malformed(path, "it is not a list of modules, each with a name, a type and a path")

    modules = []
    for entry in entries:
        kind = entry["type"]
        if kind.startswith(_OWN_PACKAGE):
            kind = kind.rpartition(".")[2]
        modules.append(Module(kind, entry["path"]))
    return modules


def _is_module_entry(entry: object) -> bool:
    keys = ("name", "type", "path")
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)


def pooling_modes(pooling: Mapping[str, Any]) -> list[str]:
    """Return the modes whose results a Pooling module joins, however its config spells them."""
    if stated := pooling.get("pooling_mode"):
        return list(map(str, stated if isinstance(stated, list) else [stated]))
    return [mode for flag, mode in _MODE_BY_FLAG.items() if pooling.get(flag)] or ["mean"]


def settings_in(files: Companions) -> dict[str, Any]:
    """Return the settings that an embedding depends on; none without `modules.json`.

    Raises:
        AccessError, DamageError: One of the files is there, and can't be read.
    """
    if not (files.checkpoint and files.has(MODULES_FILE)):
        return {}
    modules = read_modules(files)
    model, encoder = files.json(MODEL_CONFIG), files.json(ENCODER_CONFIG)
    prompts = model.get("prompts")
    if isinstance(prompts, dict):
        prompts = {name: text for name, text in prompts.items() if text}
    limit = files.json("tokenizer_config.json").get("model_max_length")
    settings = {
        "modules": [module.kind for module in modules],
        "max_seq_length": encoder.get("max_seq_length") or limit,
        "prompts": prompts or None,
        "default_prompt_name": model.get("default_prompt_name"),
        "similarity_fn_name": model.get("similarity_fn_name") or "cosine",
        "truncate_dim": model.get("truncate_dim"),
        **{f"sentence_bert_config.{key}": encoder.get(key) or None for key in _ENCODER_OPTIONS},
    }
    for module in modules:
        if module.kind not in ("Pooling", "Dense"):
            continue
        module_files = Companions(files.checkpoint.beside(f"./{module.folder}/config.json"))
        config = module_files.json("config.json")
        if module.kind == "Dense":
            keys = ("out_features", "activation_function")
            settings |= {f"{module.folder}.{key}": config.get(key) for key in keys}
        elif config:
            settings["pooling"] = " and ".join(pooling_modes(config))
            settings["include_prompt"] = config.get("include_prompt", True)
    return settings
