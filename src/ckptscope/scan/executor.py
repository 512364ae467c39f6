"""Runs tasks side by side. Tasks can be pickled and share nothing, so they could run anywhere."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import partial
from operator import attrgetter
from threading import Event, Lock
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from ckptscope.scan.processes import can_fork, in_processes
from ckptscope.sources.session import Advance, Session
from ckptscope.sources.threads import in_parallel, keep_scratch_memory
from ckptscope.values.store import Store

if TYPE_CHECKING:
    from ckptscope.scan.cluster import Cluster

_FORKED_BATCH_BYTES = 16 << 20
_MOST_IN_A_BATCH = 2000


class Task(Protocol):
    @property
    def memory(self) -> int:
        """The bytes that it holds until its result has been taken."""

    @property
    def work(self) -> int:
        """The stored bytes that it reads."""

    def run(self, advance: Advance) -> Any:
        """Does the work, calling `advance` with each number of bytes done."""


SomeTask = TypeVar("SomeTask", bound=Task)


class _Abandoned(BaseException):
    """Ends a running task whose result nobody waits for any more, as after Ctrl-C."""


class Reach(IntEnum):
    """How far from this process some tasks may run. Each allows those before it."""

    HERE = 0  # they read arrays in memory, or give back bulk data
    CLUSTER = 1  # they can be pickled, and here threads serve them well
    FORK = 2  # they also compute for long, on local files


def reach_of(store: Store) -> Reach:
    return Reach.CLUSTER if store.can_travel else Reach.HERE


def execute(
    label: str,
    total_bytes: int,
    tasks: Iterable[SomeTask],
    session: Session,
    reach: Reach = Reach.CLUSTER,
) -> Iterator[tuple[SomeTask, Any]]:
    """Each task with its result, in order, under a progress bar. Tasks are drawn as needed."""
    with session.progress(label, total_bytes) as show:
        if session.cluster is not None and reach >= Reach.CLUSTER and total_bytes:
            results = _cluster_of(session).run(partial(_batches, tasks), total_bytes)
        elif reach is Reach.FORK and session.jobs > 1 and can_fork():
            keep_scratch_memory()
            size = min(_FORKED_BATCH_BYTES, total_bytes // (16 * session.jobs) + 1)
            results = in_processes(
                lambda task: task.run(lambda done: None), list(_batches(tasks, size)), session.jobs
            )
        else:
            yield from _in_threads(tasks, session.jobs, show)
            return
        for task, result in results:
            show(task.work)
            yield task, result


def _in_threads(
    tasks: Iterable[SomeTask], jobs: int, show: Advance
) -> Iterator[tuple[SomeTask, Any]]:
    abandoned, lock = Event(), Lock()

    def advance(count: int) -> None:
        if abandoned.is_set():
            raise _Abandoned
        with lock:
            show(count)

    return in_parallel(lambda task: task.run(advance), tasks, jobs, attrgetter("memory"), abandoned)


def _batches(tasks: Iterable[SomeTask], size: int) -> Iterator[list[SomeTask]]:
    """Neighbours, which read about `size` bytes together."""
    batch, held = [], 0
    for task in tasks:
        batch.append(task)
        held += task.work
        if held >= size or len(batch) >= _MOST_IN_A_BATCH:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _cluster_of(session: Session) -> "Cluster":
    from ckptscope.scan.cluster import Cluster

    if not isinstance(session.cluster, Cluster):
        session.cluster = Cluster(session.cluster)
    return session.cluster
