"""The config and tokenizer files that go with a conversion into a folder."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptscope.loading.adapters import Applied
from ckptscope.loading.companions import Companions

_TOKENIZER = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model",
    "sentencepiece.bpe.model", "spm.model", "tekken.json", "chat_template.jinja",
    "chat_template.json",
)  # fmt: skip
_CARRIED = (
    "config.json", "generation_config.json", *_TOKENIZER, "preprocessor_config.json",
    "processor_config.json", "video_preprocessor_config.json", "normalizer.json",
    "adapter_config.json",
)  # fmt: skip
_QUANTIZER_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")


def carried_files(
    companions: Companions, dtype: str | None, dequantized: bool, applied: Applied | None
) -> dict[str, bytes]:
    """By name. The config states `dtype` where one is given, and no quantization that is gone."""
    names = _CARRIED if dequantized else (*_CARRIED, *_QUANTIZER_FILES)
    files = {name: data for name in names if (data := companions.data(name)) is not None}
    config = companions.json("config.json")
    corrected = _corrected(config, dtype, dequantized)
    if applied:
        files = _for_merged(files, applied.checkpoint.companions)
        corrected = _changed(corrected, applied.config_changes) if config else {}
    if corrected != config:
        files["config.json"] = json.dumps(corrected, indent=2).encode() + b"\n"
    return files


def placed(
    files: Mapping[str, bytes],
    folder: Path,
    source: Companions,
    force: bool,
    warn: Callable[[str], None],
) -> dict[Path, bytes]:
    """Where each goes. An existing file is replaced only with `force`, and never an input."""
    result = {}
    for name, data in files.items():
        path = folder / name
        with suppress(OSError):
            if path.read_bytes() == data:
                continue
            is_input = os.path.exists(source.path(name)) and path.samefile(source.path(name))
            if is_input or not force:
                warn(f"{path} exists already and was kept, though it may not fit the new weights")
                continue
        result[path] = data
    return result


def _corrected(
    config: Mapping[str, Any], dtype: str | None, dequantized: bool, depth: int = 0
) -> dict[str, Any]:
    """A multimodal config repeats these keys for each of its parts."""
    corrected: dict[str, Any] = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and dtype:
            corrected[key] = dtype
        elif key in _QUANTIZATION_KEYS:
            corrected |= {} if dequantized else {key: value}
        else:
            is_part = isinstance(value, dict) and key.endswith("config") and depth < 3
            corrected[key] = _corrected(value, dtype, dequantized, depth + 1) if is_part else value
    return corrected


def _for_merged(files: Mapping[str, bytes], adapter: Companions) -> dict[str, bytes]:
    """A tokenizer that was saved with the adapter may have new tokens, so it comes first."""
    own = {name: data for name in _TOKENIZER if (data := adapter.data(name)) is not None}
    replaced = (
        _TOKENIZER
        if own.keys() & {"tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model"}
        else ()
    )
    return {
        name: data for name, data in files.items() if name not in (*replaced, "adapter_config.json")
    } | own


def _changed(config: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    return {
        **config,
        **changes,
        **({"text_config": {**text, **changes}} if isinstance(text, dict) else {}),
    }
