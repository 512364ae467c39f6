"""Keeps the names of local folders out of a page that will be passed around."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePath
from typing import Any

from ckptscope.core.manifest import LongArray
from ckptscope.sources.session import is_url

_GAP = "…/"
_USUAL_ROOTS = (
    "home|Users|root|tmp|mnt|data|work|workspace|scratch|var|opt|srv|private|content|media|Volumes"
)
_SEPARATOR = r"[\\/]+"
_NAME = r"""[^\s"'`,;:<>|()\[\]{}\\/]+"""
_NOT_INSIDE_A_PATH = r"(?<![\w/\\…<>|:-])"
# The start of a path that surely is one. A home's name says whose it is, so it goes in any case.
_HOME = rf"(?:/home|/Users|[A-Za-z]:{_SEPARATOR}Users){_SEPARATOR}{_NAME}|~[\w.-]+(?=/)"
_START = rf"(?:~|\$\{{?HOME\}}?|\.\.?|[A-Za-z]:|file://|\\\\{_NAME})(?=[\\/])"
_WHOLE_PATH = re.compile(rf"(?:{_START}|(?=/[^/\s]))[^\n,=\"']*")
_RELATIVE_PATH = re.compile(r"[\w.@+-][^\n,:\"'<>|{}]*[\\/][^\n,:\"'<>|{}]*")
_KEY_OF_A_PATH = re.compile(
    r"(?i)(dir|directory|folder|path|file|filename|root|ckpt|checkpoint)s?$"
)
_FILE_NAME = re.compile(r"\S*\.[A-Za-z]\w{0,11}")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class FolderCensor:
    """Takes the folders out of paths.

    Of the models' own paths the last folder stays, so that two models can be told apart.

    Args:
        paths: The models' files, as they are shown.
        has_graph: Whether one is an ONNX graph, whose names look like absolute paths.
    """

    def __init__(self, paths: Iterable[str], has_graph: bool) -> None:
        prefixes = {_hidden_prefix(path) for path in paths if not is_url(path)} - {""}
        longest_first = sorted(prefixes, key=len, reverse=True)
        own = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._own_folders = re.compile(rf"(?<![\w./\\…-])(?:{own})")
        self._folders = _folders_pattern(_USUAL_ROOTS if has_graph else _NAME)

    def text(self, text: str) -> str:
        """Return any text that the page shows, without the folders of the paths in it."""
        if "/" not in text and "\\" not in text:
            return text
        return self._folders.sub(_GAP, self._own_folders.sub("", text))

    def value(self, key: str, value: Any) -> Any:
        """Return a value from metadata, where a trainer may have left its own machine's paths."""
        if isinstance(value, Mapping):
            return {self.value("", name): self.value(name, item) for name, item in value.items()}
        if isinstance(value, LongArray):
            return value._replace(first=self.value(key, value.first))
        if isinstance(value, list):
            return [self.value(key, item) for item in value]
        if not isinstance(value, str):
            return value
        if _WHOLE_PATH.fullmatch(value) or _is_relative_path(key, value):
            return _without_folders(value)
        return _ANY_FOLDERS.sub(_GAP, value)


def _folders_pattern(root: str) -> re.Pattern[str]:
    """Match the folders at the start of a path, where an absolute one starts with this `root`."""
    start = rf"{_HOME}|{_START}|/(?:{root})(?=/)"
    return re.compile(rf"{_NOT_INSIDE_A_PATH}(?:{start})(?:{_SEPARATOR}(?:{_NAME}{_SEPARATOR})*)?")


_ANY_FOLDERS = _folders_pattern(_NAME)


def _hidden_prefix(path: str) -> str:
    """Return the start of a file's path, up to its last folder."""
    last_folder = os.path.dirname(path)
    resolved = Path(os.path.abspath(last_folder))
    is_telling = resolved == Path.home() or resolved.parent.name == "snapshots"
    hidden = last_folder if is_telling else os.path.dirname(last_folder)
    return os.path.join(hidden, "") if PurePath(hidden).name else ""


def _is_relative_path(key: str, value: str) -> bool:
    """`owner/model` and `train/loss` look like one too, so the key or a file's name must agree."""
    if not _RELATIVE_PATH.fullmatch(value):
        return False
    if _HUB_NAME.fullmatch(value) and "name" in key.lower():
        return False
    is_file = _FILE_NAME.fullmatch(value) and not _HUB_NAME.fullmatch(value)
    return bool(_KEY_OF_A_PATH.search(key) or is_file)


def _without_folders(path: str) -> str:
    if re.fullmatch(rf"(?:{_HOME})[\\/]*", path):
        return _GAP
    *folders, name = re.split(_SEPARATOR, path.rstrip("\\/"))
    return _GAP + name if any(folders) else path
