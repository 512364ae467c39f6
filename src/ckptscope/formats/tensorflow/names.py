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
# A variable's key is the shortest path to it, which may lead through Keras 3's optimizer.
_TRAINED = re.compile(r".*/_trainable_variables/\d+")
_STATE = re.compile(r".*(moving_mean|moving_variance|/\.ATTRIBUTES/table-(keys|values))")
# Like an optimizer's state, these are only for training, and other formats don't have them.
_TRAINERS = re.compile(r".*seed_generator_state|(.*/)?keras_api/metrics/.*")
_RUNNING_SUMS = ("mean", "variance", "total")  # of a `Normalization` or a metric, beside `count`


def with_names(tensors: Mapping[str, Tensor], own_names: Mapping[str, str]) -> list[Tensor]:
    """Return the tensors with their names and roles.

    Args:
        tensors: By their keys.
        own_names: By key, the name that each variable had, as far as the file says.
    """
    uses = Counter(own_names.values())
    state = _state_among([key.removesuffix(_VALUE) for key in tensors]) | _state_among(uses)
    named = []
    for key, tensor in tensors.items():
        name = key.removesuffix(_VALUE)
        own_name = own_names.get(key, "")
        is_counter = tensor.shape == () and not tensor.dtype.holds_reals
        role = Role.WEIGHT
        if _is_optimizers(name, tensors) or any(map(_TRAINERS.fullmatch, (name, own_name))):
            role = Role.OPTIMIZER
        elif is_counter or name in state or own_name in state:
            role = Role.BUFFER
        is_numbered = role is not Role.OPTIMIZER and _NUMBERED.search(name)
        if is_numbered and own_name and uses[own_name] == 1:
            name = own_name
        named.append(tensor._replace(name=name, role=role))
    return named


def _state_among(names: Collection[str]) -> set[str]:
    """Return the names of variables that a model keeps and doesn't train."""
    state = set(filter(_STATE.fullmatch, names))
    known = set(names)
    for name in names:
        layer, slash, word = name.rpartition("/")
        counter = f"{layer}{slash}count"
        if word in _RUNNING_SUMS and counter in known:
            state |= {name, counter}
    return state


def _is_optimizers(name: str, keys: Collection[str]) -> bool:
    variable, _, suffix = name.rpartition("/")
    is_slot = _SLOT in name or (variable in keys and _SLOT_SUFFIX.fullmatch(suffix))
    return bool(is_slot or (_OPTIMIZER.fullmatch(name) and not _TRAINED.fullmatch(name)))
