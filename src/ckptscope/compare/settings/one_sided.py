"""Decides what it means that only one of two models has a setting."""

import re
from enum import Enum, auto
from typing import NamedTuple

from ckptscope.compare.settings import conversion
from ckptscope.compare.settings.model_config import (
    GENERATION_DEFAULTS,
    PROCESSOR,
    TOKENIZER,
    ModelConfig,
    Values,
    generation_keys,
)
from ckptscope.layouts.names import CONFIG
from ckptscope.model.tokenizer.config import CLASS_OPTIONS
from ckptscope.model.tokenizer.from_files import FolderTokenizer

_SCHEDULER = "scheduler_config"


class OneSided(Enum):
    """What it means that only one side has a setting."""

    DIFFERS = auto()  # it was lost or gained
    NOT_KNOWN = auto()  # it may be a default that a later release has written out
    DOUBTFUL = auto()  # it may be such a default, and may as well be a mistake
    NOTHING = auto()  # the other side has no place for it, or means the same without it


class Sides(NamedTuple):
    """Two models, and the settings of each by the file that they come from."""

    first: ModelConfig
    second: ModelConfig
    by_file_a: dict[str, Values]
    by_file_b: dict[str, Values]

    def judge(self, name: str, is_lost: bool) -> OneSided:
        """Return what it means that the second model has lost a setting, or else gained it."""
        if self.first.is_gguf != self.second.is_gguf:
            return _differs_if(is_lost and conversion.must_keep(name, self.first, self.second))
        own = self.by_file_a if is_lost else self.by_file_b
        file = next(file for file in own if name in own[file])
        if not (self.by_file_a.get(file) and self.by_file_b.get(file)):
            return OneSided.NOTHING  # the loss of a whole file is reported once, as that
        if file == CONFIG:
            return self._in_config(name, own[file][name], is_lost)
        if file == TOKENIZER:
            return self._in_tokenizer(name.rpartition(".")[2], own[file][name], is_lost)
        if file == PROCESSOR and not is_lost:
            return self._gained_by_processor(name, own[file][name])
        return OneSided.DIFFERS

    def _gained_by_processor(self, name: str, value: object) -> OneSided:
        """Judge a setting that a save may have written out. A model's type implies a class."""
        if not name.endswith(".class"):
            return OneSided.NOT_KNOWN
        model_type = str(self.first.settings.values.get("model_type"))
        is_namesake = str(value).lower() == re.sub(r"[-_]", "", model_type)
        return OneSided.NOT_KNOWN if is_namesake else OneSided.DOUBTFUL

    def _in_config(self, name: str, value: object, is_lost: bool) -> OneSided:
        part, _, key = name.rpartition(".")
        if self.first.is_adapter != self.second.is_adapter or key == "label2id":
            return OneSided.NOTHING
        if key in generation_keys():  # a save moves these to a file of their own
            has_moved = self.first.generation or self.second.generation
            return _differs_if(not has_moved and value != GENERATION_DEFAULTS.get(key, False))
        if part == _SCHEDULER and not is_lost and key != "prediction_type":
            versions = (side.settings.parts.get(part) for side in (self.first, self.second))
            old, new = (own and own.values.get("_diffusers_version") for own in versions)
            return OneSided.DIFFERS if old == new else OneSided.NOT_KNOWN
        return _differs_if((key, value) != ("prediction_type", "epsilon"))

    def _in_tokenizer(self, key: str, value: object, is_lost: bool) -> OneSided:
        """Judge an option or a special token. A save writes out its class's defaults for those."""
        is_saved_by_5 = _was_saved_by_transformers_5(self.second)
        is_first_save = is_saved_by_5 and not _was_saved_by_transformers_5(self.first)
        if key in CLASS_OPTIONS:  # and leaves out those that it ignores, as the ids then show
            return _differs_if(not is_saved_by_5)
        if is_lost:
            return OneSided.DIFFERS
        if key == "model_max_length":
            positions = self.second.settings.text.number("max_position_embeddings") or 0
            return _differs_if(not isinstance(value, int) or value < positions)
        if key == "padding_side":
            return OneSided.NOT_KNOWN
        return _differs_if(not is_first_save or key == "bpe_dropout")


def _differs_if(condition: bool) -> OneSided:
    return OneSided.DIFFERS if condition else OneSided.NOTHING


def _was_saved_by_transformers_5(model: ModelConfig) -> bool:
    """Return whether transformers 5 saved a model's tokenizer."""
    tokenizers = (own for own in model.tokenizers.values() if isinstance(own, FolderTokenizer))
    return any(own.config.was_saved_by_transformers_5 for own in tokenizers)
