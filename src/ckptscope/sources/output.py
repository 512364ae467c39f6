"""Writes a file, or a set of files, so that it appears whole or not at all."""

import os
import signal
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ckptscope.core.errors import UsageError, from_os_error
from ckptscope.sources.inputs import is_input

_ENDING_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class Staging:
    """Files that are being written under temporary names, beside where they will go.

    Attributes:
        temporary: The temporary path for each final one.
    """

    def __init__(self) -> None:
        self.temporary: dict[Path, Path] = {}
        self._new_folders: list[Path] = []

    @contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        """Open a temporary file for `path`, and sync it to the disk at the end of the block."""
        temporary = _hidden(path, "partial")
        try:
            for folder in reversed(path.parents):
                if not folder.exists():
                    self._new_folders.append(folder)
            path.parent.mkdir(parents=True, exist_ok=True)
            self.temporary[path] = temporary
            with temporary.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise from_os_error(error, path, "write") from None

    def link(self, path: Path, existing: Path) -> bool:
        """Stage an existing file under a second name. Return False on a disk without links."""
        temporary = _hidden(path, "partial")
        try:
            os.link(existing, temporary, follow_symlinks=False)
        except (OSError, NotImplementedError):
            return False
        self.temporary[path] = temporary
        return True

    def discard(self) -> None:
        """Remove the temporary files, and the folders that were made for them."""
        for temporary in self.temporary.values():
            with suppress(OSError):
                temporary.unlink()
        for folder in reversed(self._new_folders):
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def staged(force: bool, outdated: Callable[[], Iterable[Path]] = list) -> Iterator[Staging]:
    """Give the files created in the block their names at its end, or remove them if it fails.

    Args:
        force: Whether existing files may be replaced.
        outdated: Lists further files that the new ones supersede, and that are removed.

    Raises:
        UsageError: A file that would go is one of the command's inputs, or `force` is not set.
            That holds for a file that appeared in the meantime too.
    """
    staging = Staging()
    try:
        yield staging
        with _signals_deferred():
            taken = [path for path in staging.temporary if os.path.lexists(path)]
            older = list(dict.fromkeys([*taken, *outdated()]))
            claim(older, force)
            _swap(staging.temporary, older, force)
    except BaseException:
        with _signals_deferred():
            staging.discard()
        raise


def write_whole(path: Path, data: bytes, force: bool) -> None:
    """Write one file, so that it appears whole or not at all."""
    with staged(force) as staging, staging.create(path) as file:
        file.write(data)


def claim(outputs: Collection[Path], force: bool) -> None:
    """Refuse outputs that may not be written. Call it early, to spare the work of filling them.

    Raises:
        UsageError: One is a folder or an input, or it exists and `force` is not set.
    """
    for output in outputs:
        if os.path.isdir(output):
            raise UsageError(f"{output} is a folder", "name a file to write")
        if is_input(output):
            message = f"{output} is an input, and is never overwritten"
            raise UsageError(message, "name another output")
    for output in outputs:
        if os.path.lexists(output) and not force:
            raise _exists_already(output)


def _exists_already(path: Path) -> UsageError:
    return UsageError(f"{path} exists already", "add --force to replace it")


def _swap(temporary: dict[Path, Path], older: list[Path], force: bool) -> None:
    """Put the new files in place of the older ones, and undo every step if one fails.

    All the older files leave before the first new one arrives, so not even a crash mixes them.
    """
    replaces_in_one_step = len(temporary) == 1 and older == list(temporary)
    backups = {}
    if not replaces_in_one_step:
        backups = {path: _hidden(path, "old") for path in older}
    try:
        with ExitStack() as undo:
            for path, backup in backups.items():
                path.replace(backup)
                undo.callback(backup.replace, path)
            for path, staged_file in temporary.items():
                if not replaces_in_one_step:
                    path.touch(exist_ok=force)  # of two writers, only one can take the name
                    undo.callback(path.unlink, missing_ok=True)
                staged_file.replace(path)
            undo.pop_all()
    except FileExistsError:
        raise _exists_already(path) from None
    except OSError as error:
        raise from_os_error(error, path, "write") from None
    for folder in {path.parent for path in temporary}:
        _sync_folder(folder)
    for backup in backups.values():
        with suppress(OSError):
            backup.unlink()


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network filesystems can't
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back a signal that would end the program until after the block."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        received.append(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():  # no other may set handlers
        for ending in _ENDING_SIGNALS:
            previous[ending] = signal.signal(ending, note)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _hidden(path: Path, ending: str) -> Path:
    """Return a new hidden name beside a path, short enough for any filesystem."""
    unique = os.urandom(4).hex()
    return path.with_name(f".{path.name[:100]}.{unique}.{ending}")
