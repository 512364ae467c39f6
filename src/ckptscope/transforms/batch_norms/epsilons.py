"""Looks up the epsilon that a config gives a batch norm. A state dict doesn't record it."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

USUAL_EPSILON = 1e-5  # torch's default, and ONNX's
OTHER_USUAL_EPSILON = 1e-3  # TensorFlow's, which the models that were ported from it keep

_KEYS = ("batch_norm_eps", "batch_norm_epsilon", "bn_eps", "bn_epsilon")
_TIMM_ARGUMENTS = "model_args"


def epsilon_in(config: Mapping[str, Any], module: str) -> float | None:
    """Return the epsilon that a config gives a batch norm, or None if it gives none."""
    if known := _known_models().get(str(config.get("model_type"))):
        top_module, _, _ = module.partition(".")
        if top_module in known.get("except", ()):
            return USUAL_EPSILON
        return as_epsilon(config.get(known.get("key"), known["default"]))
    if any(isinstance(part, dict) and "model_type" in part for part in config.values()):
        return None  # a part with a config of its own, such as a backbone, has its own epsilon

    for table in (config, config.get(_TIMM_ARGUMENTS)):
        if not isinstance(table, Mapping):
            continue
        for key in _KEYS:
            if (epsilon := as_epsilon(table.get(key))) is not None:
                return epsilon
    return None


def as_epsilon(value: object) -> float | None:
    """Return a value from a file as an epsilon, or None if it can't be one."""
    if isinstance(value, int | float) and 0 <= value < 1:
        return float(value)
    return None


@cache
def _known_models() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
