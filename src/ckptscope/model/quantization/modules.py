"""Finds the tensors that lie in a quantized weight's module, and that its scheme doesn't claim."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator

from ckptscope.core.tensors import Tensor
from ckptscope.model.quantization.records import Quantized

# Parameters that a layer has whether or not it is quantized.
_OWN_PARAMETERS = ("bias", "e_score_correction_bias", "expert_bias")
# These describe a layer's activations or the attention cache, and have no part in its weight.
_ACTIVATION_STATE = re.compile(
    r"(input|output|activation|[kvq]|kv|prob)_(scale|global_scale|zero_point)|[kv]_bias"
    r"|input_scale_ub|scale_input|qscale_act|comfy_quant|scaled_fp8"
)
_LONGEST_ENDING = 60


def module_of(name: str) -> str:
    """Return a tensor's name up to and with its last dot."""
    module, dot, _ = name.rpartition(".")
    return module + dot


def is_module_prefix(stem: str) -> bool:
    """Return whether the start of a name ends between two levels, or is empty."""
    return not stem or stem.endswith(".")


def _prefixes_of(weight_name: str) -> tuple[str, ...]:
    """Return how the names of a weight's companions start.

    A module with several weights, as stacked experts have, names them after each weight.
    """
    module = module_of(weight_name)
    if weight_name == module + "weight":
        return (module,)
    return weight_name + "_", weight_name + "."


def is_own_parameter(ending: str) -> bool:
    """Return whether a layer has a tensor of this name though it is not quantized."""
    return ending in _OWN_PARAMETERS


def is_activation_state(ending: str) -> bool:
    """Return whether a module's tensor describes its activations, and not its weight."""
    return _ACTIVATION_STATE.fullmatch(ending) is not None


class Modules:
    """The quantized weights that have been found, and the tensors that are left over."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.weights: dict[str, Quantized] = {}  # by the name of the packed tensor
        self._unclaimed = {tensor.name: tensor for tensor in tensors}
        self._owners: dict[str, str] = {}  # a prefix, and its weight's packed tensor
        self._packed_names: dict[str, str] = {}  # a weight's name, and its packed tensor

    def add(self, weights: Iterable[Quantized]) -> None:
        """Claim these weights' tensors.

        Of two with one name or one packed tensor, the earlier is kept. The later one's tensors are
        then among its extras, which keep it from being decoded.
        """
        for weight in weights:
            if weight.packed.name in self.weights or weight.name in self._packed_names:
                continue
            self.weights[weight.packed.name] = weight
            self._packed_names[weight.name] = weight.packed.name
            for part in (weight.packed, *weight.companions):
                self._unclaimed.pop(part.name, None)
            for prefix in _prefixes_of(weight.name):
                self._owners.setdefault(prefix, weight.packed.name)

    def unclaimed(self) -> list[Tensor]:
        """Return the tensors that are not part of any quantized weight."""
        return list(self._unclaimed.values())

    def outside(self) -> list[Tensor]:
        """Return the tensors that are in no quantized weight's module."""
        return [
            tensor
            for name, tensor in self._unclaimed.items()
            if _prefix_among(self._owners, name) is None
        ]

    def extras(self) -> dict[str, dict[str, Tensor]]:
        """Return each module's unclaimed tensors, by packed tensor and by the end of their name."""
        extras: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self._unclaimed.items():
            prefix = _prefix_among(self._owners, name)
            if name in self._packed_names:  # it has the name of a weight that is packed elsewhere
                extras[self._packed_names[name]][name.removeprefix(module_of(name))] = tensor
            elif prefix is not None:
                extras[self._owners[prefix]][name.removeprefix(prefix)] = tensor
        return extras


def _prefix_among(prefixes: Container[str], name: str) -> str | None:
    return next((prefix for prefix in _possible_prefixes(name) if prefix in prefixes), None)


def _possible_prefixes(name: str) -> Iterator[str]:
    """Yield prefixes, the longest first: within the last level, the module, and its parent."""
    module = module_of(name)
    start = max(len(module), len(name) - _LONGEST_ENDING)
    for end in range(len(name) - 1, start, -1):
        if name[end] == "_":
            yield name[: end + 1]
    yield module
    if parent := module_of(module.removesuffix(".")):
        yield parent
