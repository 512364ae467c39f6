"""`history`: where a run went wrong, and what it can be resumed from."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from math import inf

from ckptscope.checks.examinations import examine
from ckptscope.commands.check.command import with_verdict
from ckptscope.commands.history.movement import (
    Move,
    drift_of,
    moved_most,
    moves_between,
    second_moments,
)
from ckptscope.commands.history.order import in_order
from ckptscope.commands.history.resuming import resumption
from ckptscope.commands.history.run import History, Stage
from ckptscope.commands.history.saves import OpenSave
from ckptscope.commands.history.sudden import Watch
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import TRAINER_RECORD, optimizer_state_names, saves_in
from ckptscope.loading.targets import Targets
from ckptscope.model.arguments import checked_arguments
from ckptscope.model.errors import CkptscopeError, DamageError, EmptyFolderError
from ckptscope.model.findings import Finding, Verdict, finding, verdict_of, worst_first
from ckptscope.model.words import plural
from ckptscope.semantics.heat import EQUAL
from ckptscope.semantics.layers import layer_of
from ckptscope.sources.session import Session


@checked_arguments
def history(
    targets: Targets = ".",
    *,
    quick: bool = False,
    state_key: str | None = None,
    session: Session | None = None,
) -> History:
    """Checks each save of a run, and compares it with the one before. Two are open at a time.

    With `quick`, no weights are read.
    """
    session = session or Session()
    options: Loading = {
        "session": session,
        "seek_companions": True,
        "all": True,
        "weights_entry": state_key,
    }
    failures: list[CkptscopeError] = []
    saves = saves_in(targets, session, failures)
    if not saves:
        raise next(
            iter(failures), EmptyFolderError("there is no save to look at", "name a run's folder")
        )
    with closing(_Reader(quick, session)) as reader:
        for placed in in_order(saves, options, quick):
            reader.add(OpenSave(placed.save, options), placed.may_be_copy)
    still = [name for name, has_moved in reader.has_moved.items() if not has_moved]
    return History(reader.stages, still, not quick, failures)


class _Reader:
    def __init__(self, quick: bool, session: Session) -> None:
        self._quick, self._session = quick, session
        self._before: OpenSave | None = None
        self._watch = Watch()
        self.stages: list[Stage] = []
        self.has_moved: dict[str, bool] = {}

    def close(self) -> None:
        if self._before:
            self._before.close()

    def add(self, save: OpenSave, may_be_copy: bool) -> None:
        with ExitStack() as closer:
            closer.callback(save.close)
            findings, before = self._checked(save), self._before
            moves = moves_between(before, save, self._session) if before and not self._quick else {}
            if may_be_copy and self._repeats(save, moves, findings):
                self.stages[-1].copies.append(save.path)
                return
            self.stages.append(self._stage(save, moves, findings))
            self.has_moved |= {
                name: self.has_moved.get(name, False) or bool(move.distance)
                for name, move in moves.items()
            }
            # The next is compared with the last whose numbers could be trusted.
            if save.weights and all(move.distance < inf for move in moves.values()):
                closer.pop_all()
                self.close()
                self._before = save

    def _checked(self, save: OpenSave) -> list[Finding]:
        findings = list(save.faults)
        for checkpoint in save.files.values():
            try:
                findings += with_verdict(
                    checkpoint.manifest, list(examine(checkpoint, self._quick, self._session))
                ).manifest.findings
            except DamageError as error:
                findings.append(error.finding)
        save.companions.json(TRAINER_RECORD)
        return [*findings, *save.companions.faults.values()]

    def _repeats(
        self, save: OpenSave, moves: Mapping[str, Move], findings: Sequence[Finding]
    ) -> bool:
        """Whether it is the save before under another name, and no worse."""
        before = self._before
        if (
            before is None
            or self.stages[-1].path != before.path
            or verdict_of(findings) is not Verdict.PASS
        ):
            return False
        counters = [
            (mine, theirs)
            for mine, theirs in zip(save.progress[:2], before.progress[:2], strict=True)
            if None not in (mine, theirs)
        ]
        is_same_step = all(mine == theirs for mine, theirs in counters[:1])
        if self._quick:
            return is_same_step and bool(counters)
        return (
            is_same_step
            and len(moves) == len(save.weights)
            and not any(move.distance for move in moves.values())
        )

    def _stage(self, save: OpenSave, moves: Mapping[str, Move], findings: list[Finding]) -> Stage:
        findings += self._sudden_changes(save, moves) if not self._quick else []
        ranked = worst_first(findings)
        possible, reasons = resumption(save, self._before, moves, ranked)
        culprits = (
            name
            for item in ranked
            if item.code in ("non-finite", "sudden-change", "all-zero")
            for name in item.tensors
        )
        culprit = next(culprits, None)
        worst = self._display_name(save, culprit) if culprit else moved_most(moves)
        return Stage(
            save.path,
            *save.progress,
            drift_of(moves.values()),
            worst,
            verdict_of(ranked),
            possible,
            reasons,
            ranked,
            [],
            _by_layer(moves),
        )

    def _sudden_changes(self, save: OpenSave, moves: Mapping[str, Move]) -> Iterator[Finding]:
        start, end = self._before.progress.step if self._before else None, save.progress.step
        interval = (
            (start, end) if start is not None and end is not None and 0 <= start < end else None
        )
        if sudden := self._watch.sudden_moves(moves, interval):
            name, move = next(iter(sudden.items()))
            others = (
                f", and {plural(len(sudden) - 1, 'other tensor')} too" if len(sudden) > 1 else ""
            )
            size = _size_of(move)
            yield finding(
                "sudden-change",
                f"{save.path}: {name} moved {size}, far more than is usual for this run{others}",
                tensors=sudden,
            )
        if grown := self._watch.sudden_squares(second_moments(save, self._session)):
            name, times = next(iter(grown.items()))
            yield finding(
                "sudden-change",
                f"{save.path}: {self._display_name(save, name)} grew {times:.2g} times, so "
                "its gradients exploded",
                tensors=grown,
            )

    def _display_name(self, save: OpenSave, name: str) -> str:
        for _, file in save.optimizers:
            if named := optimizer_state_names(file, self._session).get(name):
                return named
        entry = save.model and save.model.annotations.weights_entry
        return name.removeprefix(f"{entry}.")


def _by_layer(moves: Mapping[str, Move]) -> dict[str, float]:
    """The drift of each layer as a whole."""
    layers: dict[str, list[Move]] = defaultdict(list)
    for name, move in moves.items():
        layers[layer.name if (layer := layer_of(name)) else name.rpartition(".")[0] or name].append(
            move
        )
    drifts = {
        name: drift_of(members) if any(move.distance for move in members) else EQUAL
        for name, members in layers.items()
    }
    return {name: inf if drift is None else drift for name, drift in drifts.items()}


def _size_of(move: Move) -> str:
    if not move.before:
        return "from zero"
    return f"by {move.relative:{',.3g' if move.relative < 1000 else ',.0f'}} times its length"
