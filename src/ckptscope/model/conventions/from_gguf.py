"""From a GGUF back to transformers: its names, and its tensors before the converter's changes."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

from ckptscope.core.steps import Step
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.conventions.gguf_converter import RULES, one_expert, original_shape, steps_for
from ckptscope.model.settings.gguf import ARCHITECTURE

_LAYER = re.compile(r"(?<=blk\.)\d{1,6}")


class Restored(NamedTuple):
    name: str
    values: Tensor
    undone: tuple[Step, ...]


def restore(tensor: Tensor, metadata: Mapping[str, Any], has_gates: bool) -> list[Restored] | None:
    """Several, for a stack of experts. None where there is no rule for the tensor."""
    names, layer = _names_of(str(metadata.get(ARCHITECTURE))), _LAYER.search(tensor.name)
    general = _LAYER.sub("{i}", tensor.name)
    module, _, leaf = general.rpartition(".")
    name = names.get(general) or (module in names and f"{names[module]}.{leaf}")
    if not name:
        return None
    name = re.sub(r"\{(_\w+)\}", r"\1" * has_gates, name.replace("{i}", layer[0] if layer else ""))
    if "{e}" in name:
        experts = (
            (one_expert(tensor.shape, number) for number in range(tensor.shape[0]))
            if len(tensor.shape) == 3
            else ()
        )
        return [
            Restored(name.replace("{e}", str(number)), derive.applied(tensor, step), (step,))
            for number, step in enumerate(experts)
        ] or None
    shape = original_shape(tensor.name, tensor.shape, metadata)
    steps = steps_for(tensor.name, shape, tensor.shape, metadata)
    values = reduce(
        lambda values, step: derive.undone(values, step, shape), reversed(steps), tensor
    )
    if module.endswith("shexp") and len(shape) == 1 and leaf == "weight":  # a gate with one output
        values = derive.reshaped(values, 1, *shape)
    return [Restored(name, values, steps)]


def has_rules(architecture: str) -> bool:
    return architecture in RULES and architecture in _tables()


def _names_of(architecture: str) -> dict[str, str]:
    table = _tables()[architecture]
    return _names_of(table["like"]) | table if "like" in table else table


@cache
def _tables() -> dict[str, dict[str, str]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
