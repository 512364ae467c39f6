"""Reads one file, and keeps hold of it and of the files that it names."""

import posixpath
from contextlib import suppress

from ckptscope import formats
from ckptscope.formats.contents import Contents
from ckptscope.model.errors import AccessError, NotFoundError
from ckptscope.model.manifest import File
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location


class OpenFiles:
    def __init__(self) -> None:
        self._sources: list[Source] = []
        self.origins: dict[str, Location] = {}  # for each file, the one whose headers lead to it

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
                self.origins[str(place)] = location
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
            formats.read(open_at(location), contents)
        return contents


def names_beside(location: Location) -> list[str]:
    with suppress(AccessError):
        return location.parent.files(recursive=False) if location.listable else []
    return []


def _similar_file(missing: Location) -> str:
    import difflib

    others = [name for name in names_beside(missing) if not name.endswith(".onnx")]
    similar = difflib.get_close_matches(missing.name, others, 1, 0.75)
    return f"{similar[0]} lies there: if it is that file, rename it" if similar else ""


def stem_and_extension(name: str) -> tuple[str, str]:
    stem, extension = posixpath.splitext(name)
    return stem, extension.lower()
