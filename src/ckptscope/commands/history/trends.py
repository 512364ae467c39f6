"""Rules on the course of a whole run: a loss that climbs, and weights that stand still.

They run once every save has been read, since only later saves show whether a change lasts.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from ckptscope.commands.history.deltas import Deltas
from ckptscope.commands.history.losses import Climb, Point, find_climb
from ckptscope.commands.history.run import Stage, Stop
from ckptscope.core.findings import worst_first
from ckptscope.core.formatting import plural
from ckptscope.core.rules import Failed, Passed, Result, rule, rules_in, run_rules
from ckptscope.model.training.progress import TrainingProgress

# A warm-up's first step has no learning rate, and a loss scaler skips steps until it has settled.
_SKIPPED_AT_START = 16
_SKIPPED_LATER = 1


@dataclass(frozen=True)
class Observation:
    """One save, as the course of the run needs it. None means that nothing could be compared.

    Attributes:
        progress: Its step, epoch and loss.
        weights_moved: Whether any weight differs from the save before.
        averages_moved: Whether any averaged (EMA) copy does.
    """

    progress: TrainingProgress
    weights_moved: bool | None
    averages_moved: bool | None


class Course:
    """What a run's saves showed, in their order."""

    def __init__(self) -> None:
        self.observations: list[Observation] = []
        self._last_moves: dict[str, int | None] = {}  # by weight, the position of that save
        self._last_compared: dict[str, int] = {}
        self._log: list[Point] = []
        self._maximises_reward = False

    def add(
        self,
        observation: Observation,
        deltas: Deltas,
        log: Sequence[tuple[float, float]],
        maximises_reward: bool,
    ) -> None:
        """Take the next save, with the steps and losses that its trainer had logged by then."""
        position = len(self.observations)
        self.observations.append(observation)
        for name, delta in deltas.items():
            self._last_compared[name] = position
            self._last_moves[name] = position if delta.has_moved else self._last_moves.get(name)
        if log:
            self._log = [Point(*point) for point in log]
        self._maximises_reward |= maximises_reward

    @property
    def never_moved(self) -> list[str]:
        """The weights that are the same in all saves."""
        return [name for name, position in self._last_moves.items() if position is None]

    def stops(self, stages: Sequence[Stage]) -> list[Stop]:
        """Return the weights that stopped moving while others went on, by when they stopped."""
        last_move = max(filter(None, self._last_moves.values()), default=0)
        by_position = defaultdict(list)
        for name, position in self._last_moves.items():
            if position is not None and position < min(last_move, self._last_compared[name]):
                by_position[position].append(name)
        return [
            Stop(stages[at].path, stages[at].step, by_position[at]) for at in sorted(by_position)
        ]

    @cached_property
    def climb(self) -> Climb | None:
        """The climb of the loss, with the position of the first save in it as its start."""
        if self._maximises_reward:
            return None
        progresses = [observation.progress for observation in self.observations]
        if not self._log:
            losses = enumerate(progress.loss for progress in progresses)
            return find_climb([Point(at, loss) for at, loss in losses if loss is not None])
        climb = find_climb(self._log)
        if climb is None:
            return None
        steps = enumerate(progress.step for progress in progresses)
        raised = (at for at, step in steps if step is not None and step >= climb.start)
        return climb._replace(start=next(raised, len(progresses)))

    @cached_property
    def stale_averages(self) -> list[int]:
        """The positions of the last saves, if in these the averages don't follow the weights."""
        judged = [
            (position, bool(own.averages_moved))
            for position, own in enumerate(self.observations)
            if own.weights_moved and own.averages_moved is not None
        ]
        if not judged or judged[-1][1]:
            return []
        stretches = groupby(judged, key=lambda pair: pair[1])
        *earlier, last = [[at for at, _ in stretch] for moved, stretch in stretches if not moved]
        # Averages may be updated less often than the run is saved.
        longest_pause = max(map(len, earlier), default=1)
        if len(last) == len(judged) or len(last) > longest_pause:
            return last
        return []


@dataclass(frozen=True)
class Moment:
    """One save's place in the course of its run."""

    course: Course
    position: int


def with_trends(stages: Sequence[Stage], course: Course) -> list[Stage]:
    """Return the rows, with what these rules find of each."""
    rules = rules_in(globals())
    judged = []
    for position, stage in enumerate(stages):
        findings = run_rules(rules, Moment(course, position), stage.path).findings
        judged.append(replace(stage, findings=worst_first([*stage.findings, *findings])))
    return judged


@rule("falling-loss", code="loss-rising")
def falling_loss(moment: Moment) -> Iterator[Result]:
    """The loss should not climb beyond its noise, and stay there."""
    climb = moment.course.climb
    if climb and moment.position >= climb.start:
        yield Failed(
            f"the loss is climbing, from {climb.lowest:,.3g} to {climb.last:,.3g} by the end"
        )
    yield Passed()


@rule("moving-weights", code="stalled")
def moving_weights(moment: Moment) -> Iterator[Result]:
    """Some weight should move as the steps go by."""
    observations = moment.course.observations[: moment.position + 1]
    if observations[-1].weights_moved is False:
        moves = [at for at, own in enumerate(observations) if own.weights_moved]
        earlier = [at for at, own in enumerate(observations[:-1]) if own.weights_moved is None]
        since = observations[max([0, *moves, *earlier])].progress
        skipped = _SKIPPED_LATER if moves else _SKIPPED_AT_START
        if length := _time_between(since, observations[-1].progress, skipped):
            yield Failed(f"no weight has moved for {length}")
    yield Passed()


def _time_between(start: TrainingProgress, end: TrainingProgress, skipped: int) -> str | None:
    """Return the steps or else the epochs between two saves, if a weight had to move in them."""
    if start.step is not None and end.step is not None:
        is_past_start = start.step > skipped and end.step - start.step > _SKIPPED_LATER
        if is_past_start or end.step - start.step > skipped:
            return plural(round(end.step - start.step), "step")
    elif start.epoch is not None and end.epoch is not None and end.epoch - start.epoch >= 1:
        return plural(round(end.epoch - start.epoch), "epoch")
    return None


@rule(
    "moving-averages",
    code="stalled",
    remedy="unless averaging is meant to start later, update the copy after each optimizer step",
)
def moving_averages(moment: Moment) -> Iterator[Result]:
    """An averaged (EMA) copy should follow the weights."""
    if moment.position in moment.course.stale_averages:
        yield Failed("the averaged (EMA) weights were not updated, though the trained ones moved")
    yield Passed()
