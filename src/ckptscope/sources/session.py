"""`Session`, which holds what the steps of a job share: threads, progress and connections."""

import copy
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
    """Show no progress."""
    yield lambda done: None


def _ignore(message: str) -> None:
    """Show no remark."""


class Session:
    """The threads, progress bars, remarks and connections of one or more calls.

    A hub repository stays at one commit for as long as a session lasts.

    Args:
        jobs: How many threads or processes to use. The default is one for each usable core.
        progress: Called as `progress(label, total_bytes)` for each long step. It is a context
            manager, which gives a function to call with each number of bytes done.
        notify: Called with each remark, such as which file of a folder was taken.
        cluster: A Dask scheduler's address or a `distributed.Client`, on which to scan values.
    """

    def __init__(
        self,
        jobs: int | None = None,
        progress: Progress = no_progress,
        notify: Callable[[str], None] = _ignore,
        cluster: Any = None,
    ) -> None:
        self.cluster = cluster
        self.jobs = jobs or _usable_cores()
        self.progress = progress
        self.notify = notify
        self.mentions_choice = True  # whether to say which file of a folder was chosen
        self._network: Network | None = None  # made for the first URL

    def with_progress(self, progress: Progress) -> "Session":
        """Return a session for work in the background: on the same connections, with no remarks."""
        other = self.without_remarks()
        other.progress = progress
        return other

    def without_remarks(self) -> "Session":
        """Return a session on the same connections that makes no remark."""
        other = copy.copy(self)
        other.notify = _ignore
        return other

    def locate(self, target: Target) -> Location:
        """Return the location that a path or a URL names.

        Raises:
            UsageError: It is neither, or it is a URL that is not valid.
            AccessError: It names a hub repository that can't be listed.
        """
        if isinstance(target, Location):
            return target
        if not isinstance(target, str | os.PathLike):
            hint = "give a path or a URL; `inspect`, `stats` and `diff` also take a dict of tensors"
            raise UsageError(f"an object of type {type(target).__name__} is not a target", hint)
        path = os.fspath(target)
        if is_url(path):
            return self._connect().locate(path)
        return LocalPath(path)

    @property
    def traffic(self) -> tuple[int, int]:
        """The requests made for files' bytes so far, and the bytes that they fetched."""
        if self._network is None:
            return 0, 0
        traffic = self._network.traffic
        return traffic.requests, traffic.bytes

    def _connect(self) -> "Network":
        from ckptscope.sources.remote.network import Network

        if self._network is None:
            self._network = Network(self.notify)
        return self._network


def is_url(path: str) -> bool:
    """Return whether a target begins with a scheme, such as `https://` or `s3://`."""
    return _URL.match(path) is not None


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
