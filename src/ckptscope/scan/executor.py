"""Runs tasks side by side. Tasks can be pickled and share nothing, so they could run anywhere."""

from collections.abc import Iterable, Iterator
from operator import attrgetter
from threading import Event, Lock
from typing import Any, Protocol, TypeVar

from ckptscope.sources.session import Advance, Session
from ckptscope.sources.threads import in_parallel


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


def execute(
    label: str, total_bytes: int, tasks: Iterable[SomeTask], session: Session
) -> Iterator[tuple[SomeTask, Any]]:
    """Each task with its result, in order, under a progress bar. Tasks are drawn as needed."""
    abandoned, lock = Event(), Lock()
    with session.progress(label, total_bytes) as show:

        def advance(count: int) -> None:
            if abandoned.is_set():
                raise _Abandoned
            with lock:
                show(count)

        yield from in_parallel(
            lambda task: task.run(advance), tasks, session.jobs, attrgetter("memory"), abandoned
        )
