"""Defines the manifest: everything that a checkpoint's headers say, with its totals."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple

from ckptscope.core.findings import Finding, Severity, has
from ckptscope.core.showing import viewable
from ckptscope.core.tensors import Tensor


class File(NamedTuple):
    """One of a checkpoint's files, and its size."""

    path: str
    bytes: int


class LongArray(NamedTuple):
    """A metadata array that was left in the file."""

    type: str
    length: int
    first: list[Any]


class RecountKind(StrEnum):
    """Why some elements are not parameters, or stand for several."""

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
    inferred: bool  # from names and shapes, rather than stated by the file


class Totals(NamedTuple):
    """The size of the listed tensors, with the adjustments from elements to parameters."""

    tensors: int
    elements: int
    bytes: int
    parameters: int
    adjustments: tuple[Adjustment, ...]
    partial: bool  # some tensors could not be listed, or not be counted


class Recount(NamedTuple):
    """Why a tensor's parameter count differs from its number of elements."""

    kind: RecountKind
    parameters: int
    inferred: bool
    description: str = ""  # where the kind doesn't say enough
    exact: bool = True


@viewable
class Manifest(NamedTuple):
    """A checkpoint's tensors and metadata, as its headers list them. It holds no values.

    Attributes:
        path: The file, folder or URL that was opened.
        format: The name of its format; None if that is not known.
        files: The files that it is made of.
        tensors: The selected tensors, in the order of the files.
        totals: Their elements, bytes and parameters.
        metadata: Everything in it other than tensors.
        findings: What the headers show to be wrong, or worth knowing.
        details: The format's own facts: opset, context length and so on.
        state_key: The entry that the names are relative to.
        recounts: By name, each tensor whose elements are not one parameter each.
    """

    path: str
    format: str | None
    files: tuple[File, ...]
    tensors: tuple[Tensor, ...]
    totals: Totals
    metadata: Mapping[str, Any]
    findings: tuple[Finding, ...]
    details: Mapping[str, Any]
    state_key: str | None
    recounts: Mapping[str, Recount]

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return not has(Severity.ERROR, self.findings)

    @property
    def unreadable(self) -> bool:
        """Whether damage left nothing to show."""
        damaged = any(item.is_damage for item in self.findings)
        return damaged and not self.tensors and not self.metadata

    def parameters_of(self, tensor: Tensor) -> int:
        """Return how many parameters one of its tensors counts for."""
        recount = self.recounts.get(tensor.name)
        if recount is None:
            return tensor.elements
        return recount.parameters
