"""Finds where a base stores a parameter that an adapter targets, and makes the update for that.

transformers holds a layer's experts as one stack, of experts × rows × columns, and most often
saves each expert's matrices apart. The architecture tables say how.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from ckptscope.architectures.architecture import Architecture, Arrival
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.core.formatting import clip, natural_order, plural, shape_text
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Adapter, Update
from ckptscope.model.adapters.errors import ShapeError, UnmergeableError
from ckptscope.model.adapters.placing import BaseNames, spellings_of
from ckptscope.model.adapters.target_parameters import was_inputs_first
from ckptscope.model.model import Model


class _Part(NamedTuple):
    """A stored tensor, and what it holds of a stack: these rows of these experts."""

    name: str
    experts: range
    rows: range
    is_transposed: bool = False


class _Stack(NamedTuple):
    """A parameter's shape in the model, and the stored tensors that the loader makes it of."""

    shape: Shape
    parts: Sequence[_Part]


class Stacks:
    """The parameters of one base that one adapter targets."""

    def __init__(
        self, adapter: Adapter, base: Mapping[str, Tensor], model: Model, base_names: BaseNames
    ) -> None:
        self._adapter = adapter
        self._base = base
        self._model = model
        self._base_names = base_names

    def products(self, update: Update) -> dict[str, Tensor] | None:
        """Return an update, unscaled, for each stored tensor. None if the base lacks its target.

        Raises:
            ShapeError: It doesn't fit the parameter.
            UnmergeableError: How it lies in the stored tensors isn't known.
        """
        stack = self._stacks[update.module]
        if stack is None:
            return None
        is_inputs_first = self._is_inputs_first(update, stack.shape)
        products = {}
        for part in stack.parts:
            matrices = [_product(update, own, part, is_inputs_first) for own in part.experts]
            joined = derive.concatenated(matrices, 0)
            products[part.name] = derive.reshaped(joined, *self._base[part.name].shape)
        return products

    def _is_inputs_first(self, update: Update, shape: Shape) -> bool:
        """Return whether an update must be transposed. PEFT's releases differ in that."""
        orders = _orders_that_fit(update, shape)
        if not orders:
            experts = plural(update.experts, "matrix", "matrices")
            needed = f"{experts} of {shape_text(update.sides)}"
            raise ShapeError(f"is for {needed}, and the base has {shape_text(shape)}")
        if len(orders) > 1:  # it is square, but another stack of its module may show the order
            orders = self._orders_by_module[_module_of(update)]
        if len(orders) == 1:
            return True in orders

        by_release = None
        if self._model.architecture:
            by_release = was_inputs_first(self._adapter.config, self._model.settings.model_type)
        if by_release is None:
            raise UnmergeableError(
                f"the experts of {clip(update.module)} are square, and nothing shows which way "
                "round its release of PEFT added the update"
            )
        return by_release

    @cached_property
    def _orders_by_module(self) -> dict[str, set[bool]]:
        orders: dict[str, set[bool]] = defaultdict(lambda: {False, True})
        for update in self._adapter.updates:
            if stack := self._stacks.get(update.module):
                orders[_module_of(update)] &= _orders_that_fit(update, stack.shape)
        return orders

    @cached_property
    def _stacks(self) -> dict[str, _Stack | None]:
        names = [update.module for update in self._adapter.updates if update.is_parameter]
        return {name: self._find(name) for name in names}

    def _find(self, name: str) -> _Stack | None:
        architecture = self._model.architecture
        arrival = architecture and self._arrival_of(name, architecture.base_prefix)
        if architecture and arrival and arrival.is_converted:
            return self._converted(name, arrival, architecture)
        stored = arrival.stored[0] if arrival else self._base_names.find(name)
        if stored:
            shape = self._base[stored].shape
            return _Stack(shape, [_whole_part(stored, shape)])
        if not self._arrivals:
            raise UnmergeableError(
                f"the base has no {clip(name)}, and its class, which may build that from other "
                "tensors, is not known"
            )
        return None

    @cached_property
    def _arrivals(self) -> dict[str, Arrival]:
        """What the loader fills each of the model's tensors with. Empty if that isn't known."""
        if self._model.architecture is None:
            return {}
        shapes = {tensor.name: tensor.shape for tensor in self._model.tensors}
        try:
            return self._model.architecture.arrivals(shapes)[0]
        except (NotKnownError, RefusedError):
            return {}

    def _arrival_of(self, name: str, prefix: str) -> Arrival | None:
        """Return what fills a parameter, which a class with or without a head may have named."""
        for spelling in spellings_of(name):
            for own in (spelling, spelling.removeprefix(f"{prefix}."), f"{prefix}.{spelling}"):
                if own in self._arrivals:
                    return self._arrivals[own]
        return None

    def _converted(self, name: str, arrival: Arrival, architecture: Architecture) -> _Stack:
        """Return a stack that the loader makes by stacking, joining or transposing tensors."""
        if arrival.shape is None:
            raise UnmergeableError(f"the base's tensors for {clip(name)} don't make one stack")
        loading = architecture.on_load()
        by_source = defaultdict(list)
        operations = []
        for stored in sorted(arrival.stored, key=natural_order):
            if found := loading.fusion_of(loading.renamed(stored)):
                fusion, match = found
                by_source[match.source].append(stored)
                operations = fusion.operations
        sources = [by_source[source] for source in sorted(by_source)]

        match operations:
            case [["stack", 0]] | [["stack", 0], ["concatenate", 1]] | [["concatenate", 1]]:
                return _Stack(arrival.shape, self._joined_parts(sources))
            case [["transpose", 1, 2, unless_right]]:
                stored = arrival.stored[0]
                is_right = unless_right and self._base[stored].shape == arrival.shape
                part = _whole_part(stored, arrival.shape)._replace(is_transposed=not is_right)
                return _Stack(arrival.shape, [part])
        raise UnmergeableError(f"ckptscope can't follow how transformers makes {clip(name)}")

    def _joined_parts(self, sources: Sequence[Sequence[str]]) -> list[_Part]:
        """Return the parts of a stack whose sources, such as gate and up, follow one another."""
        parts = []
        first_row = 0
        for names in sources:
            *experts, row_count, _ = self._base[names[0]].shape
            rows = range(first_row, first_row + row_count)
            first_row = rows.stop
            if experts:
                parts.append(_Part(names[0], range(experts[0]), rows))
                continue
            for expert, name in enumerate(names):
                parts.append(_Part(name, range(expert, expert + 1), rows))
        return parts


def _module_of(update: Update) -> str:
    return update.module.rpartition(".")[0]


def _whole_part(name: str, shape: Shape) -> _Part:
    """Return the part that is all of a stack. A plain matrix counts as one expert."""
    experts, rows, _ = (1, 1, 1, *shape)[-3:]
    return _Part(name, range(experts), range(rows))


def _orders_that_fit(update: Update, shape: Shape) -> set[bool]:
    """Return the values of `is_inputs_first` with which an update has a parameter's shape."""
    outputs, inputs = update.sides
    if len(update.down.shape) != 2:  # a convolution's
        return set()
    if shape == (outputs, inputs) and update.experts == 1:
        return {False}
    shapes = {False: (update.experts, outputs, inputs), True: (update.experts, inputs, outputs)}
    return {order for order, own in shapes.items() if own == shape}


def _product(update: Update, expert: int, part: _Part, is_inputs_first: bool) -> Tensor:
    """Return what an update adds to one expert's matrix in a stored tensor."""
    outputs, _ = update.sides
    # The experts follow one another in the down half, and take turns in the up half's columns.
    down = derive.narrowed(update.down, 0, expert * update.rank, update.rank)
    by_expert = derive.reshaped(update.up, outputs, update.rank, update.experts)
    up = derive.reshaped(derive.narrowed(by_expert, 2, expert, 1), outputs, update.rank)

    left, right = up, down
    if is_inputs_first:
        left, right = derive.transposed(down), derive.transposed(up)
    left = derive.narrowed(left, 0, part.rows.start, len(part.rows))
    if part.is_transposed:
        left, right = derive.transposed(right), derive.transposed(left)
    return derive.product(left, right)
