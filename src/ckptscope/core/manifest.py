"""Everything that a checkpoint's headers say."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from ckptscope.core.findings import Finding, Severity, has
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor


class File(NamedTuple):
    path: str
    bytes: int


class LongArray(NamedTuple):
    """A metadata array that was left in the file."""

    type: str
    length: int
    first: list[Any]


class RecountKind(StrEnum):
    """Why some elements are no parameters, or stand for several."""

    TIED = "tied"
    BUFFER = "buffer"
    QUANTIZATION = "quantization"
    PACKED = "packed"
    PLUMBING = "plumbing"
    OPTIMIZER = "optimizer"
    EMA = "ema"


class Adjustment(NamedTuple):
    """One step from stored elements to parameters."""

    kind: RecountKind
    description: str
    elements: int  # signed
    tensors: int
    inferred: bool  # from names and shapes, as against stated by the file


class Totals(NamedTuple):
    tensors: int
    elements: int
    bytes: int
    parameters: int
    adjustments: tuple[Adjustment, ...]
    partial: bool  # some tensors could not be listed, or not be counted


class Recount(NamedTuple):
    """Why a tensor holds another number of parameters than of elements."""

    kind: RecountKind
    parameters: int
    inferred: bool
    description: str = ""  # where the kind doesn't say enough
    exact: bool = True


@viewable
class Manifest(NamedTuple):
    path: str
    format: str | None
    files: tuple[File, ...]
    tensors: tuple[Tensor, ...]
    totals: Totals
    metadata: Mapping[str, Any]
    findings: tuple[Finding, ...]
    details: Mapping[str, Any]  # the format's own facts: opset, context length and so on
    state_key: str | None  # the entry that the names are relative to
    recounts: Mapping[str, Recount]  # by tensor name

    @property
    def ok(self) -> bool:
        return not has(Severity.ERROR, self.findings)

    @property
    def unreadable(self) -> bool:
        """Whether damage left nothing to show."""
        damaged = any(item.is_damage for item in self.findings)
        return damaged and not self.tensors and not self.metadata

    def parameters_of(self, tensor: Tensor) -> int:
        recount = self.recounts.get(tensor.name)
        return tensor.elements if recount is None else recount.parameters
