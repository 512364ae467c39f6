"""Tasks on a Dask cluster. Workers read the bytes themselves, and send back only figures."""

import asyncio
import pickle
import socket
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import ckptscope
from ckptscope.core.errors import (
    AccessError,
    CkptscopeError,
    UnreachableError,
    UsageError,
    missing_package,
)
from ckptscope.core.formatting import clip

if TYPE_CHECKING:
    from ckptscope.scan.executor import SomeTask, Task

_CONNECT_SECONDS = 10
_WORKERLESS_SECONDS = 20  # long enough for a worker to be restarted
_POLL_SECONDS = 1
_MOST_BATCH_BYTES = 256 << 20
_BATCHES_PER_THREAD = 4


class Cluster:
    """Connects on first use. `scheduler` is an address, or a `distributed.Client`."""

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
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            message = f"can't reach a Dask scheduler at {self._name}: {clip(str(error), 120)}"
            raise UnreachableError(
                message, "start one with `dask scheduler`, and give the address that it prints"
            ) from None
        weakref.finalize(self, client.close, _POLL_SECONDS)
        return client

    def run(
        self, batches_of: "Callable[[int], Iterator[list[SomeTask]]]", total_bytes: int
    ) -> "Iterator[tuple[SomeTask, Any]]":
        """Each task with its result, in order. Dask runs a lost worker's batches again."""
        pending: deque[tuple[list[SomeTask], Any]] = deque()
        with self._as_our_errors():
            window = _BATCHES_PER_THREAD * self._threads()
            try:
                for batch in batches_of(min(_MOST_BATCH_BYTES, total_bytes // window + 1)):
                    # As bytes, so that a worker of another version can say so before it unpickles.
                    pending.append(
                        (
                            batch,
                            self._client.submit(
                                run_batch, ckptscope.__version__, pickle.dumps(batch), pure=False
                            ),
                        )
                    )
                    while len(pending) > window:
                        yield from self._results(*pending.popleft())
                while pending:
                    yield from self._results(*pending.popleft())
            finally:
                with suppress(Exception):
                    self._client.cancel([future for _, future in pending])

    def _results(self, batch: "list[SomeTask]", future: Any) -> "Iterator[tuple[SomeTask, Any]]":
        while True:
            with suppress(TimeoutError):
                results = future.result(_POLL_SECONDS)
                break
            self._threads()
        if isinstance(results, CkptscopeError):
            raise results
        return zip(batch, results, strict=True)

    def _threads(self) -> int:
        deadline = time.monotonic() + _WORKERLESS_SECONDS
        while not (threads := sum(self._client.nthreads().values())):
            if time.monotonic() > deadline:
                raise UnreachableError(
                    f"{self._name} has no workers", "start some with `dask worker ADDRESS`"
                )
            time.sleep(_POLL_SECONDS / 4)
        return int(threads)

    @contextmanager
    def _as_our_errors(self) -> Iterator[None]:
        try:
            yield
        except CkptscopeError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            hint = (
                "check that it is running, and that each worker has ckptscope "
                f"{ckptscope.__version__}"
            )
            raise AccessError(
                f"the work on {self._name} failed: {type(error).__name__}: {clip(str(error))}", hint
            ) from None


def run_batch(version: str, pickled: bytes) -> list[Any] | CkptscopeError:
    """Runs on a worker."""
    worker = f"a worker on {socket.gethostname()}"
    if version != ckptscope.__version__:
        return UsageError(
            f"{worker} has ckptscope {ckptscope.__version__}, and this is {version}",
            "install the same version everywhere",
        )
    try:
        tasks: list[Task] = pickle.loads(pickled)
        results = [task.run(lambda done: None) for task in tasks]
    except AccessError as error:
        results = [error]
    if failure := next((result for result in results if isinstance(result, AccessError)), None):
        hint = "each worker needs the same file, at the same path or URL, and its own credentials"
        return AccessError(f"{worker}: {failure.message}", hint)
    return results
