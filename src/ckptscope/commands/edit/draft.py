"""Defines `Draft`: a target with the changes that were asked for, of which none is written yet."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

from ckptscope.commands.edit.results import Change
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip, did_you_mean
from ckptscope.sources.base import Source
from ckptscope.sources.location import Location


class Draft(ABC):
    """A GGUF, a safetensors file or a folder, whose keys can be read and changed.

    Close it once its files have been written.

    Attributes:
        target: The file or folder that `check` examines after the edit.
        folder: The folder that holds its files.
        members: All its files, by their paths from that folder.
        changes: What was changed so far.
        renamed: The old path of each file that has a new one.
        is_whole_folder: Whether it is that folder, and not only some of the files in it.
    """

    is_whole_folder = False

    def __init__(self, target: Location, folder: Location, members: list[str]) -> None:
        self.target = target
        self.folder = folder
        self.members = members
        self.changes: list[Change] = []
        self.renamed: dict[str, str] = {}
        self._sources = ExitStack()

    def close(self) -> None:
        """Close the files that it has read."""
        self._sources.close()

    @abstractmethod
    def get(self, key: str) -> Any:
        """Return a key's value. Raise UsageError if it has none."""

    @abstractmethod
    def set(self, key: str, value: Any) -> None:
        """Give a key a value, wherever it is stated. Raise UsageError if it can't have that."""

    @abstractmethod
    def unset(self, key: str) -> None:
        """Remove a key, wherever it is stated. Raise UsageError if it is absent."""

    @abstractmethod
    def new_files(self) -> dict[str, Source | None]:
        """Return the bytes of each file that has changed, or None for one that is removed."""

    def copy(self, key: str, source: "Draft") -> None:
        """Give a key the value that it has in another model."""
        self.set(key, source.get(key))

    def open(self, path: str) -> Source:
        """Open one of its files as it is now."""
        return self._sources.enter_context(closing(self.folder.child(path).open()))

    def record(self, path: str, key: str, old: Any, new: Any) -> None:
        """Note that a key has changed in a file. None stands for no value."""
        self.changes.append(Change(str(self.folder.child(path)), key, old, new))

    def no_such_key(self, key: str, known: Iterable[str]) -> UsageError:
        """Return the error for a key that it lacks."""
        return UsageError(f"{self.target} has no {clip(key)}", did_you_mean(key, known, "keys"))


class Templates(dict[str, str]):
    """A model's chat templates by name, as the value of `chat_template` that is copied."""
