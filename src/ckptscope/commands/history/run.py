"""The result of `history`: a row for each save of a run, and what the rows come to."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from itertools import takewhile
from math import inf

from ckptscope.core.documents import Json, document, plain
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.findings import Finding, Severity, Verdict, verdict_of
from ckptscope.core.formatting import natural_order
from ckptscope.core.showing import viewable
from ckptscope.model.training.progress import Score

_INHERITED = ("non-finite", "sudden-change", "loss-rising")
_MOST_ROWS = 20


@dataclass(frozen=True)
class Stage:
    """One save of a run. What it doesn't record is None.

    Attributes:
        path: Its file or folder.
        step: The optimizer steps so far.
        epoch: The epochs so far.
        loss: The last that was logged, or the one that Lightning monitors.
        learning_rate: The current one.
        drift: The relative L2 distance from the last save whose weights could be trusted.
        worst: The tensor that went bad, or else the one that moved most.
        resumable: Whether training could go on from it; None if that isn't known.
        not_resumable: Why not, or why it isn't known.
        findings: Those of `check`, and those on the course of the run.
        copies: The paths that repeat it, such as `last.ckpt`.
        drift_by_layer: The drift of each layer.
        score: A monitored figure that is not a loss, such as an accuracy.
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
    score: Score | None

    @property
    def verdict(self) -> Verdict:
        """What its findings come to."""
        return verdict_of(self.findings)

    @property
    def faults(self) -> list[Finding]:
        """Its errors and warnings."""
        return [item for item in self.findings if item.severity is not Severity.NOTE]

    @property
    def has_diverged(self) -> bool:
        """Whether training itself went wrong here, so that every later save inherits the fault."""
        if any(item.is_damage for item in self.findings):  # which may look like anything
            return False
        faults = (item for item in self.faults if item.rule != "same-tensors")
        return any(item.code in _INHERITED for item in faults)

    def to_json(self) -> Json:
        """Return it as JSON."""
        score = None
        if self.score:
            score = {"name": self.score.name, "value": plain(self.score.value)}
        layers = {name: _drift_json(drift) for name, drift in self.drift_by_layer.items()}
        return {
            "path": self.path,
            "step": self.step,
            "epoch": self.epoch,
            "loss": plain(self.loss),
            "score": score,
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


@dataclass(frozen=True)
class Stop:
    """Weights that moved for the last time, while others went on.

    Attributes:
        path: The save from which on they are the same.
        step: That save's.
        tensors: Their names.
    """

    path: str
    step: int | float | None
    tensors: list[str]


@viewable
@dataclass(frozen=True)
class History:
    """The result of `history`.

    Attributes:
        checkpoints: The saves, in the order in which they were made.
        never_moved: The weights that are the same in all of them.
        values_read: Whether weights were read, as they are without `quick`.
        failures: Why each other target could not be opened.
        stopped_moving: The weights that moved at first and then no more, by when they stopped.
        strict: Whether a warning counts against `ok`.
    """

    checkpoints: list[Stage]
    never_moved: list[str]
    values_read: bool
    failures: list[CkptscopeError]
    stopped_moving: list[Stop]
    strict: bool

    @property
    def ok(self) -> bool:
        """Whether every target was examined and no save failed; if strict, that all passed."""
        accepted = {Verdict.PASS} if self.strict else {Verdict.PASS, Verdict.WARN}
        return not self.failures and {stage.verdict for stage in self.checkpoints} <= accepted

    @property
    def first_bad(self) -> Stage | None:
        """The first save that doesn't pass."""
        bad = (stage for stage in self.checkpoints if stage.verdict is not Verdict.PASS)
        return next(bad, None)

    @property
    def first_diverged(self) -> Stage | None:
        """The first save at which training itself had gone wrong."""
        return next((stage for stage in self.checkpoints if stage.has_diverged), None)

    @property
    def last_good(self) -> str | None:
        """The path of the last save with sound weights, before any divergence."""
        return next((stage.path for stage in reversed(self._good)), None)

    @property
    def last_resumable(self) -> str | None:
        """The path of the last good save from which training could go on."""
        return next((stage.path for stage in reversed(self._good) if stage.resumable), None)

    @property
    def _good(self) -> list[Stage]:
        sound = takewhile(lambda stage: not stage.has_diverged, self.checkpoints)
        # An average that is not updated leaves the trained weights as good as they are.
        return [own for own in sound if {item.rule for item in own.faults} <= {"moving-averages"}]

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
        firsts = (self.first_diverged, self.first_bad)
        return sorted(turns, key=lambda position: self.checkpoints[position] not in firsts)

    @property
    def heat(self) -> dict[str, dict[int, float]]:
        """The drift, by layer and then by position."""
        rows: dict[str, dict[int, float]] = defaultdict(dict)
        for position in self.abridged:
            for layer, drift in self.checkpoints[position].drift_by_layer.items():
                rows[layer][position] = drift
        return {layer: rows[layer] for layer in sorted(rows, key=natural_order)}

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
            stopped_moving=[asdict(stop) for stop in self.stopped_moving],
            values_read=self.values_read,
            failures=[error.to_json() for error in self.failures],
        )
