"""What the rules about a config look at, and what they give."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.settings.record import Settings
from ckptscope.model.stacks import Stack

_STAGES = ("depths", "hidden_sizes", "num_block_repeats", "blocks_per_stage")


class Subject(NamedTuple):
    """One part of a model: its settings, and the tensors that they describe."""

    source: str  # of the settings, for messages
    path: str  # of this part within them
    settings: Settings
    tensors: Sequence[Tensor]  # as floats; one whose shape can't be known is `unknowable`
    stacks: list[Stack]
    exceptions: Mapping[str, Any]  # the model type's row of architectures.toml
    is_head_tied: bool | None

    def says(self, name: str, what: str) -> str:
        key = self.path + self.settings.spelled.get(name, name)
        return f"{self.source} says {what} ({key})"

    @property
    def generates(self) -> bool:
        return generates(self.settings)

    def is_exempt(self, rule: str) -> bool:
        """A model in stages, as Swin and most convolutional ones are, has no one depth or width."""
        is_staged = any(isinstance(self.settings.values.get(key), list) for key in _STAGES)
        return rule in self.exceptions.get("skip", ()) or (is_staged and rule != "vocabulary")


class Judgement(NamedTuple):
    """A rule's result. With neither a match nor a mismatch, it could not judge."""

    matched: bool = False
    mismatch: str | None = None
    tensors: Sequence[str] = ()


def shaped(tensors: Iterable[Tensor], rank: int | None = None) -> list[Tensor]:
    """Those whose shapes are known to be the weights' own."""
    return [
        tensor
        for tensor in tensors
        if not derive.is_unknowable(tensor)
        and tensor.elements
        and rank in (None, len(tensor.shape))
    ]


def generates(settings: Settings) -> bool:
    return (
        re.search(
            "CausalLM|LMHead|ConditionalGeneration", str(settings.values.get("architectures"))
        )
        is not None
    )
