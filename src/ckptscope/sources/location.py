"""Where a file or folder is, on any kind of storage."""

import re
from abc import ABC, abstractmethod
from enum import Enum

from ckptscope.core.errors import AccessError, NotFoundError, damage
from ckptscope.core.formatting import clip
from ckptscope.sources.base import Source

_IGNORED_FOLDERS = frozenset(
    {".git", ".hg", ".svn", ".dvc", ".cache", ".huggingface", "__pycache__", ".ipynb_checkpoints"}
)
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z][A-Za-z0-9+.-]*:[/\\]|[A-Za-z]:")


class Entity(Enum):
    FILE = "file"
    FOLDER = "folder"


def is_ignored_folder(name: str) -> bool:
    """Version control and caches, which are never part of a model."""
    return name in _IGNORED_FOLDERS


def confined(relative: str) -> str | None:
    """A path from a file, with `/` between its parts; None if it could leave its folder."""
    parts = [part for part in re.split(r"[/\\]", relative) if part not in ("", ".")]
    if not parts or ".." in parts or "\0" in relative or _ABSOLUTE.match(relative):
        return None
    return "/".join(parts)


class Location(ABC):
    """A path. `str()` of it is fit to show: it holds no token or signature."""

    remote = False
    listable = True  # whether it is cheap to learn what lies beside it

    def __init__(self, shown: str) -> None:
        self._shown = shown

    def __str__(self) -> str:
        return self._shown

    def __fspath__(self) -> str:
        """This makes it a target, which `Session.locate` gives back as it is."""
        return self._shown

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(self._shown)

    @property
    def name(self) -> str:
        return self._shown.rstrip("/").rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> "Location": ...

    @abstractmethod
    def child(self, relative: str) -> "Location": ...

    @abstractmethod
    def entity(self) -> Entity:
        """Raises NotFoundError where there is nothing."""

    @abstractmethod
    def open(self) -> Source: ...

    @abstractmethod
    def files(self, recursive: bool = True) -> list[str]:
        """A folder's files, relative to it."""

    def walk(self, recursive: bool = True) -> tuple[list[str], list[AccessError]]:
        """As `files`, but it carries on past subfolders that can't be read, and gives those too."""
        return self.files(recursive), []

    @property
    def named_hash(self) -> str | None:
        """The SHA-256 that a store of blobs has named this file, or its link's target, after."""
        return None

    def beside(self, relative: str) -> "Location":
        """The file that this one names. Every path taken from a file's contents comes here."""
        safe = confined(relative)
        sibling = None if safe is None else self.parent.child(safe)
        if sibling is None or not self._may_refer_to(sibling):
            message = f"{self} refers to {clip(relative)!r}, which lies outside its folder"
            raise damage("unsafe-path", message)
        return sibling

    def _may_refer_to(self, sibling: "Location") -> bool:
        return True

    def exists(self) -> bool:
        """Whether there is a file here."""
        try:
            return self.entity() is Entity.FILE
        except NotFoundError:
            return False

    def read(self) -> bytes:
        """The whole of a small file."""
        source = self.open()
        try:
            return source.read_all()
        finally:
            source.close()
