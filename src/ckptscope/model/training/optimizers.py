"""Finds a torch optimizer's saved state, and the parameter that each part of it belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckptscope.core.formatting import natural_order
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model.names import layer_of
from ckptscope.model.roles import is_buffer

# What follows `state.`: a parameter's number or name, and a slot. bitsandbytes nests its own.
_STATE = re.compile(r"(?P<key>.+?)(\.__bnb_optimizer_quant_state__)?\.(?P<slot>\w+)", re.S)
# A distributed checkpoint flattens the groups into keys, by their number or by each parameter.
_FLATTENED_GROUP = re.compile(r"(?P<prefix>|.*?\.)param_groups\.(?P<group>.+)\.(?P<key>\w+)", re.S)
_SHAPED_LIKE_THE_PARAMETER = (
    "exp_avg",
    "exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "sum",
    "exp_inf",
    "state1",
)
_AVERAGED_COPY = re.compile(r"(?i)(^|\.)(\w+_)?(ema|swa)(_\w+)?\.")
_DEEPEST = 3  # levels, of an optimizer's path
_MOST_ITEMS = 100  # of a list, that are searched for optimizers

_LLAMA_MATRIX = re.compile(
    r"((?:.*\.)?model\.layers\.)(\d{1,9})\.(?:self_attn|mlp)"
    r"\.(q|k|v|o|gate|up|down)_proj\.(weight|lora_[AB]\.weight)"
)
# The order in which Llama and the models derived from it define a layer's matrices.
_MLP_PROJECTIONS = ("gate", "up", "down")
_LLAMA_ORDER = ("q", "k", "v", "o", *_MLP_PROJECTIONS)


@dataclass(frozen=True)
class Optimizer:
    """The state dict of a torch optimizer, which knows its parameters by number or by name."""

    slots: dict[int | str, dict[str, Tensor]]  # by parameter: `exp_avg`, `step` and the like
    groups: list[dict[str, Any]]

    def shape_of(self, key: int | str) -> Shape | None:
        """Return a parameter's shape; None if it has no state yet, or only a factored one."""
        slots = self.slots.get(key, {})
        for name in _SHAPED_LIKE_THE_PARAMETER:
            if name in slots:
                return slots[name].shape
        return None

    @property
    def shapes(self) -> Counter[Shape]:
        """How many of its parameters are known to have each shape."""
        shapes = map(self.shape_of, self.slots)
        return Counter(shape for shape in shapes if shape is not None)


def optimizers_in(tensors: Iterable[Tensor], metadata: Mapping[str, Any]) -> list[Optimizer]:
    """Return the optimizers in a checkpoint, given its tensors under their whole paths."""
    groups_by_prefix = _flattened_groups(metadata) | dict(_parameter_groups(metadata, ""))
    optimizers = {
        f"{prefix}state.": Optimizer(defaultdict(dict), groups)
        for prefix, groups in groups_by_prefix.items()
    }
    if not optimizers:
        return []
    for tensor in tensors:
        for prefix, optimizer in optimizers.items():
            if not tensor.name.startswith(prefix):
                continue
            if found := _STATE.fullmatch(tensor.name, len(prefix)):
                key = found["key"]
                is_number = re.fullmatch(r"[0-9]{1,9}", key)
                optimizer.slots[int(key) if is_number else key][found["slot"]] = tensor
    return list(optimizers.values())


def _flattened_groups(metadata: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Return the `param_groups` that lie in flat keys, by the prefix of their optimizer's names."""
    groups: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
    for path, value in metadata.items():
        if "param_groups." in path and (found := _FLATTENED_GROUP.fullmatch(path)):
            groups[found["prefix"]][found["group"]][found["key"]] = value
    return {prefix: list(own.values()) for prefix, own in list(groups.items())[:_MOST_ITEMS]}


def _parameter_groups(value: object, prefix: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    """Yield each `param_groups` in nested metadata, with the prefix of its optimizer's names."""
    if type(value) is list:
        value = dict(enumerate(value[:_MOST_ITEMS]))
    if not isinstance(value, dict) or prefix.count(".") > _DEEPEST:
        return
    groups = value.get("param_groups")
    if isinstance(groups, list):
        yield prefix, [group for group in groups if isinstance(group, dict)]
        return
    for key, item in value.items():
        yield from _parameter_groups(item, f"{prefix}{key}.")


def parameters_among(weights: Iterable[Tensor]) -> list[Tensor]:
    """Return those that an optimizer may have: each tied one once, and no buffer or average."""
    return list(filter(_is_trainable, weights))


def _is_trainable(tensor: Tensor) -> bool:
    if not tensor.dtype.holds_reals or tensor.alias_of:
        return False
    return not is_buffer(tensor) and not is_named_as_average(tensor.name)


def is_named_as_average(name: str) -> bool:
    """Return whether a tensor lies in a module with a name such as `ema` or `unet_ema`."""
    return _AVERAGED_COPY.search(name) is not None


def state_names(
    optimizers: Iterable[Optimizer], parameters: Sequence[Tensor], in_order: bool
) -> dict[str, str]:
    """Return a name like `exp_avg of fc.weight` for each stored name, wherever that is certain.

    Args:
        optimizers: Those whose state is to be named.
        parameters: The model's, as `parameters_among` gives them.
        in_order: Whether those are in the model's order, which safetensors doesn't keep.
    """
    names = {}
    for optimizer in optimizers:
        for key, owner in _owners(optimizer, parameters, in_order).items():
            for slot, tensor in optimizer.slots.get(key, {}).items():
                names[tensor.name] = f"{slot} of {owner}"
    return names


def _owners(
    optimizer: Optimizer, parameters: Sequence[Tensor], in_order: bool
) -> Mapping[Any, str]:
    """Return the name of the parameter that each key stands for, where that is certain."""
    if named := [key for key in optimizer.slots if isinstance(key, str)]:
        return dict(zip(named, named, strict=True))
    if stated := _stated_owners(optimizer):
        return stated
    if in_order:
        return _owners_by_order(optimizer, parameters)
    return _owners_by_shape(optimizer, parameters)


def _numbers_in(group: Mapping[str, Any]) -> list[int]:
    """Return the numbers of a group's parameters."""
    numbers = group.get("params")
    if not isinstance(numbers, list):
        return []
    return [number for number in numbers if type(number) is int]


def _stated_owners(optimizer: Optimizer) -> dict[int, str]:
    """Return the names that an optimizer saved, as it does if it was given named parameters."""
    owners: dict[int, str] = {}
    for group in optimizer.groups:
        names = group.get("param_names")
        if isinstance(names, list):
            owners.update(zip(_numbers_in(group), map(str, names), strict=False))
    return owners


def _owners_by_order(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[int, str]:
    """Match each group's shapes against the parameters. A group lists some of those, in order.

    A number's owner is certain where the earliest and the latest match agree on it.
    """
    owners: dict[int, str] = {}
    for _ in range(2):  # what one group is sure of leaves less choice for the others
        for group in optimizer.groups:
            numbers = _numbers_in(group)
            taken = {owners[number] for number in owners.keys() - set(numbers)}
            free = [tensor for tensor in parameters if tensor.name not in taken]
            shapes = [optimizer.shape_of(number) for number in numbers]
            earliest = _earliest_match(shapes, free)
            if len(earliest) < len(numbers):
                return {}
            latest = _earliest_match(shapes[::-1], free[::-1])[::-1]
            for number, first, last in zip(numbers, earliest, latest, strict=True):
                if first == last:
                    owners[number] = first
    if len(set(owners.values())) < len(owners):
        return {}
    return owners


def _earliest_match(shapes: Sequence[Shape | None], parameters: Iterable[Tensor]) -> list[str]:
    """Return the first parameters that have these shapes in turn, as far as there are any."""
    names: list[str] = []
    for tensor in parameters:
        if len(names) == len(shapes):
            break
        wanted = shapes[len(names)]
        if wanted is None or wanted == tensor.shape:
            names.append(tensor.name)
    return names


def _owners_by_shape(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[int, str]:
    """Match the parameters of one shape, where one group has them all and their order is known."""
    names_by_shape: dict[Shape | None, list[str]] = defaultdict(list)
    for tensor in parameters:
        names_by_shape[tensor.shape].append(tensor.name)

    owners: dict[int, str] = {}
    for group in optimizer.groups:
        numbers_by_shape: dict[Shape | None, list[int]] = defaultdict(list)
        for number in _numbers_in(group):
            numbers_by_shape[optimizer.shape_of(number)].append(number)
        for shape, numbers in numbers_by_shape.items():
            names = names_by_shape[shape]
            ordered = _in_defined_order(names)
            if len(numbers) == len(names) == len(ordered):
                owners.update(zip(numbers, ordered, strict=True))
    return owners


def _in_defined_order(names: Sequence[str]) -> list[str]:
    """Return the names whose order in the model is known, in that order."""
    if _is_one_part_of_each_layer(names):
        return sorted(names, key=natural_order)
    return _in_llama_order(names)


def _is_one_part_of_each_layer(names: Sequence[str]) -> bool:
    """Return whether these names differ only in the numbers of their layers."""
    parts = set()
    for name in names:
        layer = layer_of(name)
        parts.add(layer.part if layer else name)
    without_digits = {re.sub(r"\d+", "", name) for name in names}
    return len(parts) == 1 and len(without_digits) == 1


def _in_llama_order(names: Sequence[str]) -> list[str]:
    """Return those that are a Llama's matrices, in the order in which it defines them.

    It gives none if they are of several stacks, or mix the MLP's own weights with others.
    """
    places = {}
    sorts = set()
    for name in names:
        if found := _LLAMA_MATRIX.fullmatch(name):
            stack, layer, projection, leaf = found.groups()
            places[name] = (int(layer), _LLAMA_ORDER.index(projection), leaf)
            is_mlp_weight = projection in _MLP_PROJECTIONS and leaf == "weight"
            sorts.add((stack, is_mlp_weight))
    if len(sorts) != 1:
        return []
    return sorted(places, key=places.__getitem__)
