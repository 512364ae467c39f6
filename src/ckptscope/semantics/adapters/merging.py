"""A base's weights with an adapter applied, as lazy tensors; or why it doesn't fit."""

import re
from collections.abc import Collection, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ckptscope.model.layout import Shape
from ckptscope.model.recipes import Operation
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import plural, shape_text, some_of
from ckptscope.semantics import derive
from ckptscope.semantics.adapters.adapter import Adapter, Convention, Fault, Update
from ckptscope.semantics.adapters.placing import Places, flat_name, prefix_fault
from ckptscope.semantics.embeddings import (
    has_row_for_each_token,
    is_output_head,
    is_surely_token_embedding,
)
from ckptscope.semantics.folding import folded_names
from ckptscope.semantics.layers import layer_of

_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")  # GPT-2's, stored inputs × outputs
_BLOCK_WORDS = (
    {"input_blocks", "double_blocks"},
    {"down_blocks", "transformer_blocks"},
)  # the original code's, and diffusers'


class Merged(NamedTuple):
    values: Tensor
    origin: Tensor | None  # what the update was added to; None for a tensor that is only replaced
    is_rescaled: bool = False  # by DoRA


class Merge(NamedTuple):
    tensors: dict[str, Merged]  # by the base's name; the base may lack a task head
    config_changes: dict[str, Any]
    faults: list[Fault]
    not_checked: list[str]
    new_heads: list[str]  # tensors saved whole that the base's config doesn't describe


def merge(
    adapter: Adapter, tensors: Sequence[Tensor], config: Mapping[str, Any], is_gguf: bool
) -> Merge:
    """`tensors` and `config` are the base's. Only headers are read."""
    base = {tensor.name: tensor for tensor in tensors}
    if reason := _cannot_judge(adapter, base, is_gguf):
        return Merge({}, {}, [], [reason], [])
    return _Merger(adapter, base, config).merged()


def _cannot_judge(adapter: Adapter, base: Collection[str], is_gguf: bool) -> str | None:
    if adapter.not_applied:
        return adapter.not_applied
    if is_gguf != (adapter.convention is Convention.GGUF):
        return "one of the adapter and the base is a GGUF, and the other is not"
    if len(adapter.updates) < len(adapter.targets) and not adapter.faults:
        return "ckptscope can't apply updates to stacked experts"
    if adapter.convention in (Convention.KOHYA, Convention.DIFFUSERS):
        own, theirs = (
            [any(word in name for name in names for word in words) for words in _BLOCK_WORDS]
            for names in (adapter.targets, base)
        )
        if any(own) and any(theirs) and own[0] != theirs[0]:
            return "one names its blocks as diffusers does, and the other as the original code does"
    return None


class _Merger:
    def __init__(
        self, adapter: Adapter, base: dict[str, Tensor], config: Mapping[str, Any]
    ) -> None:
        self.adapter, self.base, self.config = adapter, base, config
        self.result = Merge({}, {}, [], [], [])
        self._fused_attention = next(
            (t for t in base.values() if t.name.endswith("c_attn.weight")), None
        )
        self.shared = _shared_with(base, config)
        self.absent_head = {
            name: base[owner] for name, owner in self.shared.items() if name not in base
        }
        self.place = Places(adapter, base | self.absent_head, config)

    def merged(self) -> Merge:
        self._replace_whole()
        absent, misfits = [], []
        for update in self.adapter.updates:
            name = self.place(f"{update.module}.weight")
            if name is None:
                absent.append(update)
            elif problem := self._add(update, name):
                misfits.append((update, problem))
        self._report_absent(absent)
        if misfits:
            self._report_misfits(misfits, len(misfits) + len(absent) == len(self.adapter.updates))
        for name, owner in self.shared.items():
            if name in self.base and owner in self.result.tensors:
                self.result.tensors[name] = self.result.tensors[owner]
        return self.result

    def _replace_whole(self) -> None:
        placed = {self.place(name) or name: tensor for name, tensor in self.adapter.whole.items()}
        tied = {*self.shared, *self.shared.values()}
        if any(
            name in tied and self.adapter.names("modules_to_save", name.removesuffix(".weight"))
            for name in placed
        ):
            # PEFT trained a copy of its own, so the head and the embedding have parted.
            self.result.tensors.update(
                {name: Merged(tensor, None) for name, tensor in self.absent_head.items()}
            )
            self.result.config_changes["tie_word_embeddings"], self.shared = False, {}
        for name, tensor in placed.items():
            self._replace(self.shared.get(name, name), tensor)
        self._check_vocabulary()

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
        for name, tensor in self.base.items() if rows else ():
            is_of_tokens = is_surely_token_embedding(name) or is_output_head(name)
            if (
                is_of_tokens
                and self.shared.get(name, name) not in self.result.tensors
                and tensor.shape[:1] != (rows,)
            ):
                self.result.faults.append(
                    Fault(f"it has a vocabulary of {rows:,}, and no {name} of that size")
                )

    def _add(self, update: Update, name: str) -> str | None:
        """Gives what is wrong with the shapes, if anything."""
        owner = self.shared.get(name, name)
        before = self.result.tensors.get(owner) or Merged(self.base[owner], None)
        weight = before.values
        if derive.is_unknowable(weight):
            self.result.not_checked[:] = [
                f"the base's {name} is quantized in a way that can't be decoded"
            ]
            return None
        shape, sides = weight.shape, (update.up.shape[0], prod(update.down.shape[1:]))
        is_turned = update.is_embedding or (
            shape == sides[::-1] and self._is_stored_transposed(name)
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
        self.result.tensors[owner] = Merged(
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

    def _is_stored_transposed(self, name: str) -> bool:
        """Other models have linear layers of these names, so the attention's shape tells."""
        if self._fused_attention and len(shape := self._fused_attention.shape) == 2:
            return shape[0] < shape[1] and _CONV1D.fullmatch(name) is not None
        return self.adapter.config.get("fan_in_fan_out") is True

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
        if found and self.adapter.convention in (Convention.KOHYA, Convention.DIFFUSERS):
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
                    f"{some_of(folded_names(modules))}"
                )
            else:
                other = f"it is for another architecture, with {some_of(folded_names(modules), 2)}"
                message = (
                    f"no target exists in the base; {prefix_fault(modules, self.base) or other}"
                )
            self.result.faults.append(Fault(message, [update.down.name for update in absent]))


def _shared_with(base: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, str]:
    """For each name of a tied weight, the name that owns it. A tied head need not be stored."""
    shared = {name: tensor.alias_of for name, tensor in base.items() if tensor.alias_of}
    embedding = next(filter(is_surely_token_embedding, base), None)
    head = next(filter(is_output_head, base), "lm_head.weight")
    if (
        embedding
        and config.get("tie_word_embeddings", head not in base) is True
        and shared.get(embedding) != head
    ):
        shared[head] = shared.get(embedding, embedding)
    return shared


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
