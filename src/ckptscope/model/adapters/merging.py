"""Applies an adapter to a base's weights, as lazy tensors; or says why it doesn't fit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckptscope.core.formatting import shape_text, some_of
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.adapters import misfits
from ckptscope.model.adapters.adapter import Adapter, AdapterFormat, Fault, TokenRows, Update
from ckptscope.model.adapters.arithmetic import scaled, updated, with_updated_band
from ckptscope.model.adapters.errors import ShapeError, UnmergeableError
from ckptscope.model.adapters.ldm_names import Place
from ckptscope.model.adapters.placing import BaseNames, Conv1dDetector
from ckptscope.model.adapters.rows import with_rows
from ckptscope.model.adapters.stacks import Stacks
from ckptscope.model.adapters.ties import Change, Tie, are_same_change, find_tie, names_by_tensor
from ckptscope.model.adapters.token_rows import layers_without_rows
from ckptscope.model.conventions.llama_cpp import LlamaCpp
from ckptscope.model.conventions.pytorch import TIE_SETTING
from ckptscope.model.model import Model
from ckptscope.model.names import (
    has_row_for_each_token,
    is_output_head,
    is_surely_token_embedding,
    layer_of,
)

_SHARED_BY_ENCODER_AND_DECODER = re.compile(r"(.*\.)?shared\.weight")


@dataclass(frozen=True)
class Merged:
    """One tensor of the merged model.

    Attributes:
        values: Its new values.
        origin: What the update was added to; None for a tensor that is only replaced.
        is_rescaled: Whether DoRA has rescaled it.
        is_untied: Whether the base ties it to another tensor, and the merged model can't.
    """

    values: Tensor
    origin: Tensor | None
    is_rescaled: bool = False
    is_untied: bool = False


@dataclass(frozen=True)
class Merge:
    """What an adapter makes of a base.

    Attributes:
        tensors: Those that it changes, by the base's names. The base may lack a task head.
        config_changes: The settings that the merged model needs.
        faults: Where it doesn't fit the base.
        not_checked: Why some or all of it could not be applied.
        new_heads: The tensors that it saves whole, and that the base's config doesn't describe.
    """

    tensors: dict[str, Merged] = field(default_factory=dict)
    config_changes: dict[str, Any] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    new_heads: list[str] = field(default_factory=list)


def merge(adapter: Adapter, model: Model, headers_only: bool = False) -> Merge:
    """Return what an adapter makes of a base model's weights.

    The only values that are read are the adapter's for a head that PEFT was asked to keep tied.
    With `headers_only`, which serves to tell whether it fits, those are taken to be equal.
    """
    model.refuse_unreadable_config()
    stored = {tensor.name: tensor for tensor in model.tensors}
    try:
        _expect_mergeable(adapter, model)
        return _Merger(adapter, stored, model, headers_only).run()
    except UnmergeableError as error:
        return Merge(not_checked=[str(error)])


def _expect_mergeable(adapter: Adapter, model: Model) -> None:
    if adapter.not_applied:
        raise UnmergeableError(adapter.not_applied)
    if isinstance(model.convention, LlamaCpp) != (adapter.format is AdapterFormat.GGUF):
        raise UnmergeableError("one of the adapter and the base is a GGUF, and the other is not")
    if len(adapter.updates) < len(adapter.targets) and not adapter.faults:
        raise UnmergeableError("ckptscope can't apply a GGUF's updates to stacked experts")


class _Merger:
    """The state of one merge."""

    def __init__(
        self, adapter: Adapter, stored: dict[str, Tensor], model: Model, headers_only: bool
    ) -> None:
        self._adapter = adapter
        self._stored = stored
        self._model = model
        self._headers_only = headers_only
        self._result = Merge()

        self._tie = find_tie(adapter, stored, model)
        self._tied: dict[str, str] = {}  # the head and its bias, each with its original
        if self._tie:
            self._tied = self._tie.originals(stored)
        # Each use of a tied tensor has a name here, whether or not the base stores it.
        self._base = {name: stored[original] for name, original in self._tied.items()} | stored
        self._shared_names = names_by_tensor(stored, self._tie)

        base_names = BaseNames(adapter, self._base, model.config)
        self._components = base_names.components
        self._name_of_whole = {name: base_names.find(name) or name for name in adapter.whole}
        self._placed_updates = [
            (update, base_names.place(f"{update.module}.weight"))
            for update in adapter.updates
            if not update.is_parameter
        ]
        self._stacks = Stacks(adapter, self._base, model, base_names)
        self._placed_rows = [
            (trained, base_names.find(f"{trained.module}.weight")) for trained in adapter.token_rows
        ]
        self._conv1d_detector = Conv1dDetector(
            adapter, self._base, model.config, self._placed_updates
        )

        self._replacements: dict[str, Tensor] = {}
        self._token_rows: dict[str, TokenRows] = {}
        self._updates: dict[str, Update] = {}
        self._changed_alone: set[str] = set()  # for one use, and not for all that share it

    def run(self) -> Merge:
        """Replace the tensors that are saved whole and the rows, add updates, and settle a tie."""
        self._refuse_other_block_names()
        self._replace_whole_tensors()
        self._replace_token_rows()
        self._add_updates()
        self._refuse_shared_targets()
        if self._tie:
            self._settle_tie(self._tie)
        self._check_vocabulary()
        return self._result

    def _refuse_other_block_names(self) -> None:
        """Refuse a denoiser with another library's names, unless it is a UNet."""
        if self._components is None or self._components.has_unet:
            return
        if misfits.have_different_block_names(self._adapter.targets, self._stored):
            raise UnmergeableError(
                "one names its blocks as diffusers does, and the other as the original code does"
            )

    # Tensors that are saved whole

    def _replace_whole_tensors(self) -> None:
        own_copies = {}
        for saved_name, tensor in self._adapter.whole.items():
            name = self._name_of_whole[saved_name]
            if self._adapter.trains_copy_of(saved_name):
                own_copies[name] = tensor
                continue
            # Loading it fills the base's tensor, under all of its names.
            for shared_name in self._shared_names.get(name, [name]):
                self._replace(shared_name, tensor)
        for name, tensor in own_copies.items():
            self._replace(name, tensor)
            self._changed_alone.add(name)

    def _replace(self, name: str, tensor: Tensor) -> None:
        """Replace a tensor. Only a vocabulary or a task head may have another number of rows."""
        self._replacements[name] = tensor
        self._result.tensors[name] = Merged(tensor, None)
        old = self._base.get(name)
        if old and (old.shape == tensor.shape or derive.is_unknowable(old)):
            return

        has_same_width = old is None or old.shape[1:] == tensor.shape[1:]
        module = name.removesuffix(".bias").removesuffix(".weight")
        may_be_task_head = layer_of(name) is None and "norm" not in name.lower()
        is_of_tokens = has_row_for_each_token(f"{module}.weight") or name in self._tied.values()
        if has_same_width and is_of_tokens:
            if old and tensor.shape:
                self._result.config_changes["vocab_size"] = tensor.shape[0]
        elif has_same_width and may_be_task_head:
            self._result.new_heads.append(name)
        else:
            self._result.faults.append(_replacement_fault(name, tensor, old))

    def _check_vocabulary(self) -> None:
        """Report each embedding or head that a grown vocabulary leaves at its old size."""
        rows = self._result.config_changes.get("vocab_size")
        if not rows:
            return
        old_rows = self._model.embedding and self._model.embedding.shape[0]
        for name, tensor in self._stored.items():
            is_of_tokens = is_surely_token_embedding(name) or is_output_head(name)
            is_of_tokens |= tensor.shape == (old_rows,) and layer_of(name) is None  # a head's bias
            if is_of_tokens and name not in self._result.tensors and tensor.shape[:1] != (rows,):
                message = f"it has a vocabulary of {rows:,}, and no {name} of that size"
                self._result.faults.append(Fault(message))

    # Trained tokens

    def _replace_token_rows(self) -> None:
        is_shared = False
        for trained, name in self._placed_rows:
            if name is None:
                message = f"it has trained tokens for {trained.module}, which the base lacks"
                self._result.faults.append(Fault(message, [trained.rows.name]))
            elif self._is_for_all_uses(trained, name):
                is_shared = True
                for shared_name in self._shared_names.get(name, [name]):
                    self._replace_rows(shared_name, trained)
            else:
                self._replace_rows(name, trained)
                self._changed_alone.add(name)
        lacking = layers_without_rows(self._adapter)
        if lacking and not is_shared:
            message = f"it lacks the trained tokens of {some_of(lacking)}, which is not tied"
            self._result.faults.append(Fault(message))

    def _is_for_all_uses(self, trained: TokenRows, name: str) -> bool:
        """Return whether PEFT gives an embedding's rows to every layer that is tied to it.

        It does so for the input embedding of a tied model, unless another layer has its own.
        """
        uses = self._shared_names.get(name, [name])
        is_input = is_surely_token_embedding(name) or (self._tie and name == self._tie.embedding)
        # T5's encoder has an `embed_tokens`, which is only one use of the base's `shared`.
        is_own_name = name.split(".")[-2:-1] == trained.module.split(".")[-1:]
        others = [other for own, other in self._placed_rows if own is not trained]
        if not (is_input and is_own_name) or any(other in uses for other in others):
            return False

        is_tied = self._model.is_head_tied
        if is_tied is None and len(uses) == 1 and self._model.head:
            raise UnmergeableError(
                "a tied head would share its trained tokens, and no config says whether the "
                "base's head is tied"
            )
        return is_tied is not False

    def _replace_rows(self, name: str, trained: TokenRows) -> None:
        matrix = self._decodable(name)
        if problem := misfits.rows_problem(trained, matrix.shape):
            self._result.faults.append(Fault(f"{name} {problem}", [trained.rows.name]))
            return
        values = with_rows(matrix, trained.ids, trained.rows)
        self._token_rows[name] = trained
        if values.shape == matrix.shape:
            self._result.tensors[name] = Merged(values, matrix)
        else:
            self._result.tensors[name] = Merged(values, None)
            self._result.config_changes["vocab_size"] = values.shape[0]

    # Updates

    def _add_updates(self) -> None:
        absent = []
        wrong_shapes = []
        places = {update.module: place for update, place in self._placed_updates}
        for update in self._adapter.updates:
            try:
                if place := places.get(update.module):
                    self._add_update(update, place)
                elif update.is_parameter and (products := self._stacks.products(update)):
                    self._add_products(update, products)
                else:
                    absent.append(update)
            except ShapeError as error:
                wrong_shapes.append((update, str(error)))
        self._report_absent(absent)
        if wrong_shapes:
            fault = misfits.shape_fault(self._adapter, wrong_shapes, len(absent))
            self._result.faults.append(fault)

    def _add_update(self, update: Update, place: Place) -> None:
        name = place.name
        weight = self._decodable(name)
        is_inputs_first = place.is_transposed or self._conv1d_detector.is_inputs_first(update, name)
        if is_inputs_first is None:
            raise UnmergeableError(
                f"its config says fan_in_fan_out, and nothing shows whether {name} is a Conv1D"
            )

        if place.bands > 1:
            self._record(update, name, with_updated_band(weight, update, place))
        else:
            self._record(update, name, updated(weight, update, is_inputs_first))
        if update.bias:
            self._add_bias(scaled(update.bias, update), _bias_name(name))

    def _add_products(self, update: Update, products: Mapping[str, Tensor]) -> None:
        for name, product in products.items():
            total = derive.combined(self._decodable(name), Operation.ADD, scaled(product, update))
            self._record(update, name, total)

    def _record(self, update: Update, name: str, values: Tensor) -> None:
        """Record the values that an update gives a tensor."""
        before = self._current(name)
        self._changed_alone.add(name)
        self._updates[name] = update
        self._result.tensors[name] = Merged(
            values=values,
            origin=before.origin or before.values,
            is_rescaled=before.is_rescaled or update.magnitude is not None,
        )

    def _add_bias(self, bias: Tensor, name: str) -> None:
        is_present = name in self._base or name in self._result.tensors
        if not is_present or self._current(name).values.shape != bias.shape:
            raise ShapeError("has a bias, and the base has none of its shape")
        old = self._current(name).values
        self._result.tensors[name] = Merged(derive.combined(old, Operation.ADD, bias), old)

    def _current(self, name: str) -> Merged:
        """Return a tensor as the merge has it so far."""
        return self._result.tensors.get(name) or Merged(self._base[name], None)

    def _decodable(self, name: str) -> Tensor:
        """Return a tensor's values so far. Raise UnmergeableError if they can't be known."""
        values = self._current(name).values
        if derive.is_unknowable(values):
            raise UnmergeableError(f"the base's {name} is quantized in a way that can't be decoded")
        return values

    def _report_absent(self, absent: list[Update]) -> None:
        components = misfits.absent_components(self._adapter, absent, self._components)
        for component in components:
            reason = f"its updates to the {component} have no place in this base"
            self._result.not_checked.append(reason)
        lacking = [item for item in absent if misfits.component_of(item.module) not in components]
        if lacking:
            self._result.faults.append(misfits.absence_fault(self._adapter, lacking, self._base))

    # Tensors that several modules share

    def _refuse_shared_targets(self) -> None:
        """Refuse to untie any tensor except the head, since no config can state that."""
        can_be_untied = {*self._tied, *self._tied.values()}
        for name in sorted(self._changed_alone):
            has_other_uses = not can_be_untied.issuperset(self._shared_names.get(name, ()))
            if has_other_uses or _SHARED_BY_ENCODER_AND_DECODER.fullmatch(name):
                raise UnmergeableError(f"it changes one use of {name}, which several modules share")

    def _settle_tie(self, tie: Tie) -> None:
        """Untie the head if the adapter makes it differ from the embedding; else keep the tie."""
        if tie.embedding is None:
            updates_embedding = any(update.is_embedding for update in self._adapter.updates)
            if updates_embedding or self._token_rows or tie.head in self._changed_alone:
                raise UnmergeableError(
                    "the embedding that the base's head is tied to was not found"
                )
            return
        self._refuse_dropped_bias(tie.head, tie.embedding)

        if self._changed_alone.isdisjoint((tie.head, tie.embedding)):
            self._drop_unstored_copies()
        elif tie.is_certain and self._is_kept_tied_by_peft(tie.head, tie.embedding):
            self._result.tensors[tie.head] = self._result.tensors[tie.embedding]
            self._drop_unstored_copies()
        elif tie.obstacle:
            raise UnmergeableError(f"it unties the head from the embedding, and {tie.obstacle}")
        else:
            self._untie()

    def _refuse_dropped_bias(self, head: str, embedding: str) -> None:
        """Refuse a head with a bias, if PEFT tied it by replacing it with a layer that has none."""
        if not self._adapter.asks_for_tie or embedding not in self._changed_alone:
            return
        saved_whole = self._name_of_whole.values()
        bias = _bias_name(head)
        if head in saved_whole and bias in self._base and bias not in saved_whole:
            raise UnmergeableError("PEFT trained it without the bias of the base's tied head")

    def _is_kept_tied_by_peft(self, head: str, embedding: str) -> bool:
        """Return whether the adapter does the very same to the head as to the embedding.

        `ensure_weight_tying` alone proves nothing. PEFT follows it only for some names, scales each
        use by its own alpha, and unties the two when it casts them.
        """
        may_be_tied = self._adapter.asks_for_tie or self._token_rows
        if not may_be_tied or embedding not in self._result.tensors:
            return False
        of_head, of_embedding = (
            Change(
                self._replacements.get(name), self._token_rows.get(name), self._updates.get(name)
            )
            for name in (head, embedding)
        )
        return are_same_change(of_head, of_embedding, self._adapter.store, self._headers_only)

    def _drop_unstored_copies(self) -> None:
        for name in self._tied.keys() - self._stored.keys():
            self._result.tensors.pop(name, None)

    def _untie(self) -> None:
        self._result.config_changes[TIE_SETTING] = False
        for name in self._tied:
            self._result.tensors[name] = replace(self._current(name), is_untied=True)


def _bias_name(weight_name: str) -> str:
    return weight_name.removesuffix("weight") + "bias"


def _replacement_fault(name: str, tensor: Tensor, old: Tensor | None) -> Fault:
    in_base = "no such tensor"
    if old:
        in_base = shape_text(old.shape)
    message = f"{name} is saved whole as {shape_text(tensor.shape)}, and the base has {in_base}"
    return Fault(message, [tensor.name])
