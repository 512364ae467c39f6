"""What the steps of one job share."""

import copy
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ckptscope.core.errors import UsageError
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location

if TYPE_CHECKING:
    from ckptscope.sources.remote.network import Network

Target = str | os.PathLike[str]
Advance = Callable[[int], None]
Progress = Callable[[str, int], AbstractContextManager[Advance]]

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@contextmanager
def no_progress(label: str, total: int) -> Iterator[Advance]:
    yield lambda done: None


class Session:
    """Threads, progress, messages and connections. A hub repository stays at one commit in it.

    `progress(label, total_bytes)` is a context manager that gives a function to call with each
    number of bytes done. `notify` is given remarks, such as which file of a folder was taken.
    `cluster` is a Dask scheduler's address or a `distributed.Client`, on which to scan values.
    """

    def __init__(
        self,
        jobs: int | None = None,
        progress: Progress = no_progress,
        notify: Callable[[str], None] = lambda message: None,
        cluster: Any = None,
    ) -> None:
        self.cluster = cluster
        self.jobs = jobs or _usable_cores()
        self.progress = progress
        self.notify = notify

    def with_progress(self, progress: Progress) -> "Session":
        """A quiet one for work in the background, on the same connections."""
        other = copy.copy(self)
        other.progress, other.notify = progress, lambda message: None
        return other

    def locate(self, target: Target) -> Location:
        if isinstance(target, Location):
            return target
        if not isinstance(target, str | os.PathLike):
            hint = "give a path or a URL; `inspect`, `stats` and `diff` also take a dict of tensors"
            raise UsageError(f"an object of type {type(target).__name__} is no target", hint)
        path = os.fspath(target)
        return self._network.locate(path) if is_url(path) else LocalPath(path)

    @property
    def traffic(self) -> tuple[int, int]:
        """The requests made for files' bytes so far, and the bytes that they fetched."""
        return self._network.traffic.totals if "_network" in vars(self) else (0, 0)

    @cached_property
    def _network(self) -> "Network":
        from ckptscope.sources.remote.network import Network

        return Network(self.notify)


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
