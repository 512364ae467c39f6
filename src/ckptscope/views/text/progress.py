"""Shows a progress bar on stderr, for work that turns out to be long."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ckptscope.sources.session import Advance

_DELAY_SECONDS = 0.5


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Advance]:
    """Yield a function to call with the bytes done since the last call, from any thread.

    The bar appears only after a delay, so quick work never imports rich's progress machinery.
    """
    due = time.monotonic() + _DELAY_SECONDS
    lock = threading.Lock()
    done = 0
    update: Advance | None = None

    def advance(count: int) -> None:
        nonlocal done, update
        with lock:
            done += count
            if update is None and time.monotonic() > due:
                update = stack.enter_context(_bar(label, total))
            if update:
                update(done)

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(label: str, total: int) -> Iterator[Advance]:
    """Draw a bar, and yield a function to call with all the bytes done so far."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn(label, markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False
    ) as display:
        task = display.add_task(label, total=total)
        yield lambda done: display.update(task, completed=done)
