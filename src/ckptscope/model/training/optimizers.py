"""A torch optimizer's saved state, and the parameter that each part of it belongs to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.core.formatting import natural_order
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model.names import layer_of
from ckptscope.model.roles import is_buffer

_STATE = re.compile(r"(|.*\.)state\.(\d{1,9})\.(\w+)", re.S)
_SHAPED_LIKE_THE_PARAMETER = (
    "exp_avg",
    "exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "sum",
    "exp_inf",
)
_AVERAGED_COPY = re.compile(r"(?i)(^|\.)(\w+_)?(ema|swa)(_\w+)?\.")
# The order in which Llama and the models derived from it define a layer's matrices.
_LLAMA_LAYER = re.compile(
    r"(?:.*\.)?model\.layers\.(\d{1,9})\.(?:self_attn|mlp)\.(q|k|v|o|gate|up|down)_proj\.(weight|lora_[AB]\.weight)"
)
_LLAMA_ORDER = ("q", "k", "v", "o", "gate", "up", "down")


class Optimizer(NamedTuple):
    slots: dict[int, dict[str, Tensor]]  # by a parameter's number: `exp_avg`, `step` and the like
    groups: list[dict[str, Any]]

    def shape_of(self, number: int) -> Shape | None:
        """None for a parameter that has no state yet, or only a factored one."""
        slots = self.slots.get(number, {})
        return next(
            (slots[name].shape for name in _SHAPED_LIKE_THE_PARAMETER if name in slots), None
        )

    @property
    def shapes(self) -> Counter[Shape]:
        return Counter(
            shape for number in self.slots if (shape := self.shape_of(number)) is not None
        )


def optimizers_in(tensors: Iterable[Tensor], metadata: Mapping[str, Any]) -> list[Optimizer]:
    """The tensors have their whole names."""
    found = {
        root: Optimizer(defaultdict(dict), groups)
        for root, groups in _parameter_groups(metadata, "")
    }
    for tensor in tensors if found else ():
        if (state := _STATE.fullmatch(tensor.name)) and state[1] in found:
            found[state[1]].slots[int(state[2])][state[3]] = tensor
    return list(found.values())


def _parameter_groups(value: object, path: str) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    table = dict(enumerate(value[:100])) if type(value) is list else value
    if isinstance(table, dict) and path.count(".") < 4:
        if isinstance(groups := table.get("param_groups"), list):
            yield path, [group for group in groups if isinstance(group, dict)]
        else:
            for key, item in table.items():
                yield from _parameter_groups(item, f"{path}{key}.")


def parameters_among(weights: Iterable[Tensor]) -> list[Tensor]:
    """Those that an optimizer may have: each tied one once, and no buffer or averaged copy."""
    return [
        t
        for t in weights
        if t.dtype.holds_reals and not (t.alias_of or is_buffer(t) or _AVERAGED_COPY.search(t.name))
    ]


def state_names(
    optimizers: Iterable[Optimizer], parameters: Sequence[Tensor], in_order: bool
) -> dict[str, str]:
    """`exp_avg of fc.weight` for a stored name, wherever that is certain.

    `in_order` says that the parameters are in the model's order, which safetensors doesn't keep.
    """
    names: dict[str, str] = {}
    for optimizer in optimizers:
        owners = _stated(optimizer) or (_by_order if in_order else _by_shape)(optimizer, parameters)
        names |= {
            tensor.name: f"{slot} of {owner}"
            for number, owner in owners.items()
            for slot, tensor in optimizer.slots.get(number, {}).items()
        }
    return names


def _numbers(group: Mapping[str, Any]) -> list[int]:
    numbers = group.get("params")
    return (
        [number for number in numbers if type(number) is int] if isinstance(numbers, list) else []
    )


def _stated(optimizer: Optimizer) -> dict[int, str]:
    named = (group for group in optimizer.groups if isinstance(group.get("param_names"), list))
    return {
        number: str(name)
        for group in named
        for number, name in zip(_numbers(group), group["param_names"], strict=False)
    }


def _by_order(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[int, str]:
    """A group lists some parameters in their order. Its earliest and latest fit must agree."""
    owners: dict[int, str] = {}
    for _ in range(2):  # what one group is sure of leaves less choice for the others
        for numbers in map(_numbers, optimizer.groups):
            others = {owners[number] for number in owners.keys() - set(numbers)}
            free = [tensor for tensor in parameters if tensor.name not in others]
            shapes = list(map(optimizer.shape_of, numbers))
            earliest, latest = _fit(shapes, free), _fit(shapes[::-1], free[::-1])[::-1]
            if len(earliest) < len(numbers):
                return {}
            owners |= {n: a for n, a, b in zip(numbers, earliest, latest, strict=True) if a == b}
    return owners if len(set(owners.values())) == len(owners) else {}


def _fit(shapes: Iterable[Shape | None], parameters: Iterable[Tensor]) -> list[str]:
    left = iter(parameters)
    found = (next((t.name for t in left if shape in (None, t.shape)), None) for shape in shapes)
    return list(filter(None, found))


def _by_shape(optimizer: Optimizer, parameters: Sequence[Tensor]) -> dict[int, str]:
    """Parameters of one shape and one group, whose order follows from their layers' numbers."""
    names: dict[Shape | None, list[str]] = defaultdict(list)
    for tensor in parameters:
        names[tensor.shape].append(tensor.name)
    owners: dict[int, str] = {}
    for group in optimizer.groups:
        numbers: dict[Shape | None, list[int]] = defaultdict(list)
        for number in _numbers(group):
            numbers[optimizer.shape_of(number)].append(number)
        for shape, alike in numbers.items():
            if len(alike) == len(ordered := _in_defined_order(names[shape])) == len(names[shape]):
                owners |= zip(alike, ordered, strict=True)
    return owners


def _in_defined_order(names: Sequence[str]) -> list[str]:
    """Nothing where that can't be known."""
    if (
        len({layer.part if (layer := layer_of(name)) else name for name in names}) == 1
        and len({re.sub(r"\d+", "", name) for name in names}) == 1
    ):
        return sorted(names, key=natural_order)
    found = list(filter(None, map(_LLAMA_LAYER.fullmatch, names)))
    if (
        len(
            {
                (item.string[: item.start(1)], item[2] in _LLAMA_ORDER[:4] or item[3] != "weight")
                for item in found
            }
        )
        != 1
    ):
        return []
    return [
        item.string
        for item in sorted(
            found, key=lambda item: (int(item[1]), _LLAMA_ORDER.index(item[2]), item[3])
        )
    ]
