"""Runs a native library in a process of its own, within bounds on time and memory.

A tokenizer, a chat template or an HDF5 file from a stranger can make such code run away or crash,
and must take only that process with it. `worker_process.py` is the other end.
"""

import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

from ckptscope.sources.base import Source

_SCRIPT = os.path.join(os.path.dirname(__file__), "worker_process.py")
_MOST_SECONDS_TO_START = 60.0
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",
    "RUST_BACKTRACE": "0",
}
_MOST_REREADS = 16  # of each byte of a file


class WorkerError(Exception):
    """The worker gave no answer. The text says why, as in `took too long`."""


class StartError(WorkerError):
    """The worker never became ready, so its input is not to blame."""


class TaskError(WorkerError):
    """The library itself raised."""


class Worker:
    """A process that has one library, and answers questions in JSON for as long as it is in use.

    Args:
        tasks_file: The path of a module that imports nothing of ckptscope's.
        class_name: The class in it whose methods are the tasks.
        most_bytes: The memory that it may take, where the system can hold it to that.
    """

    def __init__(self, tasks_file: str, class_name: str, most_bytes: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT, tasks_file, class_name, str(most_bytes)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
        )
        weakref.finalize(self, _stop, self._process)
        self._has_started = False

    @property
    def is_running(self) -> bool:
        """Whether its process has not ended."""
        return self._process.poll() is None

    def ask(
        self, task: str, *arguments: object, most_seconds: float, file: Source | None = None
    ) -> Any:
        """Return what one of the worker's tasks gives for these arguments.

        The task may ask for ranges of `file`. It has `most_seconds` anew after each.

        Raises:
            WorkerError: The task failed, took too long, or took too much memory.
        """
        if not self._has_started:  # a slow start must not count against the task's time
            try:
                self._exchange(b"", _MOST_SECONDS_TO_START)
            except WorkerError:
                raise StartError("could not be started; is it installed?") from None
            self._has_started = True
        answer = self._exchange(json.dumps([task, *arguments]).encode() + b"\n", most_seconds)
        bytes_read = 0
        while file and "read" in answer:
            data = file.read_at(*answer["read"])
            bytes_read += len(data)
            if bytes_read > _MOST_REREADS * file.size:
                raise WorkerError("reads the same bytes again and again")
            answer = self._exchange(data, most_seconds)
        if "error" in answer:
            raise TaskError(f"failed: {answer['error']}")
        return answer["result"]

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
        return json.loads(line)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), process:  # which closes its pipes, and waits for it
        process.kill()
