"""Rules on how a save differs from the one before it. `history` runs them after `check`'s."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import isnan

from ckptscope.commands.history.deltas import Deltas, WeightDelta
from ckptscope.commands.history.saves import OpenSave
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.sources.session import Session


@dataclass(frozen=True)
class Change:
    """A save, and how it differs from those before it.

    Attributes:
        save: The save.
        before: The last one whose weights could be trusted.
        session: For naming optimizer state.
        weight_spikes: The weights that moved suddenly, the worst first.
        gradient_spikes: How many times each of the optimizer's averages that exploded has grown.
        variance_spikes: The batch norms' variances that exploded, the worst first.
    """

    save: OpenSave
    before: OpenSave | None
    session: Session
    weight_spikes: Deltas = field(default_factory=dict)
    gradient_spikes: Mapping[str, float] = field(default_factory=dict)
    variance_spikes: Deltas = field(default_factory=dict)


@rule("finite-loss", code="sudden-change", when=lambda change: change.save.progress.loss)
def finite_loss(change: Change) -> Iterator[Result]:
    """The loss that a save records must not be NaN."""
    if isnan(change.save.progress.loss or 0):
        yield Failed("its loss is NaN")
    yield Passed()


@rule("same-tensors", code="sudden-change", when=lambda change: change.save.weights)
def same_tensors(change: Change) -> Iterator[Result]:
    """A save must have each weight of the one before, in the same shape."""
    if change.before:
        shapes = {name: tensor.shape for name, tensor in change.save.weights.items()}
        earlier = change.before.weights
        if lost := [name for name in earlier if shapes.get(name) != earlier[name].shape]:
            tensors = f"{plural(len(lost), 'tensor')} of the save before"
            yield Failed(f"{tensors} vanished or changed shape: {some_of(lost)}", lost)
    yield Passed()


@rule("steady-weights", code="sudden-change")
def steady_weights(change: Change) -> Iterator[Result]:
    """No weight should move far more than is usual for the run."""
    if spikes := change.weight_spikes:
        worst, *others = spikes
        message = f"{worst} moved {_how_far(spikes[worst])}, far more than is usual for this run"
        if others:
            message += f", and {plural(len(others), 'other tensor')} too"
        yield Failed(message, spikes)
    yield Passed()


def blown_up_at_start(name: str, path: str) -> Finding:
    """Return the `steady-weights` finding for a first save, which only the second reveals."""
    failure = Failed(f"{name} is far larger than in the next save", [name])
    return steady_weights.finding(failure, path)


def _how_far(delta: WeightDelta) -> str:
    if not delta.before:
        return "from zero"
    if delta.relative < 1000:
        return f"by {delta.relative:,.3g} times its length"
    return f"by {delta.relative:,.0f} times its length"


@rule("steady-gradients", code="sudden-change")
def steady_gradients(change: Change) -> Iterator[Result]:
    """The optimizer's running averages of the gradients should not explode."""
    if spikes := change.gradient_spikes:
        worst = next(iter(spikes))
        name = change.save.display_name(worst, change.session)
        yield Failed(f"{name} grew {spikes[worst]:.2g} times, so its gradients exploded", spikes)
    yield Passed()


@rule("steady-statistics", code="sudden-change")
def steady_statistics(change: Change) -> Iterator[Result]:
    """A batch norm's running variance should not explode."""
    if spikes := change.variance_spikes:
        worst, delta = next(iter(spikes.items()))
        message = f"{worst} grew from {delta.before:,.3g} to {delta.after:,.3g}"
        if len(spikes) > 1:
            message += f", and {plural(len(spikes) - 1, 'other variance')} too"
        yield Failed(message, spikes)
    yield Passed()
