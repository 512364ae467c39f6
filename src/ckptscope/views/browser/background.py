"""Work that runs while the keys still answer, and that a newer request of its kind cancels."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from textual.app import App

from ckptscope.core.errors import CkptscopeError
from ckptscope.sources.session import Advance, Session

Result = TypeVar("Result")
_PATIENCE_SECONDS = 0.2  # between two reports of progress


class _Cancelled(BaseException):
    pass


class Background:
    """Textual's own threads would hold up quitting while stuck on the network. These don't."""

    def __init__(self, app: App[Any], session: Session, on_change: Callable[[], None]) -> None:
        self._app, self._session, self._on_change = app, session, on_change
        self._wanted: dict[str, threading.Event] = {}
        self.shares_done: dict[str, float] = {}  # of what is running, by kind

    def start(
        self,
        kind: str,
        work: Callable[[Session], Result],
        deliver: Callable[[Result | CkptscopeError], object],
    ) -> None:
        self.cancel(kind)
        cancelled = self._wanted[kind] = threading.Event()
        self.shares_done[kind] = 0

        def finish(result: Result | CkptscopeError) -> None:
            if not cancelled.is_set():
                self.cancel(kind)
                deliver(result)

        def run() -> None:
            with suppress(_Cancelled):
                try:
                    result: Result | CkptscopeError = work(
                        self._session.with_progress(partial(self._progress, kind, cancelled))
                    )
                except CkptscopeError as error:
                    result = error
                except Exception as error:  # a traceback from a thread would wreck the screen
                    result = CkptscopeError(f"unexpected {type(error).__name__}: {error}")
                self._app.call_later(finish, result)

        threading.Thread(target=run, daemon=True).start()
        self._on_change()

    def cancel(self, *kinds: str) -> None:
        for kind in kinds:
            if cancelled := self._wanted.pop(kind, None):
                cancelled.set()
                del self.shares_done[kind]
                self._on_change()

    @contextmanager
    def _progress(
        self, kind: str, cancelled: threading.Event, label: str, total: int
    ) -> Iterator[Advance]:
        done, due = 0, time.monotonic() + _PATIENCE_SECONDS

        def show(share: float) -> None:
            if not cancelled.is_set():
                self.shares_done[kind] = share
                self._on_change()

        def advance(count: int) -> None:
            nonlocal done, due
            if cancelled.is_set():
                raise _Cancelled
            done += count
            if time.monotonic() > due:
                due = time.monotonic() + _PATIENCE_SECONDS
                self._app.call_later(show, min(1, done / (total or 1)))

        advance(0)
        yield advance
