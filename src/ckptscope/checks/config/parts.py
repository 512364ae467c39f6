"""Divides a model into the parts that its config describes, and runs a rule on each."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

from ckptscope.checks.companions import config_present
from ckptscope.checks.config.architectures import exceptions_for
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.rules import Logic, Passed, Result, Rule, Skipped, rule
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.settings.record import Settings
from ckptscope.model.stacks import Stack, divide, stacks_of

_STAGES = ("depths", "hidden_sizes", "num_block_repeats", "blocks_per_stage")


@dataclass(frozen=True)
class ModelPart:
    """One part of a model: its settings, and the tensors that they describe."""

    source: str  # of the settings, for messages
    path: str  # of this part within them
    settings: Settings
    tensors: Sequence[Tensor]  # as floats; one whose shape can't be known is `unknowable`
    stacks: list[Stack]
    exceptions: Mapping[str, Any]  # the model type's row of architectures.toml
    is_head_tied: bool | None

    def says(self, name: str, what: str) -> str:
        """Return the start of a message: what a setting says, under the source's own key."""
        key = self.path + self.settings.spelled.get(name, name)
        return f"{self.source} says {what} ({key})"

    def passed(self, what: str) -> Passed:
        """Return a pass, for the line that lists all that the settings agree with."""
        return agreement(self.source, what)

    @property
    def generates(self) -> bool:
        """Whether its class generates text."""
        return generates(self.settings)

    def is_exempt(self, rule_id: str) -> bool:
        """Return whether a rule doesn't fit this kind of model."""
        # A model in stages, as Swin and most convolutional ones are, has no one depth or width.
        is_staged = any(isinstance(self.settings.values.get(key), list) for key in _STAGES)
        if is_staged and rule_id != "vocabulary-size":
            return True
        return rule_id in self.exceptions.get("skip", ())


def agreement(source: str, what: str) -> Passed:
    """Return a pass, for the line that lists all that the settings in `source` agree with."""
    return Passed(what, heading=f"{source} against the weights")


@shared
def _parts_of(subject: Subject) -> list[ModelPart]:
    model = subject.model
    return [
        ModelPart(
            source=model.convention.settings_source,
            path=path,
            settings=settings,
            tensors=tensors,
            stacks=stacks_of(tensors),
            exceptions=exceptions_for(model.settings) | exceptions_for(settings),
            is_head_tied=model.is_head_tied,
        )
        for path, settings, tensors in divide(model.settings, model.tensors)
    ]


def config_rule(
    id: str, *, setting: str = "", topic: str = ""
) -> Callable[[Logic[ModelPart]], Rule[Subject]]:
    """Declare a rule that is run on each part, and that knows tensors by their usual names.

    It applies where it recognises a tensor. It also applies wherever `setting` is stated, and if
    it recognises nothing there, `topic` is reported as not checked.
    """

    def declare(judge: Logic[ModelPart]) -> Rule[Subject]:
        @shared
        def judge_parts(subject: Subject) -> list[Result]:
            return [result for part in _parts_of(subject) for result in judge(part)]

        def applies(subject: Subject) -> bool:
            if setting and subject.model.settings.text.number(setting):
                return True
            return bool(judge_parts(subject))

        @wraps(judge)
        def logic(subject: Subject) -> list[Result]:
            if results := judge_parts(subject):
                return results
            source = subject.model.convention.settings_source
            return [Skipped(f"what {source} says of the {topic}, since no rule fits this model")]

        return rule(id, code="config-mismatch", needs=config_present, when=applies)(logic)

    return declare


def shaped(tensors: Iterable[Tensor], rank: int | None = None) -> list[Tensor]:
    """Return those whose shapes are known to be the weights' own."""
    return [
        tensor
        for tensor in tensors
        if not derive.is_unknowable(tensor)
        and tensor.elements
        and rank in (None, len(tensor.shape))
    ]


def generates(settings: Settings) -> bool:
    """Return whether the stated class generates text."""
    classes = str(settings.values.get("architectures"))
    return re.search("CausalLM|LMHead|ConditionalGeneration", classes) is not None
