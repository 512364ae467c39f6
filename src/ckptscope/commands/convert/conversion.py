"""The result of `convert`."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ckptscope.commands.convert.outgoing import Change, LeftOut
from ckptscope.commands.convert.plan import Entry
from ckptscope.core.documents import Json, document
from ckptscope.core.showing import viewable


@viewable
class Conversion(NamedTuple):
    source: str
    files: list[str]
    tensors: list[Entry]
    left_out: list[LeftOut]
    warnings: list[str]
    dry_run: bool
    companions: list[str]  # config and tokenizer files, written beside the weights
    notes: list[str]
    uncertain_names: Mapping[str, str] = {}  # that a graph doesn't prove, each with the reason

    @property
    def ok(self) -> bool:
        return True  # anything less raises, and writes nothing

    @property
    def summary(self) -> dict[str, int]:
        counts = Counter(kind for entry in self.tensors for kind in entry.changes)
        sizes = {"tensors": len(self.tensors), "bytes": sum(entry.bytes for entry in self.tensors)}
        return (
            sizes | {kind.value: counts[kind] for kind in Change} | {"left_out": len(self.left_out)}
        )

    def details_of(self, change: Change) -> list[str]:
        return list(
            dict.fromkeys(
                entry.changes[change] for entry in self.tensors if change in entry.changes
            )
        )

    def to_json(self) -> Json:
        return document(
            source=self.source,
            files=self.files,
            dry_run=self.dry_run,
            summary=self.summary,
            tensors=[entry._asdict() | {"shape": list(entry.shape)} for entry in self.tensors],
            left_out=[item._asdict() for item in self.left_out],
            warnings=self.warnings,
            companions=self.companions,
            notes=self.notes,
            uncertain_names=dict(self.uncertain_names),
        )
