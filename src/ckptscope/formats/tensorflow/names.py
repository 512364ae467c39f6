"""Gives a checkpoint's tensors the names that their users know, and tells what each is for."""

import re
from collections import Counter
from collections.abc import Collection, Mapping

from ckptscope.core.tensors import Role, Tensor

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"  # ends the key of each variable since TensorFlow 2
_SLOT = "/.OPTIMIZER_SLOT/"
# Keras numbers what it tracks, so such a key says nothing. The variable's own name does.
_NUMBERED = re.compile(
    r"(^|/)(layer(_with_weights)?-\d+|(_operations|_layers|\w*variables)/\d+)(/|$)"
)
_OPTIMIZER = re.compile(r"(.*/)?\w*optimizer\w*/.*|global_step|save_counter|beta[12]_power(_\d+)?")
# What TensorFlow 1's optimizers, and BERT's own, add to the name of a variable.
_SLOT_SUFFIX = re.compile(
    r"(Adam|AdamW|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|LAMB|AdamWeightDecayOptimizer)(_\d+)?"
    r"|adam_[mv]|ExponentialMovingAverage"
)
_STATISTICS = ("moving_mean", "moving_variance")


def with_names(tensors: Mapping[str, Tensor], own_names: Mapping[str, str]) -> list[Tensor]:
    """Return the tensors with their names and roles.

    Args:
        tensors: By their keys.
        own_names: By key, the name that each variable had, as far as the file says.
    """
    uses = Counter(own_names.values())
    named = []
    for key, tensor in tensors.items():
        name = key.removesuffix(_VALUE)
        role = Role.OPTIMIZER if _is_optimizers(name, tensors) else Role.WEIGHT
        own_name = own_names.get(key)
        if role is Role.WEIGHT and _NUMBERED.search(name) and own_name and uses[own_name] == 1:
            name = own_name
        is_counter = tensor.shape == () and not tensor.dtype.holds_reals
        is_random_state = name.endswith("seed_generator_state")
        if role is Role.WEIGHT and (name.endswith(_STATISTICS) or is_counter or is_random_state):
            role = Role.BUFFER
        named.append(tensor._replace(name=name, role=role))
    return named


def _is_optimizers(name: str, keys: Collection[str]) -> bool:
    variable, _, suffix = name.rpartition("/")
    is_slot = _SLOT in name or (variable in keys and _SLOT_SUFFIX.fullmatch(suffix))
    return bool(is_slot or _OPTIMIZER.fullmatch(name))
