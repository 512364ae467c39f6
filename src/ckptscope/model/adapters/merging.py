"""A base's weights with an adapter applied, as lazy tensors; or why it doesn't fit."""

import re
from collections.abc import Collection, Mapping
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.formatting import plural, shape_text, some_of
from ckptscope.core.recipes import Operation
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat, Fault, Update
from ckptscope.model.adapters.axis_order import AxisOrder
from ckptscope.model.adapters.placing import Places, flat_name, prefix_fault
from ckptscope.model.adapters.ties import Tie, are_equal, find_tie, mirrored_halves
from ckptscope.model.collapsing import collapsed_names
from ckptscope.model.conventions.llama_cpp import LlamaCpp
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.model import Model
from ckptscope.model.names import (
    has_row_for_each_token,
    is_output_head,
    is_surely_token_embedding,
    layer_of,
)

LEAST_KEPT = 0.5  # of an update; rounding that keeps less has lost it
_ENCODER_AND_DECODER = re.compile(r"(.*\.)?shared\.weight")
_BLOCK_WORDS = (
    {"input_blocks", "double_blocks"},
    {"down_blocks", "transformer_blocks"},
)  # the original code's, and diffusers'


class Merged(NamedTuple):
    values: Tensor
    origin: Tensor | None  # what the update was added to; None for a tensor that is only replaced
    is_rescaled: bool = False  # by DoRA
    is_untied: bool = False  # the base ties it to another tensor, and the merged model can't


class Merge(NamedTuple):
    tensors: dict[str, Merged]  # by the base's name; the base may lack a task head
    config_changes: dict[str, Any]
    faults: list[Fault]
    not_checked: list[str]
    new_heads: list[str]  # tensors saved whole that the base's config doesn't describe


def merge(adapter: Adapter, model: Model, headers_only: bool = False) -> Merge:
    """Return what an adapter makes of a base model's weights.

    The only values that are read are the adapter's for a head that PEFT was asked to keep tied.
    With `headers_only`, which serves to tell whether it fits, those are taken to be equal.
    """
    model.refuse_unreadable_config()
    base = {tensor.name: tensor for tensor in model.tensors}
    if reason := _cannot_judge(adapter, base, isinstance(model.convention, LlamaCpp)):
        return Merge({}, {}, [], [reason], [])
    try:
        return _Merger(adapter, base, model, headers_only).merged()
    except _UnmergeableError as error:
        return Merge({}, {}, [], [str(error)], [])


def _cannot_judge(adapter: Adapter, base: Collection[str], is_gguf: bool) -> str | None:
    if adapter.not_applied:
        return adapter.not_applied
    if is_gguf != (adapter.convention is AdapterFormat.GGUF):
        return "one of the adapter and the base is a GGUF, and the other is not"
    if len(adapter.updates) < len(adapter.targets) and not adapter.faults:
        return "ckptscope can't apply updates to stacked experts"
    if adapter.convention in (AdapterFormat.KOHYA, AdapterFormat.DIFFUSERS):
        own, theirs = (
            [any(word in name for name in names for word in words) for words in _BLOCK_WORDS]
            for names in (adapter.targets, base)
        )
        if any(own) and any(theirs) and own[0] != theirs[0]:
            return "one names its blocks as diffusers does, and the other as the original code does"
    return None


class _UnmergeableError(Exception):
    """The adapter may fit, but we can't be sure of the model that it makes."""


class _Merger:
    def __init__(
        self, adapter: Adapter, stored: dict[str, Tensor], model: Model, headers_only: bool
    ) -> None:
        self.headers_only = headers_only
        config = model.config
        self.adapter, self.stored = adapter, stored
        self.result = Merge({}, {}, [], [], [])
        self.tie = find_tie(adapter, stored, model)
        self.tied = _tied_names(self.tie, stored)
        # Each use of a tied tensor has a name here, whether or not the base stores it.
        self.base = {name: stored[original] for name, original in self.tied.items()} | stored
        self.twins = _twins(stored, self.tied if self.tie and self.tie.is_certain else {})
        self.place = Places(adapter, self.base, config)
        self.placed = [
            (update, self.place(f"{update.module}.weight")) for update in adapter.updates
        ]
        self.axis_order = AxisOrder(adapter, self.base, config, self.placed)
        self.changed_alone: set[str] = set()  # for one use, as against for all that share it

    def merged(self) -> Merge:
        self._replace_whole()
        absent, misfits = [], []
        for update, name in self.placed:
            if name is None:
                absent.append(update)
            elif problem := self._add(update, name):
                misfits.append((update, problem))
        self._report_absent(absent)
        if misfits:
            self._report_misfits(misfits, len(misfits) + len(absent) == len(self.adapter.updates))
        self._refuse_shared_targets()
        if self.tie:
            self._refuse_dropped_bias(self.tie)
            self._settle_tie(self.tie)
        self._check_vocabulary()
        return self.result

    def _replace_whole(self) -> None:
        placed = {name: self.place(name) or name for name in self.adapter.whole}
        own_copies = list(filter(self.adapter.trains_copy_of, placed))
        for name, target in placed.items():
            if name not in own_copies:  # loading it fills the tensor under all of its names
                for twin in self.twins.get(target, [target]):
                    self._replace(twin, self.adapter.whole[name])
        for name in own_copies:
            self._replace(placed[name], self.adapter.whole[name])
            self.changed_alone.add(placed[name])
        self.saved_whole = set(placed.values())
        self.copies = {name: merged.values for name, merged in self.result.tensors.items()}

    def _refuse_shared_targets(self) -> None:
        """Only a head can be untied: no config parts an encoder's embedding from a decoder's."""
        can_be_untied = {*self.tied, *self.tied.values()}
        for name in sorted(self.changed_alone):
            is_of_both_stacks = _ENCODER_AND_DECODER.fullmatch(name) is not None
            if is_of_both_stacks or not can_be_untied.issuperset(self.twins.get(name, ())):
                raise _UnmergeableError(
                    f"it changes one use of {name}, which several modules share"
                )

    def _settle_tie(self, tie: Tie) -> None:
        """Untie the head if the adapter parts it from the embedding, and else keep them one."""
        if tie.embedding is None:
            is_touched = any(update.is_embedding for update in self.adapter.updates)
            if is_touched or tie.head in self.changed_alone:
                raise _UnmergeableError(
                    "the embedding that the base's head is tied to was not found"
                )
            return
        if self.changed_alone.isdisjoint((tie.head, tie.embedding)):
            self._drop_unstored_copies()
        elif tie.is_certain and self._is_kept_tied_by_peft(tie.head, tie.embedding):
            self.result.tensors[tie.head] = self.result.tensors[tie.embedding]
            self._drop_unstored_copies()
        elif tie.obstacle:
            raise _UnmergeableError(f"it parts the head from the embedding, and {tie.obstacle}")
        else:
            self._untie()

    def _is_kept_tied_by_peft(self, head: str, embedding: str) -> bool:
        """Return whether the adapter does the very same to the head as to the embedding.

        `ensure_weight_tying` alone is no proof. PEFT follows it only for some names, scales each
        use by its own alpha, and parts the two when it casts them.
        """
        if not self.adapter.asks_for_tie:
            return False
        copies = [self.copies.get(head), self.copies.get(embedding)]
        updates = {name: update for update, name in self.placed}
        pairs = []
        if any(copies):
            if copies[0] is None or copies[1] is None:
                return False
            pairs.append((copies[0], copies[1]))
        if head in updates or embedding in updates:
            halves = mirrored_halves(updates.get(head), updates.get(embedding))
            if not halves:
                return False
            pairs += halves
        return self.headers_only or all(are_equal(*pair, self.adapter.store) for pair in pairs)

    def _refuse_dropped_bias(self, tie: Tie) -> None:
        """PEFT ties a head to a copy of the embedding by putting a new layer in its place."""
        bias = tie.head.removesuffix("weight") + "bias"
        is_replaced = tie.embedding in self.changed_alone and tie.head in self.saved_whole
        is_dropped = bias in self.base and bias not in self.saved_whole
        if self.adapter.asks_for_tie and is_replaced and is_dropped:
            raise _UnmergeableError("PEFT trained it without the bias of the base's tied head")

    def _drop_unstored_copies(self) -> None:
        for name in self.tied.keys() - self.stored.keys():
            self.result.tensors.pop(name, None)

    def _untie(self) -> None:
        self.result.config_changes[TIE_SETTING] = False
        for name in self.tied:
            merged = self.result.tensors.get(name) or Merged(self.base[name], None)
            self.result.tensors[name] = merged._replace(is_untied=True)

    def _replace(self, name: str, tensor: Tensor) -> None:
        """Only a vocabulary or a task head may have another number of rows."""
        old, self.result.tensors[name] = self.base.get(name), Merged(tensor, None)
        if old and (old.shape == tensor.shape or derive.is_unknowable(old)):
            return
        is_alike = old is None or old.shape[1:] == tensor.shape[1:]
        if is_alike and has_row_for_each_token(
            name.removesuffix(".bias").removesuffix(".weight") + ".weight"
        ):
            self.result.config_changes.update(
                {"vocab_size": tensor.shape[0]} if old and tensor.shape else {}
            )
        elif is_alike and layer_of(name) is None and "norm" not in name.lower():
            self.result.new_heads.append(name)
        else:
            theirs = shape_text(old.shape) if old else "no such tensor"
            message = (
                f"{name} is saved whole as {shape_text(tensor.shape)}, and the base has {theirs}"
            )
            self.result.faults.append(Fault(message, [tensor.name]))

    def _check_vocabulary(self) -> None:
        rows = self.result.config_changes.get("vocab_size")
        for name, tensor in self.stored.items() if rows else ():
            is_of_tokens = is_surely_token_embedding(name) or is_output_head(name)
            if is_of_tokens and name not in self.result.tensors and tensor.shape[:1] != (rows,):
                self.result.faults.append(
                    Fault(f"it has a vocabulary of {rows:,}, and no {name} of that size")
                )

    def _add(self, update: Update, name: str) -> str | None:
        """Gives what is wrong with the shapes, if anything."""
        before = self.result.tensors.get(name) or Merged(self.base[name], None)
        weight = before.values
        if derive.is_unknowable(weight):
            raise _UnmergeableError(
                f"the base's {name} is quantized in a way that can't be decoded"
            )
        shape, sides = weight.shape, update.sides
        is_turned = self.axis_order.is_inputs_first(update, name)
        if is_turned is None:
            raise _UnmergeableError(
                f"its config says fan_in_fan_out, and nothing shows whether {name} is a Conv1D"
            )
        needed: Shape = sides[::-1] if is_turned else sides
        if len(shape) < 2 or (shape[0], prod(shape[1:])) != needed:
            needed = needed if len(update.down.shape) == 2 else (sides[0], *update.down.shape[1:])
            return f"needs {shape_text(needed)}, and the base has {shape_text(shape)}"
        if update.magnitude and update.magnitude.elements != sides[0]:
            return (
                f"has {plural(update.magnitude.elements, 'magnitude')} for "
                f"{plural(sides[0], 'output')}"
            )
        origin = before.origin or weight
        self.changed_alone.add(name)
        self.result.tensors[name] = Merged(
            _updated(weight, update, is_turned),
            origin,
            before.is_rescaled or bool(update.magnitude),
        )
        return (
            self._add_bias(update, update.bias, name.removesuffix("weight") + "bias")
            if update.bias
            else None
        )

    def _add_bias(self, update: Update, bias: Tensor, name: str) -> str | None:
        old = (
            self.result.tensors[name].values if name in self.result.tensors else self.base.get(name)
        )
        if old is None or old.shape != bias.shape:
            return "has a bias, and the base has none of its shape"
        self.result.tensors[name] = Merged(
            derive.combined(old, Operation.ADD, _scaled(bias, update)), old
        )
        return None

    def _report_misfits(self, misfits: list[tuple[Update, str]], is_all: bool) -> None:
        (first, problem), targets = misfits[0], plural(len(self.adapter.updates), "target")
        some = f"{len(misfits):,} of {targets} have another shape in the base"
        message = (
            f"{'it is for a model of another width' if is_all else some}: {first.module} {problem}"
        )
        self.result.faults.append(Fault(message, [update.down.name for update, _ in misfits]))

    def _report_absent(self, absent: list[Update]) -> None:
        present = set(self.adapter.targets).difference(update.module for update in absent)
        found = {flat_name(module)[0] for module in present}
        if found and self.adapter.convention in (AdapterFormat.KOHYA, AdapterFormat.DIFFUSERS):
            elsewhere = {flat_name(update.module)[0] for update in absent} - found
            self.result.not_checked.extend(
                f"its updates to the {component} have no place in this base"
                for component in sorted(filter(None, elsewhere))
            )
            absent = [update for update in absent if flat_name(update.module)[0] in (None, *found)]
        if modules := [update.module for update in absent]:
            if found:
                message = (
                    f"the base lacks {len(modules):,} of "
                    f"{plural(len(self.adapter.updates), 'target')}: "
                    f"{some_of(collapsed_names(modules))}"
                )
            else:
                other = (
                    f"it is for another architecture, with {some_of(collapsed_names(modules), 2)}"
                )
                message = (
                    f"no target exists in the base; {prefix_fault(modules, self.base) or other}"
                )
            self.result.faults.append(Fault(message, [update.down.name for update in absent]))


def _tied_names(tie: Tie | None, stored: Mapping[str, Tensor]) -> dict[str, str]:
    """Return the names of the head and its bias, each with the stored tensor that it is tied to."""
    if tie is None or tie.embedding is None:
        return {}
    biases = {name: original for name, original in tie.biases.items() if original in stored}
    return {tie.head: tie.embedding} | biases


def _twins(stored: Mapping[str, Tensor], tied: Mapping[str, str]) -> dict[str, list[str]]:
    """Return all the names of each tensor that has several, under each of those names."""
    aliases = {name: tensor.alias_of for name, tensor in stored.items() if tensor.alias_of}
    groups: dict[str, list[str]] = {}
    for name, original in (*aliases.items(), *tied.items()):
        joined = sorted({*groups.get(original, [original]), *groups.get(name, [name])})
        for member in joined:
            groups[member] = joined
    return groups


def _updated(weight: Tensor, update: Update, is_turned: bool) -> Tensor:
    halves = (
        (derive.transposed(update.down), derive.transposed(update.up))
        if is_turned
        else (update.up, update.down)
    )
    delta = derive.reshaped(_scaled(derive.product(*halves), update), *weight.shape)
    total = derive.combined(weight, Operation.ADD, delta)
    if update.magnitude is None:
        return total
    axis = int(is_turned)
    magnitude = derive.reshaped(update.magnitude, update.magnitude.elements)
    return derive.along(
        total,
        Operation.MULTIPLY,
        derive.combined(magnitude, Operation.DIVIDE, derive.norms(total, axis)),
        axis,
    )


def _scaled(tensor: Tensor, update: Update) -> Tensor:
    return (
        tensor
        if update.scale is None
        else derive.combined(tensor, Operation.MULTIPLY, update.scale)
    )
