"""Runs tasks side by side: on threads, on forked processes or on a Dask cluster."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from operator import attrgetter
from threading import Event, Lock
from typing import Any

from ckptscope.scan.processes import can_fork, in_processes
from ckptscope.scan.tasks import SomeTask, in_batches
from ckptscope.sources.session import Advance, Session
from ckptscope.sources.threads import in_parallel, keep_scratch_memory
from ckptscope.values.store import Store

_MOST_FORKED_BATCH_BYTES = 16 << 20
_FORKED_BATCHES_PER_JOB = 16


class _Abandoned(BaseException):
    """Ends a running task whose result nobody waits for any more, as after Ctrl-C."""


class Reach(IntEnum):
    """How far from this process some tasks may run. Each allows those before it."""

    HERE = 0  # they read arrays in memory, or give back bulk data
    CLUSTER = 1  # they can be pickled, and here threads serve them well
    FORK = 2  # they also compute for long, on local files


def reach_of(store: Store) -> Reach:
    """Return how far away tasks that only read from this store may run."""
    return Reach.CLUSTER if store.can_travel else Reach.HERE


def execute(
    label: str,
    total_bytes: int,
    tasks: Iterable[SomeTask],
    session: Session,
    reach: Reach = Reach.CLUSTER,
    is_remote: bool = False,
) -> Iterator[tuple[SomeTask, Any]]:
    """Run tasks under a progress bar, and yield each with its result, in order.

    Args:
        label: What the progress bar says.
        total_bytes: The `work` of all the tasks together.
        tasks: What to run. Tasks are drawn only as they are needed, except for forked workers.
        session: Gives the number of jobs, the progress bar and any cluster.
        reach: How far from this process the tasks may run.
        is_remote: Whether they read from another machine.
    """
    with session.progress(label, total_bytes) as show_progress:
        if session.cluster is not None and reach >= Reach.CLUSTER and total_bytes:
            results = _on_cluster(tasks, total_bytes, session)
        elif reach is Reach.FORK and session.jobs > 1 and can_fork():
            results = _on_forks(tasks, total_bytes, session.jobs)
        else:
            yield from _on_threads(tasks, session.jobs, show_progress, is_remote)
            return
        for task, result in results:
            show_progress(task.work)
            yield task, result


def _on_threads(
    tasks: Iterable[SomeTask], jobs: int, show_progress: Advance, is_remote: bool
) -> Iterator[tuple[SomeTask, Any]]:
    abandoned = Event()
    lock = Lock()

    def advance(count: int) -> None:
        if abandoned.is_set():
            raise _Abandoned
        with lock:
            show_progress(count)

    def run(task: SomeTask) -> Any:
        return task.run(advance)

    return in_parallel(run, tasks, jobs, attrgetter("memory"), abandoned, is_remote)


def _on_forks(
    tasks: Iterable[SomeTask], total_bytes: int, jobs: int
) -> Iterator[tuple[SomeTask, Any]]:
    keep_scratch_memory()
    even_share = total_bytes // (_FORKED_BATCHES_PER_JOB * jobs) + 1
    batches = in_batches(tasks, min(even_share, _MOST_FORKED_BATCH_BYTES))
    return in_processes(list(batches), jobs)


def _on_cluster(
    tasks: Iterable[SomeTask], total_bytes: int, session: Session
) -> Iterator[tuple[SomeTask, Any]]:
    from ckptscope.scan.cluster import Cluster  # it imports asyncio, which is slow

    if not isinstance(session.cluster, Cluster):
        session.cluster = Cluster(session.cluster)  # so that later scans share the connection
    cluster: Cluster = session.cluster
    return cluster.run(tasks, total_bytes)
