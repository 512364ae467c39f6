"""Runs the browser's slow work in threads, so that its keys still answer."""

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
_SECONDS_BETWEEN_UPDATES = 0.2


class _Cancelled(BaseException):
    """Ends a thread's work at its next report of progress, past any `except Exception`."""


class Background:
    """The browser's running tasks, of which there is at most one of each kind.

    Textual's own workers would hold up quitting while stuck on the network. These threads don't.

    Attributes:
        shares_done: How far each running task is, from 0 to 1, by its kind.
    """

    def __init__(self, app: App[Any], session: Session, on_change: Callable[[], None]) -> None:
        self._app = app
        self._session = session
        self._on_change = on_change
        self._cancel_events: dict[str, threading.Event] = {}
        self.shares_done: dict[str, float] = {}

    def start(
        self,
        kind: str,
        work: Callable[[Session], Result],
        deliver: Callable[[Result | CkptscopeError], object],
    ) -> None:
        """Start a task in place of any other of its kind.

        Args:
            kind: Its name in the status line, such as `checking`.
            work: What to run in a thread.
            deliver: Gets its result or its error in the app's own thread, unless it is cancelled.
        """
        self.cancel(kind)
        cancelled = threading.Event()
        self._cancel_events[kind] = cancelled
        self.shares_done[kind] = 0

        def finish(result: Result | CkptscopeError) -> None:
            if not cancelled.is_set():
                self.cancel(kind)
                deliver(result)

        def run() -> None:
            session = self._session.with_progress(partial(self._progress, kind, cancelled))
            with suppress(_Cancelled):
                self._app.call_later(finish, _result_or_error(work, session))

        threading.Thread(target=run, daemon=True).start()
        self._on_change()

    def cancel(self, kind: str) -> None:
        """Cancel the task of this kind, if one is running."""
        cancelled = self._cancel_events.pop(kind, None)
        if cancelled:
            cancelled.set()
            del self.shares_done[kind]
            self._on_change()

    def cancel_all(self) -> None:
        """Cancel every running task."""
        for kind in list(self._cancel_events):
            self.cancel(kind)

    @contextmanager
    def _progress(
        self, kind: str, cancelled: threading.Event, label: str, total: int
    ) -> Iterator[Advance]:
        """Yield a function that reports a task's progress, and ends it once it is cancelled."""
        done = 0
        due = time.monotonic() + _SECONDS_BETWEEN_UPDATES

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
                due = time.monotonic() + _SECONDS_BETWEEN_UPDATES
                self._app.call_later(show, min(1, done / (total or 1)))

        advance(0)
        yield advance


def _result_or_error(
    work: Callable[[Session], Result], session: Session
) -> Result | CkptscopeError:
    try:
        return work(session)
    except CkptscopeError as error:
        return error
    except Exception as error:  # a traceback from a thread would wreck the screen
        return CkptscopeError(f"unexpected {type(error).__name__}: {error}")
