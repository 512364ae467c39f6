"""One save of a run, opened: its weights, its progress, and its optimizer."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial, reduce
from operator import attrgetter
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import DamageError, NotFoundError, UndecodableError, UsageError
from ckptscope.core.findings import Finding, finding
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import Companions
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import TRAINER_RECORD, Save
from ckptscope.loading.targets import open_location
from ckptscope.model.names import without_wrappers
from ckptscope.model.selection import under
from ckptscope.model.training.optimizers import Optimizer, optimizers_in, parameters_among
from ckptscope.model.training.progress import (
    TrainingProgress,
    from_checkpoint,
    from_name,
    from_trainer_record,
)
from ckptscope.model.training.summary import SWAPPED
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import to_numbers

_SAMPLED_TENSORS = 8


class OpenSave:
    """Close it when done. A file that can't be opened is among its `faults`."""

    def __init__(self, save: Save, options: Loading) -> None:
        self.save, self.path = save, str(save.place)
        self.faults: list[Finding] = []
        self.files: dict[str, Checkpoint] = {}
        for place in filter(None, (save.weights, *save.others)):
            try:
                self.files[place.name] = open_location(
                    place, options, alone=place is not save.place
                )
            except (NotFoundError, DamageError, UsageError) as error:
                self.faults.append(finding("missing-file", error.message, error.hint))
        if save.weights is None:
            self.faults.append(
                finding("missing-file", f"{self.path} has no weights", "the save stopped early")
            )
        self.checkpoint = self.files.get(save.weights.name) if save.weights else None
        self.companions = Companions(
            None if save.weights is save.place else save.place.child(TRAINER_RECORD)
        )
        self.trainer_record: Mapping[str, Any] = {}
        try:
            self.trainer_record = self.companions.json(TRAINER_RECORD)
        except DamageError as error:
            self.faults.append(error.finding)

    def close(self) -> None:
        for checkpoint in self.files.values():
            checkpoint.close()

    @property
    def is_readable(self) -> bool:
        return self.checkpoint is not None and not any(
            item.is_damage for item in self.checkpoint.manifest.findings
        )

    @cached_property
    def progress(self) -> TrainingProgress:
        found = [from_trainer_record(self.trainer_record)]
        for checkpoint in self.files.values():
            is_model, contents = checkpoint is self.checkpoint, checkpoint.contents
            found.append(
                from_checkpoint(
                    checkpoint.training if is_model else None,
                    contents.tensors,
                    contents.metadata,
                    partial(last_value, checkpoint=checkpoint),
                )
            )
        known = reduce(TrainingProgress.completed_by, found)
        if self.is_readable and self.save.weights is self.save.place:
            return known
        return known.completed_by(from_name(self.save.place.name))

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The parameters as they were trained, also where averages have taken their place."""
        if self.checkpoint is None or not self.is_readable:
            return {}
        tensors, training = self.checkpoint.model.tensors, self.checkpoint.training
        if training and training.remark and (entry := SWAPPED.get(training.trainer or "")):
            trained = {
                t.name.removeprefix("module."): t
                for t in under(self.checkpoint.contents.tensors, entry, self.path)
            }
            tensors = [
                trained.get(t.name, t)._replace(name=t.name, alias_of=t.alias_of) for t in tensors
            ]
        prefix = self.checkpoint.model.weights_entry
        own = (
            t
            for t in tensors
            if (f"{prefix}.{t.name}" if prefix else t.name)
            not in self.checkpoint.model.trainer_state
        )
        # A run that is resumed on other hardware may gain or lose its wrappers.
        return {
            without_wrappers(tensor.name): tensor
            for tensor in parameters_among(own)
            if prefix or not training or tensor.shape
        }

    @cached_property
    def optimizers(self) -> list[tuple[Optimizer, Checkpoint]]:
        return [
            (found, file)
            for file in self.files.values()
            for found in optimizers_in(file.contents.tensors, file.contents.metadata)
        ]

    @cached_property
    def optimizer_step(self) -> float | None:
        """Adam counts steps for each parameter, and the last is the least likely to be frozen."""
        for optimizer, file in self.optimizers[:1]:
            counters = [slots["step"] for slots in optimizer.slots.values() if "step" in slots]
            return max(
                (last_value(tensor, file) or 0 for tensor in (*counters[:1], *counters[-2:])),
                default=None,
            )
        return None

    def sample(self) -> tuple[float | None, ...]:
        """A few values, which are equal in a copy."""
        tensors = sorted(self.weights.values(), key=attrgetter("name"))
        return tuple(
            last_value(tensor, self.checkpoint)
            for tensor in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]
            if self.checkpoint
        )


def last_value(tensor: Tensor, checkpoint: Checkpoint) -> float | None:
    with suppress(UndecodableError, DamageError):
        if tensor.elements and tensor.dtype.kind not in (Kind.STRING, Kind.COMPLEX):
            values = open_values(tensor, checkpoint.store)
            return float(to_numbers(values.read(values.size - 1, values.size), values.dtype)[0])
    return None
