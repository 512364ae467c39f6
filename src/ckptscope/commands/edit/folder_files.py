"""Holds a folder's small files while they are edited: its JSON documents, and its templates."""

import json
from copy import deepcopy
from typing import Any, NamedTuple

from ckptscope.core.errors import NotFoundError, UsageError
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import Address
from ckptscope.formats.jsontext import json_object, refuse_deep_nesting
from ckptscope.layouts.companions import refuse_stand_in
from ckptscope.model.tokenizer.config import text_of
from ckptscope.sources.base import Memory, Source
from ckptscope.sources.location import Location, confined

ABSENT: Any = object()


class Place(NamedTuple):
    """Where a value is stated: under some keys of a JSON file. No keys mean the whole file."""

    file: str
    keys: tuple[str, ...] = ()


class FolderFiles:
    """Reads each file once, and keeps both its original and its edited contents."""

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._as_read: dict[str, Any] = {}
        self._contents: dict[str, Any] = {}

    def has(self, file: str) -> bool:
        """Return whether a file is there."""
        return self.get(Place(file)) is not ABSENT

    def get(self, place: Place) -> Any:
        """Return the value at a place, or else ABSENT."""
        if place.file not in self._contents:
            self._as_read[place.file] = self._read(place.file)
            self._contents[place.file] = _copy_of(self._as_read[place.file])
        value = self._contents[place.file]
        for key in place.keys:
            if not isinstance(value, dict):
                return ABSENT
            value = value.get(key, ABSENT)
        return value

    def put(self, place: Place, value: Any) -> None:
        """Set the value at a place, or with ABSENT remove it. Tables that it lacks are made."""
        self.get(place)
        table = self._contents
        *parents, last = (place.file, *place.keys)
        for key in parents:
            if table.get(key) is None or table[key] is ABSENT:
                table[key] = {}
            if not isinstance(table[key], dict):
                message = f"{key} in {self._folder.child(place.file)} is not a JSON object"
                raise UsageError(message, "set it as a whole")
            table = table[key]
        if value is ABSENT and place.keys:
            del table[last]
        else:
            table[last] = value

    def changed(self) -> dict[str, Source | None]:
        """Return the bytes of each file that has changed, or None for one that is removed."""
        files: dict[str, Source | None] = {}
        for file, content in self._contents.items():
            if repr(content) == repr(self._as_read[file]):  # 1, 1.0 and True differ in a file
                continue
            files[file] = None
            if content is not ABSENT:
                files[file] = Memory(Address(str(self._folder.child(file))), _bytes_of(content))
        return files

    def _read(self, file: str) -> Any:
        if confined(file) != file:
            message = f"{clip(file)!r} is not a path inside {self._folder}"
            raise UsageError(message, "name a file by its path from the folder")
        location = self._folder.child(file)
        try:
            data = location.read()
        except NotFoundError:
            return ABSENT
        refuse_stand_in(data, location)
        if not file.endswith(".json"):
            return text_of(data)
        document = json_object(data, location)
        refuse_deep_nesting(document, location)
        return document


def _copy_of(content: Any) -> Any:
    return content if content is ABSENT else deepcopy(content)


def _bytes_of(content: Any) -> bytes:
    text = content
    if not isinstance(content, str):
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
    return str(text).encode(errors="backslashreplace")  # which is JSON's escape too
