"""`history`: where a run went wrong, and what it can be resumed from."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from math import inf, isnan

from ckptscope.checks.registry import examine
from ckptscope.checks.subject import Subject
from ckptscope.commands.history.movement import (
    WeightDelta,
    drift_of,
    moved_most,
    moves_between,
    squared_gradients,
)
from ckptscope.commands.history.order import in_order
from ckptscope.commands.history.resuming import resumption
from ckptscope.commands.history.run import History, Stage
from ckptscope.commands.history.saves import OpenSave
from ckptscope.commands.history.spikes import SpikeDetector, has_shrunk_back
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import CkptscopeError, DamageError, EmptyFolderError
from ckptscope.core.findings import Finding, Verdict, finding, verdict_of, worst_first
from ckptscope.core.formatting import plural, some_of
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import optimizer_state_names, saves_in
from ckptscope.loading.targets import Targets
from ckptscope.model.heat import EQUAL
from ckptscope.model.names import layer_of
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
        self._watch = SpikeDetector()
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
            if self._repeats(save, may_be_copy, moves, findings):
                self.stages[-1].copies.append(save.path)
                return
            self.stages.append(self._stage(save, moves, findings))
            self._blame_first_save(moves)
            self.has_moved |= {
                name: self.has_moved.get(name, False) or bool(move.distance)
                for name, move in moves.items()
            }
            # The next is compared with the last whose numbers could be trusted.
            if save.weights and not _has_bad_weights(save, findings):
                closer.pop_all()
                self.close()
                self._before = save

    def _checked(self, save: OpenSave) -> list[Finding]:
        findings = list(save.faults)
        for checkpoint in save.files.values():
            try:
                report = examine(Subject(checkpoint, self._session, self._quick))
                findings += [*checkpoint.manifest.findings, *report.findings]
            except DamageError as error:
                findings.append(error.finding)
        if save.progress.step in (0, 1):  # a warm-up's first step has no learning rate
            findings = [item for item in findings if item.code != "untrained-adapter"]
        return findings

    def _repeats(
        self,
        save: OpenSave,
        may_be_copy: bool,
        moves: Mapping[str, WeightDelta],
        findings: Sequence[Finding],
    ) -> bool:
        """Whether it is the save before under another name, and no worse."""
        before = self._before
        if (
            before is None
            or self.stages[-1].path != before.path
            or verdict_of(findings) is not Verdict.PASS
        ):
            return False
        counters = zip(save.progress[:2], before.progress[:2], strict=True)
        is_same_step = next(
            (mine == theirs for mine, theirs in counters if None not in (mine, theirs)), False
        )
        if self._quick:
            return may_be_copy and is_same_step
        is_equal = len(moves) == len(save.weights) and not any(
            move.distance for move in moves.values()
        )
        return is_equal and (may_be_copy or is_same_step)

    def _blame_first_save(self, moves: Mapping[str, WeightDelta]) -> None:
        """Nothing came before it, so only the second save can show that it had blown up."""
        if len(self.stages) != 2 or not (name := self.stages[1].worst) or name not in moves:
            return
        first, second = self.stages
        if second.verdict is Verdict.WARN and has_shrunk_back(moves[name]):
            alarm = finding(
                "sudden-change",
                f"{first.path}: {name} is far larger than in the next save",
                tensors=[name],
            )
            findings = worst_first([*first.findings, alarm])
            rest = tuple(item for item in second.findings if item.code != "sudden-change")
            self.stages[0] = first._replace(
                findings=findings, verdict=verdict_of(findings), worst=name
            )
            self.stages[1] = second._replace(findings=rest, verdict=verdict_of(rest))

    def _stage(
        self, save: OpenSave, moves: Mapping[str, WeightDelta], findings: list[Finding]
    ) -> Stage:
        findings += _other_changes(save, self._before)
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

    def _sudden_changes(
        self, save: OpenSave, moves: Mapping[str, WeightDelta]
    ) -> Iterator[Finding]:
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
        if grown := self._watch.sudden_squares(squared_gradients(save, self._session)):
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
        entry = save.checkpoint and save.checkpoint.model.weights_entry
        return name.removeprefix(f"{entry}.")


def _by_layer(moves: Mapping[str, WeightDelta]) -> dict[str, float]:
    """The drift of each layer as a whole."""
    layers: dict[str, list[WeightDelta]] = defaultdict(list)
    for name, move in moves.items():
        layers[layer.name if (layer := layer_of(name)) else name.rpartition(".")[0] or name].append(
            move
        )
    drifts = {
        name: drift_of(members) if any(move.distance for move in members) else EQUAL
        for name, members in layers.items()
    }
    return {name: inf if drift is None else drift for name, drift in drifts.items()}


def _size_of(move: WeightDelta) -> str:
    if not move.before:
        return "from zero"
    return f"by {move.relative:{',.3g' if move.relative < 1000 else ',.0f'}} times its length"


def _has_bad_weights(save: OpenSave, findings: Iterable[Finding]) -> bool:
    bad = [name for item in findings if item.code == "non-finite" for name in item.tensors]
    return any(name.split(".", skipped)[-1] in save.weights for name in bad for skipped in range(4))


def _other_changes(save: OpenSave, before: OpenSave | None) -> Iterator[Finding]:
    """What no distance can show."""
    if save.progress.loss is not None and isnan(save.progress.loss):
        yield finding("sudden-change", f"{save.path}: its loss is NaN")
    earlier = before.weights if before and save.weights else {}
    if lost := [
        name
        for name, old in earlier.items()
        if name not in save.weights or save.weights[name].shape != old.shape
    ]:
        what = f"{plural(len(lost), 'tensor')} of the save before"
        yield finding(
            "sudden-change",
            f"{save.path}: {what} vanished or changed shape: {some_of(lost)}",
            tensors=lost,
        )
