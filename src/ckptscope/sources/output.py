"""Files that appear whole or not at all."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ckptscope.model.errors import UsageError, from_os_error


class Staging:
    """Files under temporary names, beside where they will go."""

    def __init__(self) -> None:
        self.temporary: dict[Path, Path] = {}
        self.new_folders: list[Path] = []

    @contextmanager
    def create(self, path: Path) -> Iterator[BinaryIO]:
        temporary = path.with_name(f".{path.name[:100]}.{os.urandom(4).hex()}.partial")
        try:
            self.new_folders += [up for up in reversed(path.parents) if not up.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            self.temporary[path] = temporary
            with temporary.open("xb") as file:
                yield file
        except OSError as error:
            raise from_os_error(error, path, "write") from None


@contextmanager
def staged() -> Iterator[Staging]:
    """The files created inside take their names at the end, or are removed after any failure."""
    staging = Staging()
    try:
        yield staging
        for path, temporary in staging.temporary.items():
            try:
                temporary.replace(path)
            except OSError as error:
                raise from_os_error(error, path, "write") from None
    except BaseException:
        for temporary in staging.temporary.values():
            with suppress(OSError):
                temporary.unlink()
        for folder in reversed(staging.new_folders):
            with suppress(OSError):
                folder.rmdir()
        raise


def protect_inputs(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> None:
    """Refuses an output that is a folder, or an input under any name."""
    existing = [path for path in inputs if os.path.exists(path)]
    for output in outputs:
        if os.path.isdir(output):
            raise UsageError(f"{output} is a folder", "name a file to write")
        if os.path.exists(output) and any(output.samefile(path) for path in existing):
            raise UsageError(f"{output} is an input, and is never overwritten", "name another file")
