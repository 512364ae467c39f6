"""The result of `convert`: what was written, and what was done to each tensor."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from math import prod

from ckptscope.core.documents import Json, document
from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Shape
from ckptscope.core.showing import viewable
from ckptscope.core.steps import Step, StepKind
from ckptscope.transforms.naming import LeftOut

# The words under which a summary counts steps, in its order.
CHANGES = (
    "renamed", "transposed", "rearranged", "dequantized", "densified", "cast", "merged", "folded",
    "averaged",
)  # fmt: skip
_CHANGE_BY_STEP = {
    StepKind.RENAME: "renamed",
    StepKind.TRANSPOSE: "transposed",
    StepKind.DEQUANTIZE: "dequantized",
    StepKind.DENSIFY: "densified",
    StepKind.CAST: "cast",
    StepKind.AVERAGE: "averaged",
    StepKind.APPLY_ADAPTER: "merged",
    StepKind.FUSE_WEIGHT_NORM: "folded",
    StepKind.FUSE_BATCH_NORM: "folded",
}


@dataclass(frozen=True)
class WrittenTensor:
    """One tensor of the output.

    Attributes:
        name: Its name there.
        source: The stored name that it comes from.
        dtype: As written.
        shape: As written.
        changes: Each of `CHANGES` that applies to it, with its detail or evidence.
    """

    name: str
    source: str
    dtype: DType
    shape: Shape
    changes: dict[str, str]

    @property
    def bytes(self) -> int:
        """The size of its data."""
        return self.dtype.bytes_for(prod(self.shape))

    def to_json(self) -> Json:
        """Return it as plain data."""
        return {
            "name": self.name,
            "source": self.source,
            "dtype": self.dtype,
            "shape": list(self.shape),
            "changes": self.changes,
        }


@viewable
@dataclass(frozen=True)
class Conversion:
    """What a conversion wrote, or on a dry run would write.

    Attributes:
        source: The checkpoint that was converted; the first, if there were several.
        sources: Each of them.
        components: Those of a pipeline that was written as one, each in a folder of its name.
        files: The files of weights, and last their index if they are shards.
        companions: The config and tokenizer files beside them.
        tensors: What those files hold.
        left_out: The source's other tensors, each with the reason.
        warnings: The ways in which the output may not be what is expected.
        warning_codes: The code of each warning, in the same order.
        notes: What was assumed, or is worth knowing.
        uncertain_names: The names that a graph doesn't prove, each with the reason.
        dry_run: Whether nothing was written.
    """

    source: str
    sources: list[str]
    components: list[str]
    files: list[str]
    companions: list[str]
    tensors: list[WrittenTensor]
    left_out: list[LeftOut]
    warnings: list[str]
    warning_codes: list[str]
    notes: list[str]
    uncertain_names: Mapping[str, str]
    dry_run: bool

    @property
    def ok(self) -> bool:
        """True, since anything less raises, and writes nothing."""
        return True

    @property
    def summary(self) -> dict[str, int]:
        """The numbers of tensors and bytes, of tensors with each change, and of those left out."""
        counts = Counter(change for tensor in self.tensors for change in tensor.changes)
        return {
            "tensors": len(self.tensors),
            "bytes": sum(tensor.bytes for tensor in self.tensors),
            **{change: counts[change] for change in CHANGES},
            "left_out": len(self.left_out),
        }

    def details_of(self, change: str) -> list[str]:
        """Return the distinct details of one change, such as each pair of dtypes for `cast`."""
        details = (tensor.changes[change] for tensor in self.tensors if change in tensor.changes)
        return list(dict.fromkeys(details))

    def to_json(self) -> Json:
        """Return the document that `--json` prints."""
        return document(
            source=self.source,
            sources=self.sources,
            components=self.components,
            files=self.files,
            dry_run=self.dry_run,
            summary=self.summary,
            tensors=[tensor.to_json() for tensor in self.tensors],
            left_out=[asdict(item) for item in self.left_out],
            warnings=self.warnings,
            warning_codes=self.warning_codes,
            companions=self.companions,
            notes=self.notes,
            uncertain_names=dict(self.uncertain_names),
        )


def changes_of(steps: Iterable[Step]) -> dict[str, str]:
    """Return the changes that some steps count as, each with the detail of its last step."""
    details = {}
    for step in steps:
        change = _CHANGE_BY_STEP.get(step.kind, "rearranged")
        details[change] = step.detail or step.kind.value
    return {change: details[change] for change in CHANGES if change in details}
