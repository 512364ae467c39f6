"""Tasks on forked processes. Threads would wait for each other: numkong holds Python's lock."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from ckptscope.core.errors import AccessError

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

Task = TypeVar("Task")


def can_fork() -> bool:
    """A fork is safe only with no other thread, a library's included. Linux can tell."""
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def in_processes(
    work: Callable[[Task], Any], batches: list[list[Task]], jobs: int
) -> Iterator[tuple[Task, Any]]:
    """Each task with its result, in order. Workers inherit the tasks and the open files."""
    import multiprocessing

    context, jobs = multiprocessing.get_context("fork"), min(jobs, len(batches))
    receivers: list[Connection] = []
    with ExitStack() as stack:
        for first in range(jobs):
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(stack.enter_context(receiver))
            worker = context.Process(
                target=_serve,
                args=(work, batches, slice(first, None, jobs), sender, receivers),
                daemon=True,
            )
            worker.start()
            sender.close()
            stack.callback(worker.join)
            stack.callback(worker.kill)
        for number, batch in enumerate(batches):
            try:
                results = receivers[number % jobs].recv()
            except EOFError:
                raise AccessError(
                    "a worker process was killed", "if memory is short, lower --jobs"
                ) from None
            if isinstance(results, Exception):
                raise results
            yield from zip(batch, results, strict=True)


def _serve(
    work: Callable[[Task], Any],
    batches: list[list[Task]],
    share: slice,
    sender: "Connection",
    receivers: "list[Connection]",
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for receiver in receivers:
        receiver.close()  # so that sending fails once the parent is gone
    # Tasks keep alive what their neighbours decode, so the other workers' tasks must go.
    batches[:] = batches[share]
    with suppress(OSError):
        for batch in batches:
            try:
                results: object = list(map(work, batch))
            except Exception as error:
                results = error
            batch.clear()  # and with its tasks, whatever they have decoded
            sender.send(results)
