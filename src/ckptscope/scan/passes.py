"""Makes one pass over many tensors' values: a kernel measures each piece, and results merge."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.tensors import Tensor, elements_in
from ckptscope.scan.executor import Reach, execute
from ckptscope.scan.stacks import (
    are_neighbours,
    can_be_stacked,
    has_stack_kernel,
    measure_in_stacks,
)
from ckptscope.sources.session import Advance, Session
from ckptscope.sources.threads import Once
from ckptscope.values.decode import open_unordered, open_values
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values
from ckptscope.values.store import Store

_WORTH_FORKING = 200_000_000  # elements, which take ten times as long as starting the workers
_SCRATCH_BYTES = 16  # for each element of the chunk that is being worked on

Unreadable = UndecodableError | DamageError


class Mergeable(Protocol):
    """A kernel's result for some values."""

    def merged(self, other: Self) -> Self:
        """Return the result for the values of both."""


Result = TypeVar("Result", bound=Mergeable)


class Input(NamedTuple):
    """A tensor that a kernel reads, with the store that holds its bytes."""

    tensor: Tensor
    store: Store
    in_order: bool = True  # sums and counts need no order, and read a transposed tensor quicker


class Measurement(NamedTuple, Generic[Result]):
    """A kernel, with the tensors to apply it to.

    `kernel(*values, piece)` is a pure function of the inputs' values, which have one size.
    """

    kernel: Callable[..., Result]
    inputs: tuple[Input, ...]
    initial: Result  # the result for no values at all


def scan(
    label: str, measurements: Sequence[Measurement[Result]], session: Session
) -> list[Result | Unreadable]:
    """Return each measurement's result, or why its values could not be read.

    One that can't be read stops no other.
    """
    results = [measurement.initial for measurement in measurements]
    failures: dict[int, Unreadable] = {}
    inputs = [each for measurement in measurements for each in measurement.inputs]
    _announce(inputs)
    total_bytes = sum(measurement.inputs[0].tensor.bytes for measurement in measurements)
    tasks = _tasks(measurements, failures)
    is_remote = any(each.store.is_remote for each in inputs)
    for task, found in execute(label, total_bytes, tasks, session, _reach(inputs), is_remote):
        for position, outcome in task.outcomes(found):
            if isinstance(outcome, Unreadable):
                failures.setdefault(position, outcome)
            elif results[position] is measurements[position].initial:
                results[position] = outcome
            else:
                results[position] = results[position].merged(outcome)
    return [failures.get(position, result) for position, result in enumerate(results)]


def _tasks(
    measurements: Sequence[Measurement[Any]], failures: dict[int, Unreadable]
) -> "Iterator[PieceTask | _StackTask]":
    """Yield the pieces of each large measurement, and one task for neighbouring small ones.

    One that can't be opened joins the `failures`.
    """
    for are_small, neighbours in groupby(enumerate(measurements), lambda own: _is_small(own[1])):
        if are_small:
            yield from _stack_tasks(neighbours)
            continue
        for position, measurement in neighbours:
            try:
                yield from piece_tasks(position, measurement.kernel, measurement.inputs)
            except (UndecodableError, DamageError) as error:
                failures[position] = error


def _stack_tasks(small: Iterable[tuple[int, Measurement[Any]]]) -> "Iterator[_StackTask]":
    task = _StackTask()
    for position, measurement in small:
        if not task.has_room_for(measurement):
            yield task
            task = _StackTask()
        task.add(position, measurement)
    yield task


def _is_small(measurement: Measurement[Any]) -> bool:
    tensors = [each.tensor for each in measurement.inputs]
    return has_stack_kernel(measurement.kernel) and all(map(can_be_stacked, tensors))


def measure_one(
    kernel: Callable[..., Result], values: Input, initial: Result, session: Session
) -> Result:
    """Return a kernel's result for one tensor.

    Raises:
        UndecodableError: Its values can't be known.
        DamageError: They are lost.
    """
    (outcome,) = scan("reading values", [Measurement(kernel, (values,), initial)], session)
    if isinstance(outcome, Unreadable):
        raise outcome
    return outcome


def _open(inputs: tuple[Input, ...]) -> list[Values]:
    opened = []
    for each in inputs:
        if each.in_order:
            opened.append(open_values(each.tensor, each.store))
        else:
            opened.append(open_unordered(each.tensor, each.store))
    return opened


class _OpenedInputs:
    """A measurement's values, opened once for all its pieces.

    A compressed or sparse tensor is costly to open.
    """

    def __init__(self, inputs: tuple[Input, ...]) -> None:
        self.inputs = inputs
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenedInputs, (self.inputs,)

    def forget(self) -> None:
        """Let go of the values. They are opened again when they are next asked for."""
        self._values = Once(partial(_open, self.inputs))

    @property
    def values(self) -> list[Values]:
        """The values of each input."""
        return self._values()


class PieceTask(NamedTuple):
    """The task of applying a kernel to one range of a measurement's values."""

    position: int  # of its measurement
    kernel: Callable[..., Any]
    opened: _OpenedInputs
    piece: range
    work: int
    memory: int

    def run(self, advance: Advance) -> Any:
        """Return the kernel's result for this piece, or why its values could not be read."""
        try:
            result = self.kernel(*self.opened.values, self.piece)
        except (UndecodableError, DamageError) as error:
            result = error
        advance(self.work)
        return result

    def outcomes(self, result: Any) -> Iterable[tuple[int, Any]]:
        """Return what `run` gave, with the position of its measurement."""
        return [(self.position, result)]


class _StackTask:
    """The task of applying one kernel to many small tensors."""

    def __init__(self) -> None:
        self.positions: list[int] = []
        self._measurements: list[Measurement[Any]] = []
        self._elements = 0
        self.work = 0

    @property
    def memory(self) -> int:
        return 2 * _SCRATCH_BYTES * self._elements

    def has_room_for(self, measurement: Measurement[Any]) -> bool:
        """Return whether a measurement may join: the task is small, with its kernel and stores."""
        if not self._measurements:
            return True
        last = self._measurements[-1]
        is_alike = _kernel_and_stores(measurement) == _kernel_and_stores(last)
        if self._elements >= CHUNK_ELEMENTS or not is_alike:
            return False
        # Remote tensors that lie apart each cost a round trip, which other tasks need not wait for.
        sides = zip(last.inputs, measurement.inputs, strict=True)
        return all(are_neighbours(a.tensor, b.tensor) for a, b in sides if a.store.is_remote)

    def add(self, position: int, measurement: Measurement[Any]) -> None:
        tensor = measurement.inputs[0].tensor
        self.positions.append(position)
        self._measurements.append(measurement)
        self._elements += tensor.elements
        self.work += tensor.bytes

    def run(self, advance: Advance) -> list[Any]:
        """Return the result of each measurement, or why its values could not be read."""
        results = _measure_small(self._measurements)
        advance(self.work)
        return results

    def outcomes(self, results: list[Any]) -> Iterable[tuple[int, Any]]:
        return zip(self.positions, results, strict=True)


def _kernel_and_stores(measurement: Measurement[Any]) -> tuple[Callable[..., Any], list[Store]]:
    return measurement.kernel, [each.store for each in measurement.inputs]


def _measure_small(measurements: Sequence[Measurement[Any]]) -> list[Any]:
    kernel, stores = _kernel_and_stores(measurements[0])
    sides = [[own.inputs[side].tensor for own in measurements] for side in range(len(stores))]
    try:
        return measure_in_stacks(kernel, sides, stores)
    except DamageError as error:
        if len(measurements) == 1:
            return [error]
    # One that is damaged must not take its neighbours with it.
    return [_measure_small([measurement])[0] for measurement in measurements]


def piece_tasks(
    position: int, kernel: Callable[..., Any], inputs: tuple[Input, ...]
) -> list[PieceTask]:
    """Cut the measurement at `position` into tasks, in the pieces that suit its inputs.

    Raises:
        UndecodableError: An input's values can't be known.
        DamageError: They are lost.
    """
    opened = _OpenedInputs(inputs)
    coarsest = max(opened.values, key=lambda values: values.step)
    stored_bytes = inputs[0].tensor.bytes
    tasks = []
    for piece in coarsest.pieces():
        count = min(coarsest.step, len(piece))
        memory = sum(values.bytes_held(count) for values in opened.values)
        memory += _SCRATCH_BYTES * min(count, CHUNK_ELEMENTS)
        work = stored_bytes * len(piece) // coarsest.size
        tasks.append(PieceTask(position, kernel, opened, piece, work, memory))
    opened.forget()  # a long list of tasks must not hold what opening has read
    return tasks


def _reach(inputs: Sequence[Input]) -> Reach:
    """Return how far from this process a pass over these inputs may run."""
    stores = {each.store for each in inputs}
    if not all(store.can_travel for store in stores):
        return Reach.HERE
    is_long = elements_in(each.tensor for each in inputs) >= _WORTH_FORKING
    # A forked worker can't share a connection, nor tell the parent's CRC log what it has read.
    if is_long and all(store.can_be_inherited for store in stores):
        return Reach.FORK
    return Reach.CLUSTER


def _announce(inputs: Sequence[Input]) -> None:
    """Say what will be read, so that each remote file can fetch neighbouring tensors together."""
    by_store: dict[Store, list[Tensor]] = defaultdict(list)
    for each in inputs:
        by_store[each.store].append(each.tensor)
    for store, tensors in by_store.items():
        store.expect(tensors)
