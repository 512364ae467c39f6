"""Finds the name and the values that a GGUF's tensor had in transformers."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ckptscope.core.steps import Step
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.conventions.gguf_converter import RULES, one_expert, original_shape, steps_for
from ckptscope.model.settings.gguf import ARCHITECTURE

_LAYER = re.compile(r"(?<=blk\.)\d{1,6}")
_ONLY_WITH_GATES = re.compile(r"\{(_\w+)\}")  # in a name of the table


@dataclass(frozen=True)
class Restored:
    """A tensor as transformers has it, and the converter's steps that were undone to get it."""

    name: str
    values: Tensor
    undone: tuple[Step, ...]


def has_rules(architecture: str) -> bool:
    """Return whether both the names and the converter's changes are known for an architecture."""
    return architecture in RULES and architecture in _tables()


def restore(tensor: Tensor, metadata: Mapping[str, Any], has_gates: bool) -> list[Restored] | None:
    """Return what a GGUF's tensor was made from, which for a stack of experts is several.

    Args:
        tensor: Under its name in the GGUF.
        metadata: The GGUF's.
        has_gates: Whether its feed-forward layers are gated, which changes some names.

    Returns:
        None where there is no rule for the tensor.
    """
    name = _original_name(tensor.name, str(metadata.get(ARCHITECTURE)), has_gates)
    if name is None:
        return None
    if "{e}" in name:
        return _unstacked(tensor, name) or None

    shape = original_shape(tensor.name, tensor.shape, metadata)
    steps = steps_for(tensor.name, shape, tensor.shape, metadata)
    values = tensor
    for step in reversed(steps):
        values = derive.undone(values, step, shape)
    if tensor.name.endswith("shexp.weight") and len(shape) == 1:  # a gate with one output
        values = derive.reshaped(values, 1, *shape)
    return [Restored(name, values, steps)]


def _original_name(name: str, architecture: str, has_gates: bool) -> str | None:
    """Return transformers' name for a tensor, with `{e}` where an expert's number goes."""
    names = _names_of(architecture)
    general = _LAYER.sub("{i}", name)
    module, _, leaf = general.rpartition(".")
    if general in names:
        original = names[general]
    elif module in names:
        original = f"{names[module]}.{leaf}"
    else:
        return None
    if layer := _LAYER.search(name):
        original = original.replace("{i}", layer[0])
    return _ONLY_WITH_GATES.sub(r"\1" if has_gates else "", original)


def _unstacked(stack: Tensor, name: str) -> list[Restored]:
    if len(stack.shape) != 3:
        return []
    experts = []
    for number in range(stack.shape[0]):
        step = one_expert(stack.shape, number)
        values = derive.applied(stack, step)
        experts.append(Restored(name.replace("{e}", str(number)), values, (step,)))
    return experts


def _names_of(architecture: str) -> dict[str, str]:
    table = _tables()[architecture]
    if "like" in table:
        return _names_of(table["like"]) | table
    return table


@cache
def _tables() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
