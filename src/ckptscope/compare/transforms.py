"""What was done to pair two tensors. `str` of each is what results show."""

from enum import StrEnum
from typing import NamedTuple

from ckptscope.core.steps import Step, StepKind


class Naming(StrEnum):
    NAME_MAP = "name map"
    GGUF_NAME = "GGUF name"
    RECOVERED_NAME = "recovered name"
    CLEANED_NAME = "cleaned name"
    TIED = "tied"
    CONTENT = "identical content"
    DEQUANTIZE = "dequantize"
    ADAPTER = "apply adapter"
    ADAPTER_NAME = "adapter's module"
    WEIGHT_NORM = "fold weight norm"


class PrefixRemoved(NamedTuple):
    prefix: str
    side: str

    def __str__(self) -> str:
        return f"remove `{self.prefix}` from {self.side}"


class BatchNormFolded(NamedTuple):
    epsilon: float

    def __str__(self) -> str:
        return "fold batch norm"


Transform = Naming | BatchNormFolded | PrefixRemoved | StepKind | Step
