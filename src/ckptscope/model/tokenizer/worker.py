"""Runs a tokenizer or a chat template in a process of its own, within bounds on time and memory.

Both are small programs from a stranger, and the libraries that run them are native code. One that
runs away or crashes must take only that process with it. `worker_process.py` is the other end.
"""

import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

_SCRIPT = os.path.join(os.path.dirname(__file__), "worker_process.py")
_MOST_SECONDS_TO_START = 60.0


class WorkerError(Exception):
    """The worker gave no answer. The text says why, as in `took too long`."""


class TaskError(WorkerError):
    """The library itself raised."""


class Worker:
    """A process that has one library, and answers questions in JSON for as long as it is in use.

    Args:
        library: `tokenizers` or `minijinja`.
        most_bytes: The memory that it may take, where the system can hold it to that.
    """

    def __init__(self, library: str, most_bytes: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, library, str(most_bytes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TOKENIZERS_PARALLELISM": "false", "RUST_BACKTRACE": "0"},
        )
        weakref.finalize(self, _stop, self._process)
        self._has_started = False

    def ask(self, task: str, *arguments: object, most_seconds: float) -> Any:
        """Return what one of the worker's tasks gives for these arguments.

        Raises:
            WorkerError: The task failed, took too long, or took too much memory.
        """
        if not self._has_started:  # a busy machine's slow start is no fault of the task's
            try:
                self._exchange(b"", _MOST_SECONDS_TO_START)
            except WorkerError:
                raise WorkerError("could not be started; is it installed?") from None
            self._has_started = True
        return self._exchange(json.dumps([task, *arguments]).encode() + b"\n", most_seconds)

    def _exchange(self, question: bytes, most_seconds: float) -> Any:
        process = self._process
        assert process.stdin
        assert process.stdout
        is_late = threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        deadline = threading.Timer(most_seconds, give_up)
        deadline.start()
        try:
            with suppress(OSError):  # it has ended, which the lack of an answer shows
                process.stdin.write(question)
                process.stdin.flush()
            line = process.stdout.readline()
        finally:
            deadline.cancel()
            deadline.join()

        if not line.endswith(b"\n"):
            raise WorkerError(
                "took too long" if is_late.is_set() else "crashed, or took too much memory"
            )
        answer = json.loads(line)
        if "error" in answer:
            raise TaskError(f"failed: {answer['error']}")
        return answer["result"]


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:  # which closes its pipes, and waits for it
        process.kill()
