"""`Location`, the path of a file or folder on any kind of storage: a disk, a server, a bucket."""

import re
from abc import ABC, abstractmethod
from enum import Enum

from ckptscope.core.errors import AccessError, NotFoundError, damage
from ckptscope.core.formatting import clip
from ckptscope.sources.base import Source

_IGNORED_FOLDERS = frozenset(
    {".git", ".hg", ".svn", ".dvc", ".cache", ".huggingface", "__pycache__", ".ipynb_checkpoints"}
)
# A root, a URL's scheme, or a Windows drive.
_ABSOLUTE = re.compile(r"[/\\]|[A-Za-z][A-Za-z0-9+.-]*:[/\\]|[A-Za-z]:")


class PathKind(Enum):
    """What is found at a location."""

    FILE = "file"
    FOLDER = "folder"


def is_ignored_folder(name: str) -> bool:
    """Return whether a folder is version control's or a cache, and so never part of a model."""
    return name in _IGNORED_FOLDERS


def confined(relative: str) -> str | None:
    """Return a path that a file gives, with `/` between its parts.

    Return None if it could lead out of the folder that it is relative to.
    """
    if "\0" in relative or _ABSOLUTE.match(relative):
        return None
    parts = [part for part in re.split(r"[/\\]", relative) if part not in ("", ".")]
    if not parts or ".." in parts:
        return None
    return "/".join(parts)


class Location(ABC):
    """The path of a file or a folder. `str()` of it is fit to show: it holds no token or signature.

    Attributes:
        remote: Whether it is on another machine.
        listable: Whether it is cheap to list its folder.
    """

    remote = False
    listable = True

    def __init__(self, shown: str) -> None:
        self._shown = shown

    def __str__(self) -> str:
        return self._shown

    def __fspath__(self) -> str:
        """Let it stand as a target, which `Session.locate` gives back as it is."""
        return self._shown

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(self._shown)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self._shown.rstrip("/").rpartition("/")[2]

    @property
    @abstractmethod
    def parent(self) -> "Location":
        """The folder that holds it."""

    @abstractmethod
    def child(self, relative: str) -> "Location":
        """Return a path under this folder. For one that a file's contents give, use `beside`."""

    @abstractmethod
    def kind(self) -> PathKind:
        """Return whether it is a file or a folder.

        Raises:
            NotFoundError: There is nothing there.
        """

    @abstractmethod
    def open(self) -> Source:
        """Open the file's bytes."""

    @abstractmethod
    def files(self, recursive: bool = True) -> list[str]:
        """List a folder's files, relative to it."""

    def walk(self, recursive: bool = True) -> tuple[list[str], list[AccessError]]:
        """List a folder's files, and give an error for each subfolder that can't be read."""
        return self.files(recursive), []

    @property
    def named_hash(self) -> str | None:
        """The SHA-256 in the name of this file or its link's target, in a store of blobs."""
        return None

    def beside(self, relative: str) -> "Location":
        """Return the file that this one names. Every path taken from a file's contents comes here.

        Raises:
            DamageError: It is outside this file's folder.
        """
        safe = confined(relative)
        if safe is not None:
            sibling = self.parent.child(safe)
            if self._may_refer_to(sibling):
                return sibling
        message = f"{self} refers to {clip(relative)!r}, which is outside its folder"
        raise damage("unsafe-path", message)

    def _may_refer_to(self, sibling: "Location") -> bool:
        """Return whether a path within this file's folder leads nowhere else, as a link could."""
        return True

    def exists(self) -> bool:
        """Return whether there is a file here."""
        try:
            return self.kind() is PathKind.FILE
        except NotFoundError:
            return False

    def read(self) -> bytes:
        """Read the whole of a small file."""
        source = self.open()
        try:
            return source.read_all()
        finally:
            source.close()
