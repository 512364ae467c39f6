"""The result of `history`: a row for each save of a run, and what the rows come to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import inf

from ckptscope.core.documents import Json, document, plain
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.findings import Finding, Severity, Verdict, verdict_of
from ckptscope.core.formatting import natural_order, some_of
from ckptscope.core.showing import viewable
from ckptscope.model.collapsing import collapsed_names

_MOST_ROWS = 20
_MOST_LAYERS = 24


@dataclass(frozen=True)
class Stage:
    """One save of a run. What it doesn't record is None.

    Attributes:
        path: Its file or folder.
        step: The optimizer steps so far.
        epoch: The epochs so far.
        loss: The last that was logged, or Lightning's monitored score.
        learning_rate: The current one.
        drift: The relative L2 distance from the last save whose weights could be trusted.
        worst: The tensor that went bad, or else the one that moved most.
        resumable: Whether training could go on from it; None if that isn't known.
        not_resumable: Why not.
        findings: Those of `check`, and any sudden change.
        copies: The paths that repeat it, such as `last.ckpt`.
        drift_by_layer: The drift of each layer.
    """

    path: str
    step: int | float | None
    epoch: int | float | None
    loss: float | None
    learning_rate: float | None
    drift: float | None
    worst: str | None
    resumable: bool | None
    not_resumable: list[str]
    findings: tuple[Finding, ...]
    copies: list[str]
    drift_by_layer: dict[str, float]

    @property
    def verdict(self) -> Verdict:
        """What its findings come to."""
        return verdict_of(self.findings)

    @property
    def faults(self) -> list[Finding]:
        """Its errors and warnings."""
        return [item for item in self.findings if item.severity is not Severity.NOTE]

    def to_json(self) -> Json:
        """Return it as JSON."""
        layers = {name: _drift_json(drift) for name, drift in self.drift_by_layer.items()}
        return {
            "path": self.path,
            "step": self.step,
            "epoch": self.epoch,
            "loss": plain(self.loss),
            "learning_rate": plain(self.learning_rate),
            "drift": self.drift,
            "worst": self.worst,
            "verdict": self.verdict,
            "resumable": self.resumable,
            "not_resumable": self.not_resumable,
            "findings": [item.to_json() for item in self.findings],
            "copies": self.copies,
            "drift_by_layer": layers,
        }


def _drift_json(drift: float) -> float | None:
    if drift == inf:
        return None
    return max(drift, 0)  # a heat map marks a layer that didn't move with a negative number


@viewable
@dataclass(frozen=True)
class History:
    """The result of `history`.

    Attributes:
        checkpoints: The saves, in the order in which they were made.
        never_moved: The weights that are the same in all of them.
        values_read: Whether weights were read, as they are without `quick`.
        failures: Why each other target could not be opened.
    """

    checkpoints: list[Stage]
    never_moved: list[str]
    values_read: bool
    failures: list[CkptscopeError]

    @property
    def ok(self) -> bool:
        """Whether every target was examined, and no save failed."""
        has_failed = any(stage.verdict is Verdict.FAIL for stage in self.checkpoints)
        return not self.failures and not has_failed

    @property
    def first_bad(self) -> Stage | None:
        """The first save that doesn't pass."""
        bad = (stage for stage in self.checkpoints if stage.verdict is not Verdict.PASS)
        return next(bad, None)

    @property
    def last_good(self) -> str | None:
        """The path of the save before that one, or of the last if all pass."""
        return next((stage.path for stage in reversed(self._good)), None)

    @property
    def last_resumable(self) -> str | None:
        """The path of the last good save from which training could go on."""
        return next((stage.path for stage in reversed(self._good) if stage.resumable), None)

    @property
    def _good(self) -> list[Stage]:
        return list(takewhile(lambda stage: stage.verdict is Verdict.PASS, self.checkpoints))

    @property
    def abridged(self) -> list[int]:
        """The positions of the saves worth showing: the ends, the turns, and others evenly."""
        count = len(self.checkpoints)
        if count <= _MOST_ROWS:
            return list(range(count))
        wanted = [0, count - 1]
        for turn in self._turns():
            wanted += [turn, turn - 1, turn + 1, turn - 2]
        stride = 2 * (count // _MOST_ROWS) + 1
        wanted += range(0, count, stride)
        distinct = [position for position in dict.fromkeys(wanted) if 0 <= position < count]
        return sorted(distinct[:_MOST_ROWS])

    def _turns(self) -> list[int]:
        """Return where the verdict or the resumability changes, the first bad save first."""
        states = [(stage.verdict, stage.resumable) for stage in self.checkpoints]
        turns = [at for at in range(1, len(states)) if states[at] != states[at - 1]]
        first_bad = len(self._good)
        return sorted(turns, key=lambda position: position != first_bad)

    @property
    def heat(self) -> dict[str, dict[int, float]]:
        """The drift, by layer and then by position. Neighbours in a deep model share a row."""
        names = {name for stage in self.checkpoints for name in stage.drift_by_layer}
        layers = sorted(names, key=natural_order)
        layers_in_row = len(layers) // (_MOST_LAYERS + 1) + 1
        positions = self.abridged
        rows = {}
        for start in range(0, len(layers), layers_in_row):
            group = layers[start : start + layers_in_row]
            label = some_of(collapsed_names(group), 1)
            rows[label] = self._largest_drifts(group, positions)
        return rows

    def _largest_drifts(self, layers: Sequence[str], positions: Sequence[int]) -> dict[int, float]:
        largest = {}
        for position in positions:
            by_layer = self.checkpoints[position].drift_by_layer
            if drifts := [by_layer[layer] for layer in layers if layer in by_layer]:
                largest[position] = max(drifts)
        return largest

    def to_json(self) -> Json:
        """Return it as `--json` prints it."""
        first_bad = None
        if stage := self.first_bad:
            first_bad = {"path": stage.path, "tensor": stage.worst}
        return document(
            ok=self.ok,
            checkpoints=[stage.to_json() for stage in self.checkpoints],
            last_good=self.last_good,
            last_resumable=self.last_resumable,
            first_bad=first_bad,
            never_moved=self.never_moved,
            values_read=self.values_read,
            failures=[error.to_json() for error in self.failures],
        )
