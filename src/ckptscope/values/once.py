"""A costly result that several threads may need, worked out by the first to ask."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Result = TypeVar("Result")


class Once(Generic[Result]):
    """`compute` must not refer to its owner: the cycle would keep the result alive."""

    def __init__(self, compute: Callable[[], Result]) -> None:
        self._compute = compute
        self._lock = threading.Lock()
        self._results: list[Result] = []

    @property
    def is_done(self) -> bool:
        return bool(self._results)

    def __call__(self) -> Result:
        with self._lock:
            self._results = self._results or [self._compute()]
        return self._results[0]
