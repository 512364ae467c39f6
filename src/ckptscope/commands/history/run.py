"""The result of `history`."""

from itertools import takewhile
from math import inf
from typing import NamedTuple

from ckptscope.core.documents import Json, document, plain
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.findings import Finding, Severity, Verdict
from ckptscope.core.formatting import natural_order, some_of
from ckptscope.core.showing import viewable
from ckptscope.model.collapsing import collapsed_names

_MOST_ROWS = 20
_MOST_LAYERS = 24


class Stage(NamedTuple):
    path: str
    step: int | float | None
    epoch: int | float | None
    loss: float | None
    learning_rate: float | None
    drift: float | None  # the relative L2 distance from the last save that could be read
    worst: str | None  # the tensor that went bad, else the one that moved most
    verdict: Verdict
    resumable: bool | None
    not_resumable: list[str]  # why
    findings: tuple[Finding, ...]
    copies: list[str]  # the paths, such as `last.ckpt`, that repeat it
    drift_by_layer: dict[str, float]

    @property
    def faults(self) -> list[Finding]:
        return [item for item in self.findings if item.severity is not Severity.NOTE]

    def to_json(self) -> Json:
        layers = {
            name: None if error == inf else max(error, 0)
            for name, error in self.drift_by_layer.items()
        }
        return self._asdict() | {
            "loss": plain(self.loss),
            "learning_rate": plain(self.learning_rate),
            "findings": [item.to_json() for item in self.findings],
            "drift_by_layer": layers,
        }


@viewable
class History(NamedTuple):
    checkpoints: list[Stage]
    never_moved: list[str]
    values_read: bool
    failures: list[CkptscopeError]

    @property
    def ok(self) -> bool:
        return not self.failures and all(
            row.verdict is not Verdict.FAIL for row in self.checkpoints
        )

    @property
    def first_bad(self) -> Stage | None:
        return next((row for row in self.checkpoints if row.verdict is not Verdict.PASS), None)

    @property
    def last_good(self) -> str | None:
        return next((row.path for row in reversed(self._good)), None)

    @property
    def last_resumable(self) -> str | None:
        return next((row.path for row in reversed(self._good) if row.resumable), None)

    @property
    def abridged(self) -> list[int]:
        """The positions worth a row: the ends, where something turns, and others evenly."""
        rows = self.checkpoints
        turns = [
            at
            for at in range(1, len(rows))
            if (rows[at].verdict, rows[at].resumable)
            != (rows[at - 1].verdict, rows[at - 1].resumable)
        ]
        turns.sort(key=lambda at: at != len(self._good))
        wanted = [0, len(rows) - 1, *(at + near for at in turns for near in (0, -1, 1, -2))]
        wanted += (
            range(0, len(rows), len(rows) // _MOST_ROWS * 2 + 1)
            if len(rows) > _MOST_ROWS
            else range(len(rows))
        )
        return sorted([at for at in dict.fromkeys(wanted) if 0 <= at < len(rows)][:_MOST_ROWS])

    @property
    def heat(self) -> dict[str, dict[int, float]]:
        """By layer and position, the drift. Neighbours in a deep model share a row."""
        layers = sorted(
            {name for row in self.checkpoints for name in row.drift_by_layer}, key=natural_order
        )
        size = len(layers) // (_MOST_LAYERS + 1) + 1
        cells = {}
        for group in (layers[at : at + size] for at in range(0, len(layers), size)):
            errors = {
                at: max(self.checkpoints[at].drift_by_layer.get(name, -inf) for name in group)
                for at in self.abridged
            }
            cells[some_of(collapsed_names(group), 1)] = {
                at: error for at, error in errors.items() if error > -inf
            }
        return cells

    @property
    def _good(self) -> list[Stage]:
        return list(takewhile(lambda row: row.verdict is Verdict.PASS, self.checkpoints))

    def to_json(self) -> Json:
        bad = self.first_bad
        return document(
            ok=self.ok,
            checkpoints=[row.to_json() for row in self.checkpoints],
            last_good=self.last_good,
            last_resumable=self.last_resumable,
            first_bad=bad and {"path": bad.path, "tensor": bad.worst},
            never_moved=self.never_moved,
            values_read=self.values_read,
            failures=[error.to_json() for error in self.failures],
        )
