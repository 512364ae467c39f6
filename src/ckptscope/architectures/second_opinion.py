"""Asks the installed transformers or diffusers about a model that the tables don't cover.

The library runs in a process of its own, offline, and is stopped if it takes too long or too much
memory. It is given a config and shapes, and never a file. `opinion_server.py` is the other end.
"""

import atexit
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import metadata
from typing import Any

from ckptscope.architectures import tables
from ckptscope.architectures.architecture import Shapes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import Fit, Misshapen
from ckptscope.architectures.lookup import ModelClass, Stated
from ckptscope.architectures.tables import Library

SWITCH = "CKPTSCOPE_SECOND_OPINION"  # at 0, the library is never asked
MOST_SECONDS = 90.0  # for one answer, of which the first includes importing the library
MOST_BYTES = 4 << 30

_POLL_SECONDS = 0.05
_NEEDED = ("torch", "accelerate", "psutil")
_OLDEST_MAJOR = {"transformers": 5, "diffusers": 0}  # transformers 4 can't load without memory
# These name code to fetch and run, or a quantizer to import. None of them changes a shape.
_WITHHELD = ("auto_map", "custom_pipelines", "quantization_config", "compression_config")


def installed_version(library: Library) -> str | None:
    """Return the version of the library that can be asked, if there is one."""
    if os.environ.get(SWITCH) == "0":
        return None
    try:
        version, *_ = [metadata.version(package) for package in (library, *_NEEDED)]
    except metadata.PackageNotFoundError:
        return None
    return version if int(version.partition(".")[0]) >= _OLDEST_MAJOR[library] else None


class SecondOpinion:
    """What an installed library makes of one config.

    Attributes:
        model_class: The one that it builds.

    Raises:
        NotKnownError: It gave no answer.
        RefusedError: It refuses the config.
    """

    def __init__(self, library: Library, stated: Stated, without_head: bool) -> None:
        self._question = {"library": library, "config": _safe(stated), "without_head": without_head}
        self.model_class = ModelClass(*_SERVER.ask(self._question)["class"])

    def fit(self, stored: Shapes) -> Fit:
        """Return how the tensors of a file fit the model, under the names of its modules.

        Raises:
            NotKnownError: It gave no answer.
            RefusedError: It can't fuse them as it needs to.
        """
        missing, wrong, unused = _SERVER.ask(self._question | {"shapes": stored})["report"]
        misshapen = [Misshapen(name, tuple(found), tuple(needed)) for name, found, needed in wrong]
        return Fit(missing, misshapen, unused, [], {*missing, *(own.name for own in misshapen)})


def _safe(value: Any) -> Any:
    """Return a config without the keys that could make the library run other code."""
    if isinstance(value, list):
        return [_safe(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    for key, choice in value.items():
        if key.endswith("_implementation") and choice not in (None, "eager", "sdpa"):
            raise NotKnownError(f"its {key.lstrip('_')} depends on what is installed")
    return {key: _safe(item) for key, item in value.items() if key not in _WITHHELD}


class _Server:
    """The process that has the library. It is kept, since an import takes seconds."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, question: Mapping[str, Any]) -> dict[str, Any]:
        with self._lock, ThreadPoolExecutor(1) as helper:
            process = self._process = self._process or _start()
            exchange = helper.submit(_exchange, process, json.dumps(question))
            deadline = time.monotonic() + MOST_SECONDS
            try:
                while not wait([exchange], _POLL_SECONDS).done:
                    _refuse_excess(process, deadline, question["library"])
                line = exchange.result()
                if not line:
                    raise NotKnownError(f"{question['library']} crashed while it built the model")
            except BaseException:
                self.stop()
                raise
        answer: dict[str, Any] = json.loads(line)
        if "refused" in answer:
            raise RefusedError(answer["refused"])
        if "not known" in answer:
            raise NotKnownError(answer["not known"])
        return answer

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None


def _start() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "ckptscope.architectures.opinion_server"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=tables.FOLDER,  # so that no name in a config is a folder of the user's
        env=os.environ
        | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
    )


def _exchange(process: "subprocess.Popen[str]", question: str) -> str:
    """Return the answer's line, which is empty if the process has ended."""
    assert process.stdin
    assert process.stdout
    try:
        print(question, file=process.stdin, flush=True)
    except OSError:
        return ""
    answer: str = process.stdout.readline()
    return answer


def _refuse_excess(process: "subprocess.Popen[str]", deadline: float, library: str) -> None:
    import psutil

    if time.monotonic() > deadline:
        raise NotKnownError(f"{library} took too long to build the model")
    if process.poll() is None and psutil.Process(process.pid).memory_info().rss > MOST_BYTES:
        raise NotKnownError(f"{library} took too much memory to build the model")


_SERVER = _Server()
