"""Reads one file, and keeps hold of it and of the files that it names."""

import posixpath
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from ckptscope.core.errors import AccessError, ForbiddenError, NotFoundError
from ckptscope.core.manifest import File
from ckptscope.formats import registry
from ckptscope.formats.contents import Contents
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location
from ckptscope.values.store import Openers


class OpenFiles:
    def __init__(self) -> None:
        self._sources: list[Source] = []
        self._origins: list[_Origin] = []

    @property
    def locations(self) -> list[Location]:
        return [origin.location for origin in self._origins]

    def reopeners(self) -> dict[str, Callable[[], Openers]]:
        """For each file, a function that can be pickled, and opens it again in another process."""
        return {file: origin.reopen for origin in self._origins for file in origin.states}

    def close(self) -> None:
        for source in self._sources:
            source.close()

    def read(self, location: Location) -> Contents:
        """Raises AccessError where the file can't be had. Damage ends up in the findings."""
        opened: dict[str, Source] = {}

        def open_at(place: Location) -> Source:
            if str(place) not in opened:
                source = opened[str(place)] = place.open()
                self._sources.append(source)
                contents.files.append(File(str(place), source.size))
            return opened[str(place)]

        def open_sibling(relative: str) -> Source:
            sibling = location.beside(relative)
            try:
                return open_at(sibling)
            except NotFoundError as error:
                raise NotFoundError(error.message, _similar_file(sibling)) from None

        contents = Contents(str(location), open_sibling)
        with contents.surviving_damage():
            registry.read(open_at(location), contents)
        self._origins.append(
            _Origin(location, {path: _state(source) for path, source in opened.items()})
        )
        return contents


def _state(source: Source) -> tuple[int, str | None]:
    return source.size, source.version


class _Origin(NamedTuple):
    """A file whose headers were read, and the state of each file that they lead to."""

    location: Location
    states: Mapping[str, tuple[int, str | None]]

    def reopen(self) -> Openers:
        return _reopened(self.location, tuple(self.states.items()))


@lru_cache(maxsize=32)  # a worker gets many tasks for one file
def _reopened(
    location: Location, states: tuple[tuple[str, tuple[int, str | None]], ...]
) -> Openers:
    files = OpenFiles()
    contents = files.read(location)
    for path, (size, version) in states:
        found_size, found_version = files._origins[0].states.get(path, (None, None))
        if found_size != size or (version and found_version and version != found_version):
            message = (
                f"{path} is another file there than here: its size or its time of change differs"
            )
            raise AccessError(
                message, "give all machines the same file, on shared storage or at a URL"
            )
    return {item.address: item.open for item in contents.recorded_checksums()} | contents.openers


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


def _similar_file(missing: Location) -> str:
    import difflib

    others = [name for name in names_beside(missing) if not registry.claimed_by_name(name)]
    similar = difflib.get_close_matches(missing.name, others, 1, 0.75)
    return f"{similar[0]} lies there: if it is that file, rename it" if similar else ""


def stem_and_extension(name: str) -> tuple[str, str]:
    stem, extension = posixpath.splitext(name)
    return stem, extension.lower()
