"""Reads what DeepSpeed's files record: a `model_states` file, and a rank's `optim_states` file."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from math import isfinite
from typing import Any

from ckptscope.core.errors import DamageError, malformed
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.values.scalars import read_scalars
from ckptscope.values.store import Store

MODULE = "module."
_FROZEN = "frozen_param_fragments."
_ROOT = "optimizer_state_dict"
_MASTERS = re.compile(rf"{_ROOT}\.(fp32_flat_groups|single_partition_of_fp32_groups)\.\d+")
_INNER_OPTIMIZERS = ("base_optimizer_state", "optimizer_state_dict")  # in stages 1 and 2, and in 3
_SLOT = re.compile(rf"{_ROOT}\.(?:{'|'.join(_INNER_OPTIMIZERS)})\.(?:state\.)?(\d{{1,6}})\.(\w+)")
# These are the same on every rank of a run, whereas a path or a logger's name may not be.
_SETTINGS_OF_A_RUN = (
    "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps",
    "gradient_clipping", "optimizer", "scheduler", "fp16", "bf16",
)  # fmt: skip


def _table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}


def _facts_of_run(contents: Contents) -> dict[str, object]:
    config = _table(contents.metadata.get("ds_config"))
    facts = {f"setting {key}": config.get(key) for key in _SETTINGS_OF_A_RUN}
    return {"release of DeepSpeed": contents.metadata.get("ds_version"), **facts}


class ModelStates:
    """A `model_states` file: the parameters' names and shapes, and what no optimizer holds.

    Attributes:
        contents: The file's.
        module: The model's state dict. In stage 3 its parameters are mostly empty.
        frozen: Each frozen parameter; in stage 3, this rank's piece of it.
        others: Any further tensors, which the training script added.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.module: dict[str, Tensor] = {}
        self.frozen: dict[str, Tensor] = {}
        self.others: list[Tensor] = []
        for tensor in contents.tensors:
            if tensor.name.startswith(MODULE):
                self.module[tensor.name.removeprefix(MODULE)] = tensor
            elif tensor.name.startswith(_FROZEN):
                self.frozen[tensor.name.removeprefix(_FROZEN)] = tensor
            else:
                self.others.append(tensor)

    @cached_property
    def groups(self) -> list[dict[str, Shape]]:
        """The shapes of the trained parameters, in the order of each group's flat tensor."""
        groups = self.contents.metadata.get("param_shapes") or []
        if not isinstance(groups, list):
            groups = [groups]
        return list(map(self._shapes, groups))

    @cached_property
    def frozen_shapes(self) -> dict[str, Shape]:
        """The shape of each frozen parameter."""
        return self._shapes(self.contents.metadata.get("frozen_param_shapes") or {})

    @property
    def shared(self) -> dict[str, str]:
        """For each further name of a shared parameter, its first."""
        shared = self.contents.metadata.get("shared_params") or {}
        try:
            return {str(alias): str(source) for alias, source in dict(shared).items()}
        except (TypeError, ValueError):
            raise malformed(self.contents.label, "its shared_params are not pairs") from None

    @property
    def buffers(self) -> list[Any]:
        """The names of the model's buffers."""
        names = self.contents.metadata.get("buffer_names")
        return names if isinstance(names, list) else []

    @property
    def uses_zero(self) -> bool:
        """Whether it was trained with ZeRO, which records its parameters' shapes."""
        return bool(self.contents.metadata.get("param_shapes"))

    @property
    def is_model_parallel(self) -> bool:
        """Whether it was trained with tensor or pipeline parallelism."""
        return self.count("mp_world_size") not in (1, None)

    def count(self, key: str) -> int | None:
        """Return a number that it records, such as `dp_world_size`."""
        value = self.contents.metadata.get(key)
        return value if type(value) is int else None

    def facts(self) -> dict[str, object]:
        """Return what all the model files of one save have in common."""
        metadata = self.contents.metadata
        return {
            "step": metadata.get("global_steps"),
            "number of samples": metadata.get("global_samples"),
            "number of ranks": metadata.get("dp_world_size"),
            "parameters": (metadata.get("param_shapes"), metadata.get("frozen_param_shapes")),
            "tensors": {name: (own.dtype, own.shape) for name, own in self.module.items()},
            "frozen tensors": {name: (own.dtype, own.shape) for name, own in self.frozen.items()},
            **_facts_of_run(self.contents),
        }

    def _shapes(self, table: object) -> dict[str, Shape]:
        label = self.contents.label
        if not isinstance(table, dict):
            raise malformed(label, "its parameters' shapes are not a table")
        return {name: checked_shape(shape, label) for name, shape in table.items()}


class OptimizerStates:
    """One rank's `optim_states` file: its partition of the master weights and of their state.

    Attributes:
        contents: The file's.
        masters: A flat tensor for each group of parameters.
        slots: The optimizer's tensors by their names, such as `exp_avg`, for each group.
    """

    def __init__(self, contents: Contents) -> None:
        self.contents = contents
        self.masters: list[Tensor] = []
        self.slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
        self._record = _table(contents.metadata.get(_ROOT))
        inner = (self._record.get(key) for key in _INNER_OPTIMIZERS)
        self._optimizer = _table(next(filter(None, inner), None))
        for tensor in contents.tensors:
            if _MASTERS.fullmatch(tensor.name):
                self.masters.append(tensor)
            elif slot := _SLOT.fullmatch(tensor.name):
                self.slots[int(slot[1])][slot[2]] = tensor
        if any(len(flat.shape) != 1 or flat.assembly for flat in self.masters):
            raise self._malformed("its master weights are not flat tensors")

    @property
    def stage(self) -> int:
        """The stage of ZeRO. DeepSpeed's bfloat16 optimizer records none, and is laid out as 1."""
        stated = re.search(r"[123]", str(self._record.get("zero_stage")))
        return int(stated[0]) if stated else 1

    @property
    def partition_counts(self) -> set[int]:
        """Among how many ranks each group is shared out. Experts are among fewer than the rest."""
        counts = self._record.get("partition_count")
        if not isinstance(counts, list):
            counts = [counts]
        if not counts or not all(type(count) is int and count > 0 for count in counts):
            raise self._malformed("it doesn't say how many ranks there are")
        return set(counts)

    def gaps(self, group: int, parameters: int) -> list[int]:
        """Return how many unused elements follow each parameter of a group, in stages 1 and 2."""
        gaps = self._record.get("param_alignment_paddings")
        if gaps is None:
            return [0] * parameters
        own = gaps[group] if isinstance(gaps, list) and group < len(gaps) else None
        is_sound = isinstance(own, list) and all(type(gap) is int and gap >= 0 for gap in own)
        if not (own is not None and is_sound and len(own) == parameters):
            raise self._malformed("its paddings don't fit the model's parameters")
        return list(own)

    @property
    def parameter_groups(self) -> list[dict[str, Any]]:
        """The optimizer's settings, such as the learning rate."""
        groups = self._optimizer.get("param_groups")
        if not isinstance(groups, list):
            return []
        return [group for group in groups if isinstance(group, dict)]

    @cached_property
    def step(self) -> float | None:
        """How many steps the optimizer has counted for its first group."""
        if counter := self.slots.get(0, {}).get("step"):
            values = read_scalars(counter, Store(self.contents.openers))
            if not values:
                return None
            if not isfinite(values[0]):
                raise self._malformed(f"its optimizer's step is {values[0]}")
            return values[0]
        state = _table(_table(self._optimizer.get("state")).get("0"))
        counted = state.get("step", self._record.get("base_optimizer_state_step"))
        return counted if type(counted) is int else None

    def facts(self) -> dict[str, object]:
        """Return what all the optimizer files of one save have in common."""
        return {
            "stage of ZeRO": self.stage,
            "number of ranks": max(self.partition_counts),
            "optimizer's step": self.step and int(self.step),
            "optimizer's settings": self.parameter_groups,
            "loss scale": _table(self._record.get("loss_scaler")).get("cur_scale"),
            "groups of parameters": [flat.dtype for flat in self.masters],
            **_facts_of_run(self.contents),
        }

    def _malformed(self, reason: str) -> DamageError:
        return malformed(self.contents.label, reason)
