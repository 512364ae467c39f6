"""`history`: checks each save of a training run, and compares it with the one before."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import attrgetter

from ckptscope.commands.history import rules
from ckptscope.commands.history.checking import check_save
from ckptscope.commands.history.deltas import (
    Deltas,
    deltas_of,
    drift_by_layer,
    drift_of,
    have_moved,
    mean_squared_gradients,
    moved_most,
)
from ckptscope.commands.history.order import in_order
from ckptscope.commands.history.resuming import resumability
from ckptscope.commands.history.run import History, Stage
from ckptscope.commands.history.saves import OpenSave
from ckptscope.commands.history.spikes import Interval, SpikeDetector, has_shrunk_back
from ckptscope.commands.history.trends import Course, Observation, with_trends
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import CkptscopeError, EmptyFolderError
from ckptscope.core.findings import Finding, Verdict, verdict_of, worst_first
from ckptscope.core.rules import rules_in, run_rules
from ckptscope.loading.options import Loading
from ckptscope.loading.runs import saves_in
from ckptscope.loading.targets import Targets
from ckptscope.model.training.progress import TrainingProgress, logged_losses, maximises_reward
from ckptscope.sources.session import Session

_CODES_THAT_BLAME_A_TENSOR = ("non-finite", "sudden-change", "all-zero")
_MOST_OUTER_LEVELS = 3  # of a path, before a weight's own name: an entry, and wrappers


@checked_arguments
def history(
    targets: Targets = ".",
    *,
    quick: bool = False,
    strict: bool = False,
    state_key: str | None = None,
    session: Session | None = None,
) -> History:
    """Check each save of a training run, and compare it with the one before.

    Args:
        targets: A run's folder, or a list of its saves.
        quick: Read only the headers and the trainer's records, and not the weights.
        strict: Make the result not `ok` if any save has a warning.
        state_key: The entry that holds the weights, in a save that has several entries.
        session: The `Session` whose threads, messages and connections to use.

    Returns:
        A row for each save, in the order in which they were made. `last_good` is the path of the
        last sound save, and `last_resumable` of the last from which training could go on.

    Raises:
        NotFoundError: The targets hold no save.
        UsageError: A folder holds several series of saves.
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
    if failures and not saves:
        raise failures[0]
    if not saves:
        raise EmptyFolderError("there is no save to look at", "name a run's folder")

    with closing(_RunReader(quick, session)) as reader:
        for summary in in_order(saves, options, quick):
            reader.add(OpenSave(summary.save, options), summary.may_be_copy)
    course = reader.course
    return History(
        with_trends(reader.stages, course),
        course.never_moved,
        not quick,
        failures,
        course.stops(reader.stages),
        strict,
    )


class _RunReader:
    """Takes a run's saves in order, and makes a row of each."""

    def __init__(self, quick: bool, session: Session) -> None:
        self.stages: list[Stage] = []
        self.course = Course()
        self._quick = quick
        self._session = session
        self._spikes = SpikeDetector()
        self._first_steps: dict[tuple[float | None, ...], float | None] = {}  # by optimizer sample
        self._baseline: OpenSave | None = None  # the last save whose weights could be trusted

    def close(self) -> None:
        if self._baseline:
            self._baseline.close()

    def add(self, save: OpenSave, may_be_copy: bool) -> None:
        """Take the next save. It is closed here, unless it becomes the baseline."""
        with ExitStack() as closer:
            closer.callback(save.close)
            findings = check_save(save, self._quick, self._session)
            deltas: Deltas = {}
            is_damaged = any(item.is_damage for item in findings)
            if not is_damaged:
                deltas = self._deltas_of("weights", save)

            is_sound = verdict_of(findings) is Verdict.PASS
            if is_sound and self._repeats_last_row(save, may_be_copy, deltas):
                self.stages[-1].copies.append(save.path)
                return

            if not is_damaged:
                findings += self._judge_change(save, deltas)
            self.stages.append(self._stage(save, deltas, worst_first(findings)))
            if len(self.stages) == 2:
                self._blame_first_save(deltas)
            self._observe(save, deltas)

            if save.weights and not is_damaged and not _has_non_finite_weights(save, findings):
                closer.pop_all()
                self.close()
                self._baseline = save

    def _deltas_of(self, tensors: str, save: OpenSave) -> Deltas:
        """Compare a save's `weights`, `variances` or `averages` with the baseline's."""
        if self._baseline is None or self._quick:
            return {}
        return deltas_of(attrgetter(tensors), self._baseline, save, self._session)

    def _observe(self, save: OpenSave, deltas: Deltas) -> None:
        """Note what only the whole run can judge: its losses, and what moved."""
        averages_moved = None
        if deltas:
            averages_moved = have_moved(self._deltas_of("averages", save))
        record = save.trainer_record
        observation = Observation(save.progress, have_moved(deltas), averages_moved)
        self.course.add(observation, deltas, logged_losses(record), maximises_reward(record))

    def _repeats_last_row(self, save: OpenSave, may_be_copy: bool, deltas: Deltas) -> bool:
        """Return whether a save is the one before it, under another name."""
        baseline = self._baseline
        if baseline is None or self.stages[-1].path != baseline.path:
            return False
        is_same_step = _is_same_step(save.progress, baseline.progress)
        if self._quick:
            return may_be_copy and is_same_step
        if len(deltas) != len(save.weights) or have_moved(deltas):
            return False
        return may_be_copy or is_same_step

    def _judge_change(self, save: OpenSave, deltas: Deltas) -> list[Finding]:
        change = rules.Change(save, self._baseline, self._session)
        if not self._quick:
            squares = mean_squared_gradients(save, self._session)
            change = replace(
                change,
                weight_spikes=self._spikes.weight_spikes(deltas, self._interval_to(save)),
                gradient_spikes=self._spikes.gradient_spikes(squares),
                variance_spikes=self._spikes.variance_spikes(self._deltas_of("variances", save)),
            )
        return run_rules(rules_in(vars(rules)), change, save.path).findings

    def _interval_to(self, save: OpenSave) -> Interval | None:
        if self._baseline is None:
            return None
        start, end = self._baseline.progress.step, save.progress.step
        if start is None or end is None or not 0 <= start < end:
            return None
        return Interval(start, end)

    def _stage(self, save: OpenSave, deltas: Deltas, findings: tuple[Finding, ...]) -> Stage:
        step = save.progress.step
        first_seen_at = self._first_steps.setdefault(save.optimizer_sample, step)
        resuming = resumability(save, self._baseline, deltas, findings, first_seen_at)
        return Stage(
            path=save.path,
            step=step,
            epoch=save.progress.epoch,
            loss=save.progress.loss,
            learning_rate=save.progress.learning_rate,
            drift=drift_of(deltas.values()),
            worst=self._blamed_tensor(save, findings) or moved_most(deltas),
            resumable=resuming.possible,
            not_resumable=resuming.reasons,
            findings=findings,
            copies=[],
            drift_by_layer=drift_by_layer(deltas),
            score=save.progress.score,
        )

    def _blamed_tensor(self, save: OpenSave, findings: Iterable[Finding]) -> str | None:
        for item in findings:
            if item.code in _CODES_THAT_BLAME_A_TENSOR and item.tensors:
                return save.display_name(item.tensors[0], self._session)
        return None

    def _blame_first_save(self, deltas: Deltas) -> None:
        """Move the second save's spike to the first, if it shows that the first had blown up."""
        first, second = self.stages
        name = second.worst
        if name is None or name not in deltas or second.verdict is not Verdict.WARN:
            return
        if has_shrunk_back(deltas[name]):
            blame = rules.blown_up_at_start(name, first.path)
            rest = tuple(item for item in second.findings if item.rule != blame.rule)
            self.stages = [
                replace(first, findings=worst_first([*first.findings, blame]), worst=name),
                replace(second, findings=rest),
            ]


def _is_same_step(a: TrainingProgress, b: TrainingProgress) -> bool:
    """Return whether two saves record the same step or, failing that, the same epoch."""
    if a.step is not None and b.step is not None:
        return a.step == b.step
    return a.epoch is not None and a.epoch == b.epoch


def _has_non_finite_weights(save: OpenSave, findings: Iterable[Finding]) -> bool:
    """Return whether NaN or Inf was found in the weights, and not only in the optimizer."""
    paths = [path for item in findings if item.code == "non-finite" for path in item.tensors]
    for path in paths:
        for outer_levels in range(_MOST_OUTER_LEVELS + 1):
            if path.split(".", outer_levels)[-1] in save.weights:
                return True
    return False
