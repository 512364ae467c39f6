"""Work on threads, with results in order and memory bounded."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context
from functools import cache
from threading import Event
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_BYTES_IN_FLIGHT_PER_JOB = 24 << 20


def in_parallel(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    jobs: int,
    memory: Callable[[Task], int] = lambda task: 0,
    stop: Event | None = None,
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result. `memory` gives the bytes that a task holds until then.

    `stop` is set when no more results are wanted, so that long tasks can end early on Ctrl-C.
    """
    keep_scratch_memory()
    if jobs == 1:
        yield from ((task, work(task)) for task in tasks)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    pending: deque[tuple[Task, Future[Result]]] = deque()
    held = 0
    pool = ThreadPoolExecutor(jobs)
    try:
        for task in tasks:
            held += memory(task)
            while pending and (held > jobs * _BYTES_IN_FLIGHT_PER_JOB or len(pending) >= 8 * jobs):
                done, future = pending.popleft()
                yield done, future.result()
                held -= memory(done)
            # The context carries the record of the command's inputs.
            pending.append((task, pool.submit(copy_context().run, work, task)))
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
    """glibc holds on to twice the largest block that was ever freed, and gives up the rest.

    Without one larger than a chunk, each chunk's scratch is faulted in anew: a sixth of a diff.
    """
    bytes(4 << 20)
