"""Reads the hand-written seeds."""

import tomllib
from pathlib import Path
from typing import Any


def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8"))


SEEDS = _read("seeds.toml")
NAMES = _read("names.toml")
DEFINITIONS: dict[str, str] = SEEDS["definitions"]
