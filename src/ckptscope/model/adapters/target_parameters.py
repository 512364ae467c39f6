"""Reads PEFT's `target_parameters`: which parameter each update is for, and how it lies.

PEFT wraps a module once for each such parameter, and names the update after the module alone. The
module's first parameter is wrapped first, so its update has the most levels of `base_layer`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptscope.core.formatting import clip
from ckptscope.model.adapters.adapter import Adapter
from ckptscope.model.adapters.peft_config import endings
from ckptscope.model.adapters.tensor_names import Pieces
from ckptscope.model.names import has_row_for_each_token

OPTION = "target_parameters"
WRAPPED = ".base_layer"

# The order in which transformers' modules of experts have their stacks.
_STACK_ORDER = ("gate_up_proj", "gate_proj", "up_proj", "down_proj")
# The model types whose experts say `is_transposed`.
_TRANSPOSED_TYPES = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")
_RELEASE = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})(.*)")
_FIRST_TO_SWAP = (0, 19, 0)  # it swapped the halves' sides for transposed experts alone
_FIRST_WITH_CURRENT_ORDER = (0, 19, 1)  # it swaps them for all the others


class Targets(NamedTuple):
    """An adapter's pieces, by what they update.

    Attributes:
        pieces: Under a module's name, or under a parameter's whole name.
        parameters: Those of these names that are a parameter's.
        doubt: Why the parameter of some update is not known.
    """

    pieces: dict[str, Pieces]
    parameters: set[str]
    doubt: str | None


def name_targets(adapter: Adapter, modules: Mapping[str, Pieces]) -> Targets:
    """Rename the updates that are for a parameter after that parameter."""
    layers_by_module = defaultdict(list)
    for layer in sorted(modules, key=len, reverse=True):
        layers_by_module[unwrapped(layer)].append(layer)

    renamed: dict[str, str] = {}
    doubt = None
    for module, layers in layers_by_module.items():
        parameters = _parameters_of(module, adapter)
        if not parameters and layers == [module]:
            continue
        depths = range(len(parameters) - 1, -1, -1)
        has_known_order = len(parameters) == 1 or set(parameters) <= set(_STACK_ORDER)
        if has_known_order and layers == [module + WRAPPED * depth for depth in depths]:
            names = (f"{module}.{parameter}" for parameter in parameters)
            renamed.update(zip(layers, names, strict=True))
        else:
            doubt = f"nothing shows which parameter of {clip(module)} each update is for"
    pieces = {renamed.get(layer, layer): own for layer, own in modules.items()}
    return Targets(pieces, set(renamed.values()), doubt)


def unwrapped(layer: str) -> str:
    """Return a module's name without the levels that PEFT's wrappers add."""
    while layer.endswith(WRAPPED):
        layer = layer.removesuffix(WRAPPED)
    return layer


def _parameters_of(module: str, adapter: Adapter) -> list[str]:
    """Return the parameters that the config would pick in a module that has them, in order."""
    listed = adapter.config.get(OPTION)
    if not isinstance(listed, list) or adapter.is_target(module):
        return []
    parameters = set()
    for target in map(str, listed):
        parent, _, parameter = target.rpartition(".")
        if not parent or parent in endings(module):
            parameters.add(parameter)
    if "weight" in parameters:  # as a router's, which has no stacks beside it
        return ["weight"]
    if has_row_for_each_token(f"{module}.weight"):  # PEFT leaves a tied one off its targets
        return []
    known = [parameter for parameter in _STACK_ORDER if parameter in parameters]
    return known + sorted(parameters.difference(known))


def is_transposed(model_type: object) -> bool:
    """Return whether current PEFT has an update's inputs first, for this model type's experts."""
    return model_type in _TRANSPOSED_TYPES


def was_inputs_first(config: Mapping[str, Any], model_type: object) -> bool | None:
    """Return whether the PEFT that saved an adapter had the inputs first; None if not known."""
    found = _RELEASE.fullmatch(str(config.get("peft_version")))
    if found is None:
        return None
    *numbers, suffix = found.groups()
    release = tuple(map(int, numbers))
    if suffix and release <= _FIRST_WITH_CURRENT_ORDER:  # a build from between two releases
        return None
    if release < _FIRST_TO_SWAP:
        return True
    if release == _FIRST_TO_SWAP:
        return not is_transposed(model_type)
    return is_transposed(model_type)
