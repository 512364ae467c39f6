"""Reads the table of model types that depart from the general rules."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from ckptscope.model.settings.gguf import ARCHITECTURE
from ckptscope.model.settings.record import Settings


def exceptions_for(settings: Settings) -> dict[str, Any]:
    """Return a model type's row, which is empty for most."""
    return dict(_table().get(settings.model_type or str(settings.values.get(ARCHITECTURE)), {}))


def skips(settings: Settings, rule_id: str) -> bool:
    """Return whether a rule doesn't apply to a model type."""
    return rule_id in exceptions_for(settings).get("skip", ())


@cache
def _table() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("architectures.toml").read_text("utf-8"))
