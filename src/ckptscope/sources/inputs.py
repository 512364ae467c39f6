"""Records the local files that a command reads, so that it never writes over one of them.

Every local file is opened by `LocalFile`, which reports it here. A command therefore needs no list
of its own, and can't forget a config, a name map or an adapter.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class FileId(NamedTuple):
    """What is the same for a file under all of its names and links."""

    device: int
    inode: int


_INPUTS: ContextVar[set[FileId] | None] = ContextVar("inputs", default=None)


@contextmanager
def recording_inputs() -> Iterator[None]:
    """Record each file that is opened inside the block, or the function that this decorates.

    A command that runs inside another adds to the outer one's record.
    """
    inputs = _INPUTS.get()
    if inputs is None:
        inputs = set()
    token = _INPUTS.set(inputs)
    try:
        yield
    finally:
        _INPUTS.reset(token)


@contextmanager
def not_recording_inputs() -> Iterator[None]:
    """Pause the record, to read a file that may turn out not to be an input."""
    token = _INPUTS.set(None)
    try:
        yield
    finally:
        _INPUTS.reset(token)


def record_input(path: str | os.PathLike[str]) -> None:
    """Add a file to the running command's inputs."""
    inputs = _INPUTS.get()
    if inputs is None:
        return
    file = _file_id(path)
    if file is not None:
        inputs.add(file)


def is_input(path: str | os.PathLike[str]) -> bool:
    """Return whether the running command has read this file, under any name."""
    inputs = _INPUTS.get()
    return inputs is not None and _file_id(path) in inputs


def _file_id(path: str | os.PathLike[str]) -> FileId | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return FileId(status.st_dev, status.st_ino)
