"""Works out the config with which transformers computes what llama.cpp does with a GGUF."""

import tomllib
from collections.abc import Callable
from functools import cache
from math import isclose, pi
from pathlib import Path
from typing import Any

from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.formulas import Scope
from ckptscope.core.formatting import clip, some_of
from ckptscope.core.manifest import LongArray
from ckptscope.core.shapes import Shape
from ckptscope.model.model import Model
from ckptscope.model.settings.gguf import ARCHITECTURE

# Llama 3 slows its rotations by a rule, of which a GGUF keeps only the results.
_LLAMA3_FACTORS = "rope_freqs.weight"
_LLAMA3_LOW, _LLAMA3_HIGH = 1.0, 4.0
_LLAMA3_CONTEXTS = tuple(1 << power for power in (13, *range(4, 21)))  # the usual one first
_LONG_FACTORS, _SHORT_FACTORS = "rope_factors_long.weight", "rope_factors_short.weight"


def config_of_gguf(model: Model) -> dict[str, Any]:
    """Return a GGUF's config in transformers, without its class and its token ids.

    Raises:
        NotKnownError: It can't be told. The message says why, as a clause.
    """
    architecture = str(model.contents.metadata.get(ARCHITECTURE))
    formulas = _formulas_of(architecture)
    if "model_type" not in formulas:
        raise NotKnownError(f"how the settings of {clip(architecture, 60)} translate is not known")

    keys = _Keys(model, architecture)
    try:
        config = {name: keys.scope.evaluate(formula) for name, formula in formulas.items()}
    except RefusedError as error:
        raise NotKnownError(str(error)) from None
    if not config.pop("holds", True):
        raise NotKnownError("transformers' class can't compute with its settings")
    if keys.unread:
        raise NotKnownError(f"what {some_of(keys.unread)} would be in a config is not known")
    return {name: value for name, value in config.items() if value is not None}


class _Keys:
    """Gives the table's formulas a GGUF's keys and tensors, and notes which keys they read."""

    def __init__(self, model: Model, architecture: str) -> None:
        self._model = model
        self._tensors = {tensor.name: tensor for tensor in model.contents.tensors}
        prefix = f"{architecture}."
        self._spelled = {
            key.removeprefix(prefix).replace(".", "_"): key
            for key in model.contents.metadata
            if key.startswith(prefix)
        }
        self._read = set(_table()["ignored"])
        functions: dict[str, Callable[..., Any]] = {
            "has": self._tensors.__contains__,
            "shape": self._shape,
            "rope_scaling": self._rope_scaling,
        }
        self.scope = Scope(self._value, functions=functions)

    @property
    def unread(self) -> list[str]:
        return [clip(key, 60) for name, key in self._spelled.items() if name not in self._read]

    def _value(self, name: str) -> Any:
        self._read.add(name)
        if name not in self._spelled:
            if name not in _table()["defaults"]:
                raise NotKnownError(f"it has no key for {name}")
            return self.scope.evaluate(_table()["defaults"][name])
        contents, key = self._model.contents, self._spelled[name]
        if isinstance(contents.metadata[key], LongArray):
            return contents.long_arrays[key]()
        return contents.metadata[key]

    def _shape(self, name: str) -> Shape:
        if name not in self._tensors:
            raise NotKnownError(f"it has no {name}")
        return self._tensors[name].shape

    def _numbers(self, name: str) -> list[float]:
        numbers = self._model.read_scalars(self._tensors[name])
        if not numbers:
            raise NotKnownError(f"its {name} can't be read")
        return numbers

    def _rope_scaling(self) -> dict[str, Any] | None:
        """Return how the rotary embedding is stretched, by keys or by tensors; None if it isn't."""
        kind, factor = self._value("rope_scaling_type"), self._value("rope_scaling_factor")
        context = self._value("rope_scaling_original_context_length")
        found = []
        if _LLAMA3_FACTORS in self._tensors:
            found.append(self._llama3_scaling())
        if _LONG_FACTORS in self._tensors:
            found.append(self._long_scaling())
        if kind != "none" and factor not in (0, 1):
            if kind not in ("linear", "yarn"):
                raise NotKnownError(f"its RoPE scaling, {clip(str(kind), 40)}, is not known")
            found.append({"rope_type": kind, "factor": factor})
            if kind == "yarn":
                found[-1]["original_max_position_embeddings"] = context
        if len(found) > 1:
            raise NotKnownError("it scales its RoPE in two ways at once")
        return next(iter(found), None)

    def _long_scaling(self) -> dict[str, Any]:
        return {
            "rope_type": "longrope",
            "long_factor": self._numbers(_LONG_FACTORS),
            "short_factor": self._numbers(_SHORT_FACTORS),
            "attention_factor": self._value("rope_scaling_attn_factor"),
        }

    def _llama3_scaling(self) -> dict[str, Any]:
        """Return the settings of Llama 3's rule that give the very factors in the file."""
        stored = self._numbers(_LLAMA3_FACTORS)
        base, factor = self._value("rope_freq_base"), max(stored)
        wavelengths = [2 * pi * base ** (index / len(stored)) for index in range(len(stored))]
        for context in _LLAMA3_CONTEXTS:
            ruled = (_llama3_factor(context / length, factor) for length in wavelengths)
            if all(isclose(a, b, rel_tol=1e-4) for a, b in zip(stored, ruled, strict=True)):
                return {
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": _LLAMA3_LOW,
                    "high_freq_factor": _LLAMA3_HIGH,
                    "original_max_position_embeddings": context,
                }
        raise NotKnownError(f"no settings were found that give its {_LLAMA3_FACTORS}")


def _llama3_factor(turns: float, factor: float) -> float:
    """Return the factor that slows a rotation, given its turns within the original context."""
    share_kept = (turns - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW)
    share_kept = min(max(share_kept, 0.0), 1.0)
    return 1 / ((1 - share_kept) / factor + share_kept)


def _formulas_of(architecture: str) -> dict[str, str]:
    entry = _table().get(architecture)
    if not isinstance(entry, dict):
        return {}
    own = {name: formula for name, formula in entry.items() if name != "like"}
    inherited = _formulas_of(entry.get("like", ""))
    if "holds" in own and "holds" in inherited:
        own["holds"] = f"({inherited['holds']}) and ({own['holds']})"
    return inherited | own


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
