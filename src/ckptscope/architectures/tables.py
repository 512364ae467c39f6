"""Reads the generated tables, one entry at a time."""

import json
import os
import re
import zlib
from functools import cache
from typing import Any, Literal

Library = Literal["transformers", "diffusers"]
Entry = dict[str, Any]

FOLDER = os.path.join(os.path.dirname(__file__), "tables")
COMMON = "_common"  # the entry for what all of a library's classes share, such as its version
_GZIP = 16 + zlib.MAX_WBITS  # the gzip module takes longer to import than an entry to read
_NAME = re.compile(r"\w[\w.-]{0,100}", re.ASCII)


@cache
def entry(library: Library, name: str) -> Entry | None:
    """Return the entry for a model type of transformers or a class of diffusers, if it has one."""
    if not _NAME.fullmatch(name):
        return None
    try:
        with open(os.path.join(FOLDER, library, f"{name}.json.gz"), "rb") as file:
            found: Entry = json.loads(zlib.decompress(file.read(), wbits=_GZIP))
    except FileNotFoundError:
        return None
    return found if found["name"] == name else None  # some file systems ignore case


def common(library: Library) -> Entry:
    """Return what all of a library's classes share."""
    found = entry(library, COMMON)
    assert found
    return found


def release(library: Library) -> str:
    """Return the release that a library's tables were made from, such as `transformers 5.27`."""
    return release_name(library, common(library)["version"])


def release_name(library: Library, version: str) -> str:
    """Return a library's name with the first two numbers of a version."""
    major, minor, *_ = version.split(".")
    return f"{library} {major}.{minor}"
