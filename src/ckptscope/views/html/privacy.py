"""Keeps local paths and the secrets in URLs out of a page that will be passed around."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ckptscope.model.words import without_secrets

_ROOTS = (
    "home|Users|root|tmp|mnt|data|work|workspace|scratch|var|opt|srv|private|content|media|Volumes"
)
_FOLDERS = re.compile(
    rf"""(?:(?<![\w./…-])/(?:{_ROOTS})/|\b[A-Za-z]:[\\/]|file:///)(?:[^\s"',\\/]*[\\/]+)*"""
)
_WHOLE_PATH = re.compile(r"(?:/|~/|\\\\)(?:[^\n\\/]+[\\/])+(?=[^\n\\/]*[\\/]?$)")


_INNER_PATH = re.compile(r"""(?<![^\s"'=,(\[])/(?:home/[\w.-]+/?|[\w.-]+/)(?:[\w.-]+/)*""")


def censor_for(paths: Iterable[str]) -> Callable[[str], str]:
    """Of these files' paths the last folder stays, so that two models can be told apart."""
    parents = {Path(path).parent for path in paths if os.path.isabs(path)}
    folders = {
        parent if parent == Path.home() or parent.parent.name == "snapshots" else parent.parent
        for parent in parents
    }
    hidden = sorted(
        (f"{folder}{os.sep}" for folder in (*folders, Path.home(), Path.cwd()) if folder.name),
        key=len,
        reverse=True,
    )

    def censor(text: str) -> str:
        for folder in hidden:
            text = text.replace(folder, "")
        return _FOLDERS.sub("…/", without_secrets(text))

    return censor


def without_folders(value: str) -> str:
    """For a value in metadata, where a trainer may have left a path of its own machine."""
    found = _WHOLE_PATH.match(value)
    return f"…/{value[found.end() :]}" if found else _INNER_PATH.sub("…/", value)
