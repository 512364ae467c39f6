"""Defines what a layer keeps between tokens, and reads what is known of each architecture."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from ckptscope.core.formatting import clip

FULL = "full_attention"
SLIDING = "sliding_attention"
_MOST_LAYERS = 10_000

Traits = Mapping[str, Any]  # a group of `architectures.toml`


@dataclass(frozen=True)
class LayerCache:
    """What one layer keeps for one sequence, in elements.

    Attributes:
        per_token: Its keys and values, for each token.
        window: The most tokens that it attends to, if there is a limit.
        channels: The channels of its convolution.
        kernel: The length of its convolution.
        recurrent: The size of its recurrent state.
    """

    per_token: int = 0
    window: int | None = None
    channels: int = 0
    kernel: int = 0
    recurrent: int = 0


class UnknownCacheError(Exception):
    """The settings don't say what a layer keeps, or say it in a way that we don't know."""


def not_understood(name: str) -> UnknownCacheError:
    """Return the error for an architecture that is not listed."""
    return UnknownCacheError(f"the cache of {clip(name, 60)} is not understood")


def unknown_layer_type(name: str) -> UnknownCacheError:
    """Return the error for a type of layer that has no formula."""
    return UnknownCacheError(f"its layers of the type {clip(name, 40)} are not understood")


def refuse_too_many_layers(count: int) -> None:
    """Raise UnknownCacheError for more layers than any real model has."""
    if count > _MOST_LAYERS:
        raise UnknownCacheError(f"it states {count:,} layers")


@cache
def traits_by_name(section: Literal["class", "stated"]) -> dict[str, Traits]:
    """Return the groups in a section of `architectures.toml`, under each of their names."""
    return {name: group for group in _document()[section] for name in group["names"]}


@cache
def _document() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("architectures.toml").read_text("utf-8"))
