"""One pass over many tensors' values: a kernel measures each piece, and the results merge."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.tensors import Tensor, elements_in
from ckptscope.scan.executor import Reach, execute
from ckptscope.sources.session import Advance, Session
from ckptscope.values.decode import open_unordered, open_values
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values
from ckptscope.values.once import Once
from ckptscope.values.store import Store

_WORTH_FORKING = 200_000_000  # elements, which take ten times as long as starting the workers
_SCRATCH_BYTES = 16  # for each element of the chunk that is being worked on

Unreadable = UndecodableError | DamageError


class Mergeable(Protocol):
    def merged(self, other: Self) -> Self: ...


Result = TypeVar("Result", bound=Mergeable)


class Input(NamedTuple):
    tensor: Tensor
    store: Store
    in_order: bool = True  # sums and counts need no order, and read a transposed tensor quicker


class Measurement(NamedTuple, Generic[Result]):
    """`kernel(*values, piece)` is a pure function of the inputs' values, which have one size."""

    kernel: Callable[..., Result]
    inputs: tuple[Input, ...]
    initial: Result  # the result for no values at all


def scan(
    label: str, measurements: Sequence[Measurement[Result]], session: Session
) -> list[Result | Unreadable]:
    """Each measurement's result, or why its values could not be read, which stops no other."""
    results = [measurement.initial for measurement in measurements]
    failures: dict[int, Unreadable] = {}

    def tasks() -> Iterator[PieceTask]:
        for position, measurement in enumerate(measurements):
            try:
                yield from piece_tasks(position, measurement.kernel, measurement.inputs)
            except (UndecodableError, DamageError) as error:
                failures[position] = error

    inputs = [item for measurement in measurements for item in measurement.inputs]
    _announce(inputs)
    total = sum(measurement.inputs[0].tensor.bytes for measurement in measurements)
    for task, found in execute(label, total, tasks(), session, _reach(inputs)):
        if isinstance(found, Unreadable):
            failures.setdefault(task.position, found)
        else:
            results[task.position] = results[task.position].merged(found)
    return [failures.get(position, result) for position, result in enumerate(results)]


def measure_one(
    kernel: Callable[..., Result], values: Input, initial: Result, session: Session
) -> Result:
    """Raises where the values can't be read."""
    (found,) = scan("reading values", [Measurement(kernel, (values,), initial)], session)
    if isinstance(found, Unreadable):
        raise found
    return found


def _open(inputs: tuple[Input, ...]) -> list[Values]:
    return [
        (open_values if in_order else open_unordered)(tensor, store)
        for tensor, store, in_order in inputs
    ]


class _OpenedInputs:
    """Opened once for all the pieces, since a compressed or sparse tensor is costly to open."""

    def __init__(self, inputs: tuple[Input, ...]) -> None:
        self.inputs = inputs
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenedInputs, (self.inputs,)

    def forget(self) -> None:
        self._values = Once(partial(_open, self.inputs))

    @property
    def values(self) -> list[Values]:
        return self._values()


class PieceTask(NamedTuple):
    position: int  # of its measurement
    kernel: Callable[..., Any]
    opened: _OpenedInputs
    piece: range
    work: int
    memory: int

    def run(self, advance: Advance) -> Any:
        try:
            result = self.kernel(*self.opened.values, self.piece)
        except (UndecodableError, DamageError) as error:
            result = error
        advance(self.work)
        return result


def piece_tasks(
    position: int, kernel: Callable[..., Any], inputs: tuple[Input, ...]
) -> list[PieceTask]:
    """Raises UndecodableError or DamageError where an input can't be opened."""
    opened = _OpenedInputs(inputs)
    coarsest = max(opened.values, key=lambda values: values.step)
    stored_bytes, tasks = inputs[0].tensor.bytes, []
    for piece in coarsest.pieces():
        count = min(coarsest.step, len(piece))
        memory = sum(values.bytes_held(count) for values in opened.values)
        memory += _SCRATCH_BYTES * min(count, CHUNK_ELEMENTS)
        share = stored_bytes * len(piece) // coarsest.size
        tasks.append(PieceTask(position, kernel, opened, piece, share, memory))
    opened.forget()  # a long list of tasks must not hold what opening has read
    return tasks


def _reach(inputs: Sequence[Input]) -> Reach:
    """A forked worker can't share a connection, nor tell the parent's CRC log what it has read."""
    stores = {item.store for item in inputs}
    if not all(store.can_travel for store in stores):
        return Reach.HERE
    is_long = elements_in(item.tensor for item in inputs) >= _WORTH_FORKING
    return (
        Reach.FORK if is_long and all(store.can_be_inherited for store in stores) else Reach.CLUSTER
    )


def _announce(inputs: Sequence[Input]) -> None:
    """Lets each remote file fetch neighbouring tensors together."""
    by_store: dict[Store, list[Tensor]] = defaultdict(list)
    for item in inputs:
        by_store[item.store].append(item.tensor)
    for store, tensors in by_store.items():
        store.expect(tensors)
