"""Calls an object's methods in a forked child, which is replaced when it crashes."""

import multiprocessing
import os
import re
import resource
import signal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_MOST_SECONDS = 60
_MOST_BYTES = 8 << 30
_MOST_CALLS = 100  # of one child, since a failed load leaks


class Worker:
    """A fork costs several times as much as a trial, so one child does many of them."""

    def __init__(self, target: object, log_path: Path) -> None:
        self._target = target
        self._log_path = log_path
        self._child: tuple[int, Connection] | None = None
        self._calls = 0

    def call(self, method: str, *arguments: Any) -> tuple[Any, str]:
        """Return a method's result, or None if it crashes; and what it wrote to stderr."""
        if self._calls == _MOST_CALLS:
            self._stop()
        was_fresh = self._child is None
        _, connection = self._child = self._child or self._start()
        self._calls += 1
        self._log_path.write_bytes(b"")
        try:
            connection.send((method, arguments))
            return connection.recv(), self._errors()
        except (EOFError, ConnectionError):
            status = self._stop()
        errors = self._errors()
        if not was_fresh and not re.match(r"\S+:\d+: ", errors):
            # No assertion failed, so an earlier trial may have damaged the child's memory.
            return self.call(method, *arguments)
        return None, errors or f"it crashed with the status {status}"

    def _errors(self) -> str:
        return re.sub(r"^/\S*/", "", self._log_path.read_text(errors="replace")).strip()

    def _start(self) -> tuple[int, Connection]:
        ours, theirs = multiprocessing.Pipe()
        child = os.fork()
        if child == 0:
            try:
                ours.close()
                self._serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        return child, ours

    def _serve(self, connection: Connection) -> None:
        os.dup2(os.open(self._log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
        while True:  # until the parent closes its end
            method, arguments = connection.recv()
            signal.alarm(_MOST_SECONDS)
            result = getattr(self._target, method)(*arguments)
            signal.alarm(0)
            connection.send(result)

    def _stop(self) -> int:
        assert self._child
        child, connection = self._child
        self._child, self._calls = None, 0
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
