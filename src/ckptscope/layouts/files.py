"""Reads one file's headers, and keeps it open along with the files that it names."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import lru_cache
from typing import NamedTuple

from ckptscope.core.errors import AccessError, ForbiddenError, NotFoundError
from ckptscope.core.manifest import File
from ckptscope.formats import registry
from ckptscope.formats.contents import Contents
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location
from ckptscope.values.store import Openers

REMOTE_READS = 8  # of headers, at a time


class OpenFiles:
    """The files behind one checkpoint, which stay open so that its values can be read."""

    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._origins: list[_Origin] = []

    @property
    def locations(self) -> list[Location]:
        """The files whose headers were read."""
        return [origin.location for origin in self._origins]

    @property
    def is_remote(self) -> bool:
        """Whether any of them is on another machine."""
        return any(location.remote for location in self.locations)

    def read(self, location: Location) -> Contents:
        """Read a file's headers.

        Raises:
            AccessError: The file can't be opened. Damage ends up in the findings instead.
        """
        opened: dict[str, Source] = {}

        def open_once(file: Location) -> Source:
            path = str(file)
            if path not in opened:
                source = file.open()
                opened[path] = source
                self._sources.append(source)
                contents.files.append(File(path, source.size))
            return opened[path]

        def open_sibling(relative: str) -> Source:
            sibling = location.beside(relative)
            try:
                return open_once(sibling)
            except NotFoundError as error:
                raise NotFoundError(error.message, _renaming_hint(sibling)) from None

        contents = Contents(str(location), open_sibling)
        with contents.surviving_damage():
            registry.read(open_once(location), contents)
        states = {path: _State(source.size, source.version) for path, source in opened.items()}
        self._origins.append(_Origin(location, states))
        return contents

    def add(self, other: "OpenFiles") -> None:
        """Take in another checkpoint's files, which then close with these."""
        self._sources += other._sources
        self._origins += other._origins

    def reopeners(self) -> dict[str, Callable[[], Openers]]:
        """Return, for each file, a function that can be pickled and opens it in another process."""
        return {path: origin.reopen for origin in self._origins for path in origin.states}

    def close(self) -> None:
        """Close them all."""
        for source in self._sources:
            source.close()


class _State(NamedTuple):
    """What distinguishes a file from another one at the same path."""

    size: int
    version: str | None

    def differs_from(self, other: "_State") -> bool:
        if self.version and other.version and self.version != other.version:
            return True
        return self.size != other.size


class _Origin(NamedTuple):
    """A file whose headers were read, and the state of each file that they lead to."""

    location: Location
    states: Mapping[str, _State]

    def reopen(self) -> Openers:
        return _reopen(self.location, tuple(self.states.items()))


@lru_cache(maxsize=32)  # a worker gets many tasks for one file
def _reopen(location: Location, states: tuple[tuple[str, _State], ...]) -> Openers:
    files = OpenFiles()
    contents = files.read(location)
    found = files._origins[0].states
    for path, state in states:
        if path not in found or state.differs_from(found[path]):
            raise AccessError(
                f"{path} is another file there than here: its size or its time of change differs",
                "give all machines the same file, on shared storage or at a URL",
            )
    checksummed = {checksum.address: checksum.open for checksum in contents.recorded_checksums()}
    return checksummed | contents.openers


def read_headers(location: Location) -> Contents:
    """Read one file's headers and close it again, so that its values can't be read."""
    with closing(OpenFiles()) as files:
        return files.read(location)


def names_beside(location: Location) -> list[str]:
    """Return the files in the same folder, or none where listing it is not allowed."""
    if not location.listable:
        return []
    try:
        return location.parent.files(recursive=False)
    except AccessError as error:
        if location.remote and not isinstance(error, ForbiddenError | NotFoundError):
            raise  # a failed request says nothing of what is there
        return []


def format_named(file_name: str) -> str | None:
    """Return the format that a file's name claims, for a file that can't be read."""
    claimed = registry.claimed_by_name(file_name)
    if claimed is None:
        return None
    return claimed.name


def without_index(location: Location, format_name: str | None, message: str, hint: str) -> Contents:
    """Return the empty contents of a checkpoint that lacks the file which lists its tensors."""
    contents = Contents(str(location))
    contents.format = format_name
    contents.partial = True
    contents.report("missing-file", message, hint)
    return contents


def _renaming_hint(missing: Location) -> str:
    """Return a hint about a file with nearly the missing one's name, if there is such a file."""
    import difflib

    others = [name for name in names_beside(missing) if not registry.claimed_by_name(name)]
    similar = difflib.get_close_matches(missing.name, others, n=1, cutoff=0.75)
    if not similar:
        return ""
    return f"{similar[0]} is in that folder: if it is that file, rename it"
