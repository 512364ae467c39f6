"""One pass over many tensors' values, on threads."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from ckptscope.model.errors import DamageError, UndecodableError
from ckptscope.model.findings import Finding, finding
from ckptscope.model.tensors import Tensor
from ckptscope.model.words import plural, some_of
from ckptscope.sources.session import Session
from ckptscope.sources.threads import in_parallel
from ckptscope.values.decode import open_unordered
from ckptscope.values.lazy import CHUNK_ELEMENTS, Values
from ckptscope.values.store import Store

Result = TypeVar("Result")
_SCRATCH_BYTES = 16  # for each element of the chunk that is being worked on


class _Task(NamedTuple):
    tensor: Tensor
    values: Values
    piece: range


class Sweep:
    """Keeps note of the tensors that could not be read, and carries on."""

    def __init__(self, store: Store, session: Session) -> None:
        self._store = store
        self._session = session
        self.failures: dict[str, UndecodableError | DamageError] = {}

    def run(
        self,
        label: str,
        tensors: Iterable[Tensor],
        measure: Callable[[Tensor, Values, range], Result],
    ) -> Iterator[tuple[Tensor, Result]]:
        """`measure` of each piece of each tensor, in order."""

        def work(task: _Task) -> Result | None:
            try:
                return measure(*task)
            except (UndecodableError, DamageError) as error:
                self.failures[task.tensor.name] = error
                return None

        def memory(task: _Task) -> int:
            count = min(task.values.step, len(task.piece))
            return task.values.bytes_held(count) + _SCRATCH_BYTES * min(count, CHUNK_ELEMENTS)

        wanted = [tensor for tensor in tensors if tensor.name not in self.failures]
        self._store.expect(wanted)
        with self._session.progress(label, sum(tensor.bytes for tensor in wanted)) as advance:
            for task, result in in_parallel(work, self._tasks(wanted), self._session.jobs, memory):
                advance(task.tensor.bytes * len(task.piece) // task.values.size)
                if result is not None:
                    yield task.tensor, result

    def _tasks(self, tensors: list[Tensor]) -> Iterator[_Task]:
        for tensor in tensors:
            try:
                values = open_unordered(tensor, self._store)
            except (UndecodableError, DamageError) as error:
                self.failures[tensor.name] = error
            else:
                yield from (_Task(tensor, values, piece) for piece in values.pieces())

    def findings(self, label: str) -> list[Finding]:
        findings = []
        names_by_reason: dict[str, list[str]] = {}
        for name, error in self.failures.items():
            reason = error.message
            if isinstance(error, DamageError):
                reason = "data is missing or damaged"
                if not error.finding.tensors:  # else the headers showed it already
                    findings.append(error.finding._replace(tensors=(name,)))
            names_by_reason.setdefault(reason, []).append(name)
        for reason, names in names_by_reason.items():
            what = f"{plural(len(names), 'tensor')} ({some_of(names)})"
            message = f"{label}: the values of {what} were not read: {reason}"
            findings.append(finding("not-checked", message, tensors=names))
        return findings
