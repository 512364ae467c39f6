"""What every executor runs: tasks, and batches of them.

Tasks can be pickled and share nothing, so they can run on a thread, in a forked process or on
another machine.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

from ckptscope.sources.session import Advance

_MOST_TASKS_IN_A_BATCH = 2000


class Task(Protocol):
    """A piece of work that reads stored bytes, and gives a result."""

    @property
    def memory(self) -> int:
        """The bytes that it holds until its result has been taken."""

    @property
    def work(self) -> int:
        """The stored bytes that it reads."""

    def run(self, advance: Advance) -> Any:
        """Do the work, calling `advance` with each number of bytes done."""


SomeTask = TypeVar("SomeTask", bound=Task)


def run_without_progress(task: Task) -> Any:
    """Run a task in a worker, which has no progress bar to advance."""
    return task.run(lambda done: None)


def in_batches(tasks: Iterable[SomeTask], batch_bytes: int) -> Iterator[list[SomeTask]]:
    """Group neighbouring tasks so that each group reads about `batch_bytes`."""
    batch: list[SomeTask] = []
    work = 0
    for task in tasks:
        batch.append(task)
        work += task.work
        if work >= batch_bytes or len(batch) >= _MOST_TASKS_IN_A_BATCH:
            yield batch
            batch = []
            work = 0
    if batch:
        yield batch
