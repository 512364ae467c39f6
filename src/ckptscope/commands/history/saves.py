"""Opens one save of a run, and finds its weights, its progress and its optimizer."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

from ckptscope.core.dtypes import Kind
from ckptscope.core.errors import DamageError, NotFoundError, UndecodableError, UsageError
from ckptscope.core.findings import Finding, finding
from ckptscope.core.manifest import RecountKind
from ckptscope.core.tensors import Tensor
from ckptscope.layouts.companions import Companions
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.opening import open_candidate
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import TRAINER_RECORD, Save, optimizer_state_names
from ckptscope.loading.targets import Candidate
from ckptscope.model.names import without_wrappers
from ckptscope.model.roles import is_buffer
from ckptscope.model.selection import under
from ckptscope.model.training.optimizers import (
    Optimizer,
    is_named_as_average,
    optimizers_in,
    parameters_among,
)
from ckptscope.model.training.progress import (
    TrainingProgress,
    from_checkpoint,
    from_name,
    from_trainer_record,
)
from ckptscope.model.training.summary import SWAPPED
from ckptscope.sources.session import Session
from ckptscope.values.decode import open_values
from ckptscope.values.numbers import to_numbers

_SAMPLED_TENSORS = 8
_SWA = re.compile(r"(^|[._])swa[._]", re.I)
_VARIANCES = ("running_var", "moving_variance")


class OpenSave:
    """All the files of one save, open. Close it when done.

    Attributes:
        save: Where its files are.
        path: Its file or folder, as results show it.
        is_folder: Whether it is a folder of files, and not one file that holds everything.
        faults: Why any of its files could not be opened.
        files: The files that were opened, by their names in its folder.
        checkpoint: The one of them that holds the weights.
        companions: The small files in its folder.
        trainer_record: What transformers' Trainer recorded, which is empty for other trainers.
    """

    def __init__(self, save: Save, options: Loading) -> None:
        self.save = save
        self.path = str(save.place)
        self.is_folder = save.is_folder
        self.faults: list[Finding] = []
        self.files: dict[str, Checkpoint] = {}

        self.checkpoint: Checkpoint | None = None
        if save.weights:
            self.checkpoint = self._open(
                save.weights.narrowed(options.get("weights_entry")), options
            )
        for file in save.others:
            self._open(Candidate(file, was_discovered=True), options)
        if save.weights is None:
            message, hint = f"{self.path} has no weights", "the save stopped early"
            self.faults.append(finding("missing-file", message, hint))

        self.companions = Companions(None)
        if self.is_folder:
            self.companions = Companions(save.place.child(TRAINER_RECORD))
        self.trainer_record: Mapping[str, Any] = {}
        try:
            self.trainer_record = self.companions.json(TRAINER_RECORD)
        except DamageError as error:
            self.faults.append(error.finding)

    def _open(self, candidate: Candidate, options: Loading) -> Checkpoint | None:
        try:
            checkpoint = open_candidate(candidate, options)
        except (NotFoundError, DamageError, UsageError) as error:
            self.faults.append(finding("missing-file", error.message, error.hint))
            return None
        name = checkpoint.companions.file_name or candidate.location.name
        if name in self.files:  # as each of Megatron's ranks has
            name += f" in {candidate.location.parent.name}"
        self.files[name] = checkpoint
        return checkpoint

    def close(self) -> None:
        """Close all its files."""
        for checkpoint in self.files.values():
            checkpoint.close()

    @property
    def is_readable(self) -> bool:
        """Whether it has weights, in a file without damage."""
        if self.checkpoint is None:
            return False
        return not any(item.is_damage for item in self.checkpoint.manifest.findings)

    @property
    def trainer(self) -> str | None:
        """The trainer whose state is in one file with the weights, such as Lightning."""
        if self.checkpoint and self.checkpoint.training:
            return self.checkpoint.training.trainer
        return None

    @cached_property
    def progress(self) -> TrainingProgress:
        """Its step, epoch, loss and learning rate, from whichever of its files records each."""
        progress = from_trainer_record(self.trainer_record)
        for checkpoint in self.files.values():
            training = None
            if checkpoint is self.checkpoint:
                training = checkpoint.training
            contents = checkpoint.contents
            read = partial(_last_value, checkpoint=checkpoint)
            recorded = from_checkpoint(training, contents.tensors, contents.metadata, read)
            progress = progress.completed_by(recorded)
        place = self.save.place
        if self.is_folder or self.save.is_by_ranks or not self.is_readable:
            progress = progress.completed_by(from_name(place.name))
        if self.save.is_by_ranks and not re.search(r"\d", place.name):  # as `global_step_5/actor`
            progress = progress.completed_by(from_name(place.parent.name))
        return progress

    @property
    def records_step_or_epoch(self) -> bool:
        """Whether it says how far the run had come."""
        return self.progress.step is not None or self.progress.epoch is not None

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Its parameters as they were trained, by name.

        The names have no wrappers, which a run that is resumed on other hardware may gain or lose.
        """
        if self.checkpoint is None or not self.is_readable:
            return {}
        model = self.checkpoint.model
        parameters = parameters_among(
            tensor
            for tensor in self._trained_tensors(self.checkpoint)
            if model.prefix + tensor.name not in model.trainer_state
        )
        if self.checkpoint.training and not model.weights_entry:
            # The trainer's own scalars, such as the loss, are among the weights.
            parameters = [tensor for tensor in parameters if tensor.shape]
        return {without_wrappers(tensor.name): tensor for tensor in parameters}

    def _trained_tensors(self, checkpoint: Checkpoint) -> list[Tensor]:
        """Return the model's tensors, or the trained ones where averages have taken their place."""
        tensors, training = checkpoint.model.tensors, checkpoint.training
        entry = SWAPPED.get(self.trainer or "")
        if not (entry and training and training.remark):
            return tensors
        trained = {
            tensor.name.removeprefix("module."): tensor
            for tensor in under(checkpoint.contents.tensors, entry, self.path)
        }
        return [
            trained.get(tensor.name, tensor)._replace(name=tensor.name, alias_of=tensor.alias_of)
            for tensor in tensors
        ]

    @cached_property
    def averages(self) -> dict[str, Tensor]:
        """The averaged (EMA) copies of its parameters, by name."""
        checkpoint = self.checkpoint
        if checkpoint is None or not self.is_readable:
            return {}
        model = checkpoint.model
        if checkpoint.training and checkpoint.training.remark:  # they took the weights' place
            copies = model.tensors
        else:
            copies = [
                tensor
                for tensor in checkpoint.contents.tensors
                if model.trainer_state.get(tensor.name) is RecountKind.EMA
                or (tensor.name not in model.trainer_state and is_named_as_average(tensor.name))
            ]
        floats = (own for own in copies if own.dtype.holds_reals and own.elements > 1)
        # Stochastic weight averaging is meant to start late in a run.
        return {own.name: own for own in floats if not (is_buffer(own) or _SWA.search(own.name))}

    @cached_property
    def variances(self) -> dict[str, Tensor]:
        """Its batch norms' running variances, by name."""
        if self.checkpoint is None or not self.is_readable:
            return {}
        tensors = self._trained_tensors(self.checkpoint)
        found = (tensor for tensor in tensors if tensor.name.endswith(_VARIANCES))
        return {without_wrappers(tensor.name): tensor for tensor in found}

    @cached_property
    def optimizers(self) -> list[tuple[Optimizer, Checkpoint]]:
        """Each optimizer, with the file that holds it."""
        return [
            (optimizer, file)
            for file in self.files.values()
            for optimizer in optimizers_in(file.contents.tensors, file.contents.metadata)
        ]

    @cached_property
    def optimizer_step(self) -> float | None:
        """How many steps the first optimizer has counted."""
        if not self.optimizers:
            return None
        optimizer, file = self.optimizers[0]
        # Adam counts for each parameter, and the last ones are the least likely to be frozen.
        counters = [slots["step"] for slots in optimizer.slots.values() if "step" in slots]
        sampled = counters[:1] + counters[-2:]
        return max((_last_value(counter, file) or 0 for counter in sampled), default=None)

    def sample(self) -> tuple[float | None, ...]:
        """Read a few of the weights' values, which are equal in a copy."""
        if self.checkpoint is None:
            return ()
        return _sample(self.weights.values(), self.checkpoint)

    @cached_property
    def optimizer_sample(self) -> tuple[float | None, ...]:
        """A few values of the first optimizer's state, and its step."""
        if not self.optimizers:
            return ()
        optimizer, file = self.optimizers[0]
        state = [tensor for slots in optimizer.slots.values() for tensor in slots.values()]
        averages = [tensor for tensor in state if tensor.elements > 1]
        return (*_sample(averages, file), self.optimizer_step)

    def display_name(self, path: str, session: Session) -> str:
        """Return a weight's own name, or optimizer state's after its parameter, given a path."""
        for _, file in self.optimizers:
            if name := optimizer_state_names(file, session).get(path):
                return name
        if self.checkpoint:
            return path.removeprefix(self.checkpoint.model.prefix)
        return path


def _sample(tensors: Iterable[Tensor], checkpoint: Checkpoint) -> tuple[float | None, ...]:
    ordered = sorted(tensors, key=attrgetter("name"))
    stride = len(ordered) // _SAMPLED_TENSORS + 1
    return tuple(_last_value(tensor, checkpoint) for tensor in ordered[::stride])


def _last_value(tensor: Tensor, checkpoint: Checkpoint) -> float | None:
    if not tensor.elements or tensor.dtype.kind in (Kind.STRING, Kind.COMPLEX):
        return None
    try:
        values = open_values(tensor, checkpoint.store)
        last = values.read(values.size - 1, values.size)
        return float(to_numbers(last, values.dtype)[0])
    except (UndecodableError, DamageError):
        return None
