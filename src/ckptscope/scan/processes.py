"""Runs tasks on forked processes. Threads would wait for each other: numkong holds the GIL."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any

from ckptscope.core.errors import AccessError
from ckptscope.scan.tasks import SomeTask, run_without_progress

if TYPE_CHECKING:
    from multiprocessing.connection import Connection


def can_fork() -> bool:
    """Return whether a fork is safe: there is no other thread, a library's included.

    Only Linux can tell.
    """
    try:
        return len(os.listdir("/proc/self/task")) == 1
    except OSError:
        return False


def in_processes(batches: list[list[SomeTask]], jobs: int) -> Iterator[tuple[SomeTask, Any]]:
    """Yield each task with its result, in order. Workers inherit the tasks and the open files.

    The workers take the batches in turn, so the parent knows which one has the next result.
    """
    import multiprocessing

    context = multiprocessing.get_context("fork")
    workers = min(jobs, len(batches))
    receivers: list[Connection] = []
    with ExitStack() as stack:
        for first in range(workers):
            receiver, sender = context.Pipe(duplex=False)
            receivers.append(stack.enter_context(receiver))
            share = slice(first, None, workers)
            arguments = (batches, share, sender, receivers)
            worker = context.Process(target=_serve, args=arguments, daemon=True)
            worker.start()
            sender.close()
            stack.callback(worker.join)
            stack.callback(worker.kill)
        for number, batch in enumerate(batches):
            results = _receive(receivers[number % workers])
            yield from zip(batch, results, strict=True)


def _receive(receiver: "Connection") -> list[Any]:
    """Return the results of a worker's next batch, or raise what the batch raised."""
    try:
        results: list[Any] | Exception = receiver.recv()
    except EOFError:
        hint = "if memory is short, lower --jobs"
        raise AccessError("a worker process was killed", hint) from None
    if isinstance(results, Exception):
        raise results
    return results


def _serve(
    batches: list[list[SomeTask]], share: slice, sender: "Connection", receivers: "list[Connection]"
) -> None:
    """Run a worker's share of the batches, and send the parent the results of each."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for receiver in receivers:
        receiver.close()  # so that sending fails once the parent is gone
    # Tasks keep alive what their neighbours decode, so the other workers' tasks must go.
    batches[:] = batches[share]
    with suppress(OSError):
        for batch in batches:
            try:
                results: object = [run_without_progress(task) for task in batch]
            except Exception as error:
                results = error
            batch.clear()  # and with its tasks, whatever they have decoded
            sender.send(results)
