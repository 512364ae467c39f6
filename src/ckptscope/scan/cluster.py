"""Runs tasks on a Dask cluster. Workers read the bytes themselves, and send back only figures."""

import asyncio
import pickle
import socket
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

import ckptscope
from ckptscope.core.errors import (
    AccessError,
    CkptscopeError,
    UnreachableError,
    UsageError,
    missing_package,
)
from ckptscope.core.formatting import clip
from ckptscope.scan.tasks import SomeTask, Task, in_batches, run_without_progress

_CONNECT_SECONDS = 10
_WORKERLESS_SECONDS = 20  # long enough for a worker to be restarted
_POLL_SECONDS = 1
_MOST_BATCH_BYTES = 256 << 20
_BATCHES_PER_THREAD = 4
_HEAP_BLOCK_BYTES = 96 << 10  # glibc takes one of 128 KiB or more from outside the heap
_SCRATCH_BLOCKS = 256


class Cluster:
    """A Dask cluster, connected on first use. `scheduler` is an address or a `Client`."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._name = scheduler if isinstance(scheduler, str) else "the cluster"

    @cached_property
    def _client(self) -> Any:
        if not isinstance(self._scheduler, str):
            return self._scheduler
        try:
            from distributed import Client
        except ModuleNotFoundError:
            raise missing_package("--cluster needs Dask", "'dask[distributed]'") from None
        try:
            with warnings.catch_warnings(action="ignore"):  # of versions, which the workers check
                client = Client(self._scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        # Dask asserts where its time ran out before the first try.
        except (OSError, ValueError, RuntimeError, TypeError, AssertionError) as error:
            message = f"can't reach a Dask scheduler at {self._name}: {clip(str(error), 120)}"
            hint = "start one with `dask scheduler`, and give the address that it prints"
            raise UnreachableError(message, hint) from None
        # The collector may run while Dask holds the lock that closing needs, so a thread closes it.
        closing = threading.Thread(target=client.close, args=[_POLL_SECONDS], daemon=True)
        weakref.finalize(self, closing.start).atexit = False  # Dask closes what is left
        return client

    def run(self, tasks: Iterable[SomeTask], total_bytes: int) -> Iterator[tuple[SomeTask, Any]]:
        """Yield each task with its result, in order. Dask runs a lost worker's batches again."""
        pending: deque[tuple[list[SomeTask], Any]] = deque()  # each batch with its future
        with self._as_our_errors():
            most_pending = _BATCHES_PER_THREAD * self._wait_for_threads()
            batch_bytes = min(_MOST_BATCH_BYTES, total_bytes // most_pending + 1)
            try:
                for batch in in_batches(tasks, batch_bytes):
                    pending.append((batch, self._submit(batch)))
                    while len(pending) > most_pending:
                        yield from self._results(*pending.popleft())
                while pending:
                    yield from self._results(*pending.popleft())
            finally:
                with suppress(Exception):
                    self._client.cancel([future for _, future in pending])

    def _submit(self, batch: list[SomeTask]) -> Any:
        # As bytes, so that a worker of another version can say so before it unpickles.
        pickled = pickle.dumps(batch)
        return self._client.submit(run_batch, ckptscope.__version__, pickled, pure=False)

    def _results(self, batch: list[SomeTask], future: Any) -> Iterator[tuple[SomeTask, Any]]:
        """Wait for a batch's results, for as long as the cluster has workers."""
        while True:
            with suppress(TimeoutError):
                results = future.result(_POLL_SECONDS)
                break
            self._wait_for_threads()
        if isinstance(results, CkptscopeError):
            raise results
        return zip(batch, results, strict=True)

    def _wait_for_threads(self) -> int:
        """Return the number of the workers' threads, as soon as there is one."""
        deadline = time.monotonic() + _WORKERLESS_SECONDS
        while not (threads := sum(self._client.nthreads().values())):
            if time.monotonic() > deadline:
                hint = "start some with `dask worker ADDRESS`"
                raise UnreachableError(f"{self._name} has no workers", hint)
            time.sleep(_POLL_SECONDS / 4)
        return int(threads)

    @contextmanager
    def _as_our_errors(self) -> Iterator[None]:
        try:
            yield
        except CkptscopeError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            message = f"the work on {self._name} failed: {type(error).__name__}: {clip(str(error))}"
            version = ckptscope.__version__
            hint = f"check that it is running, and that each worker has ckptscope {version}"
            raise AccessError(message, hint) from None


def run_batch(version: str, pickled: bytes) -> list[Any] | CkptscopeError:
    """Run pickled tasks on a worker, and return their results or an error to raise."""
    worker = f"a worker on {socket.gethostname()}"
    if version != ckptscope.__version__:
        return UsageError(
            f"{worker} has ckptscope {ckptscope.__version__}, and this is {version}",
            "install the same version everywhere",
        )
    try:
        tasks: list[Task] = pickle.loads(pickled)
        with _scratch_memory():
            results = [run_without_progress(task) for task in tasks]
    except AccessError as error:
        return _out_of_reach(worker, error)
    for result in results:
        if isinstance(result, AccessError):
            return _out_of_reach(worker, result)
    return results


@contextmanager
def _scratch_memory() -> Iterator[None]:
    """Keep a stretch of free memory in this thread's heap, which each chunk's arrays then reuse.

    Dask has glibc give freed memory back at once, and faulting it in again triples a scan's time.
    But a heap shrinks only from its end, so what lies below a block that is in use stays.
    """
    blocks = [np.empty(_HEAP_BLOCK_BYTES, np.uint8) for _ in range(_SCRATCH_BLOCKS)]
    del blocks[:-1]
    yield


def _out_of_reach(worker: str, error: AccessError) -> AccessError:
    hint = "each worker needs the same file, at the same path or URL, and its own credentials"
    return AccessError(f"{worker}: {error.message}", hint)
