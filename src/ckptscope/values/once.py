"""Works out a costly result just once, however many threads ask for it."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Once(Generic[Result]):
    """A function that calls `compute` the first time, and from then on returns that result.

    `compute` must not refer to its owner: the cycle would keep the result alive.
    """

    def __init__(self, compute: Callable[[], Result]) -> None:
        self._compute = compute
        self._lock = threading.Lock()
        self._results: list[Result] = []  # empty, or the one result

    @property
    def is_done(self) -> bool:
        """Whether the result has been worked out."""
        return bool(self._results)

    def __call__(self) -> Result:
        """Return the result, waiting for any other thread that is working it out."""
        with self._lock:
            if not self._results:
                self._results.append(self._compute())
        return self._results[0]
