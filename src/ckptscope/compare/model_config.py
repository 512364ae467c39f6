"""Gathers all that a checkpoint says of itself, for comparing it with another's."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from ckptscope.compare.settings import ModelConfig
from ckptscope.core.errors import CkptscopeError
from ckptscope.formats.declaration import ConventionName
from ckptscope.layouts.companions import UNREADABLE
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.settings.config import from_config, with_changes
from ckptscope.model.settings.gguf import from_gguf
from ckptscope.model.settings.record import Settings
from ckptscope.model.settings.tokenizer import read_tokenizer

Part = TypeVar("Part")


def read_stated(
    checkpoint: Checkpoint, config_changes: Mapping[str, Any] | None = None
) -> ModelConfig:
    """Return a checkpoint's settings, tokenizer and generation config, and what is unreadable.

    `config_changes` are those that merging an adapter makes.
    """
    unread: list[CkptscopeError] = []

    def attempt(read: Callable[[], Part]) -> Part | None:
        try:
            return read()
        except UNREADABLE as error:
            unread.append(error)
            return None

    contents, companions = checkpoint.contents, checkpoint.companions
    if checkpoint.model.adapter:
        attempt(checkpoint.model.adapter_config)
        return ModelConfig(_adapter_settings(checkpoint.model.adapter), unread=unread)
    if checkpoint.format.convention is ConventionName.LLAMA_CPP:
        arrays = {key: read() for key, read in contents.long_arrays.items()}
        return ModelConfig(from_gguf(contents.metadata | arrays, arrays.__getitem__))
    config = attempt(lambda: with_changes(checkpoint.model.config, config_changes or {}))
    tokenizer = attempt(partial(read_tokenizer, companions))
    generation = attempt(partial(companions.json, "generation_config.json"))
    return ModelConfig(from_config(config or {}), tokenizer, generation or {}, unread)


def _adapter_settings(adapter: Adapter) -> Settings:
    summary = adapter.summary
    scales = [float(f"{scale:.6g}") for scale in summary.scales]
    facts = {"method": summary.method, "lora_alpha": summary.alpha, "scales": scales}
    return from_config({name: value for name, value in facts.items() if value})
