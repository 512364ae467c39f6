"""Runs work on threads, with results in order, memory bounded, and shared work done once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import cache
from threading import Event, Lock
from typing import Generic, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

REQUESTS_AT_ONCE = 16  # so that a link stays busy while some of them wait
_LEAST_REMOTE_BYTES = 128 << 20
_BYTES_IN_FLIGHT_PER_JOB = 24 << 20
_TASKS_IN_FLIGHT_PER_JOB = 8
_SCRATCH_BYTES = 4 << 20


def in_parallel(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    jobs: int,
    memory: Callable[[Task], int] = lambda task: 0,
    stop: Event | None = None,
    is_remote: bool = False,
) -> Iterator[tuple[Task, Result]]:
    """Call `work` on each task, and yield each task with its result, in order.

    Args:
        work: Does one task.
        tasks: What to do. They are drawn only as they are needed.
        jobs: The number of threads.
        memory: Gives the bytes that a task holds until its result has been taken.
        stop: Is set when no more results are wanted, so that long tasks can end early on Ctrl-C.
        is_remote: Whether tasks mostly wait for a server, so that each job gets several threads.
    """
    keep_scratch_memory()
    if jobs == 1:
        for task in tasks:
            yield task, work(task)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: deque[tuple[Task, Future[Result]]] = deque()
    most_bytes = jobs * _BYTES_IN_FLIGHT_PER_JOB
    threads = jobs
    if is_remote:
        most_bytes = max(most_bytes, _LEAST_REMOTE_BYTES)
        threads = max(jobs, REQUESTS_AT_ONCE)
    most_tasks = threads * _TASKS_IN_FLIGHT_PER_JOB
    held_bytes = 0
    pool = ThreadPoolExecutor(threads)
    try:
        for task in tasks:
            held_bytes += memory(task)
            while pending and (held_bytes > most_bytes or len(pending) >= most_tasks):
                done, future = pending.popleft()
                yield done, future.result()
                held_bytes -= memory(done)
            # The context carries the record of the command's inputs.
            future = pool.submit(copy_context().run, work, task)
            pending.append((task, future))
        while pending:
            done, future = pending.popleft()
            yield done, future.result()
        pool.shutdown()  # with no thread left, a later scan may fork
    finally:
        if stop:
            stop.set()
        pool.shutdown(wait=False, cancel_futures=True)  # a thread may be stuck on the network


@cache  # once is enough, and later blocks come from the heap and must be zeroed
def keep_scratch_memory() -> None:
    """Make glibc keep the memory that chunks are worked on in, by freeing one larger block.

    glibc keeps free memory up to twice the largest block that was ever freed. If that is too
    little, each chunk's scratch memory causes page faults, which take a sixth of a diff's time.
    """
    bytes(_SCRATCH_BYTES)


class Once(Generic[Result]):
    """A function that calls `compute` the first time, and from then on returns that result.

    `compute` must not refer to its owner: the cycle would keep the result alive.
    """

    def __init__(self, compute: Callable[[], Result]) -> None:
        self._compute = compute
        self._lock = Lock()
        self._results: list[Result] = []  # empty, or the one result

    @property
    def is_done(self) -> bool:
        """Whether the result has been worked out."""
        return bool(self._results)

    def __call__(self) -> Result:
        """Return the result, waiting for any other thread that is working it out."""
        with self._lock:
            if not self._results:
                self._results.append(self._compute())
        return self._results[0]
