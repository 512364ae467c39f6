"""Reads hash records, and checksum lists as people really save them."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.sources.location import Location, confined
from ckptscope.sources.text import read_text

RECORD_VERSION = 1
LIST_NAMES = ("SHA256SUMS", "SHA256SUMS.txt", "sha256sums", "sha256sums.txt", "sha256sum.txt")

_HEX = r"(?P<hex>[0-9A-Fa-f]{64})"
_STYLES = tuple(
    re.compile(pattern)
    for pattern in (
        rf"(?P<escaped>\\)?(?i:sha256:)?{_HEX}(?:[ \t\xa0]\*|[ \t\xa0]+)(?P<path>.+)",  # GNU
        rf"(?P<escaped>\\)?(?i:SHA2?-?256) ?\((?P<path>.+)\) ?= ?{_HEX}",  # BSD and OpenSSL
        rf"(?P<escaped>)SHA256 +{_HEX} +(?P<path>.+)",  # PowerShell's Get-FileHash
    )
)
_NOT_AN_ENTRY = re.compile(r"[#;].*|Algorithm +Hash +Path|[- ]*")
_ESCAPES = {"n": "\n", "r": "\r", "\\": "\\"}


class Expected(NamedTuple):
    path: str
    hex: str
    bytes: int | None = None
    is_git_blob: bool = False
    # Names that the file may really have: with odd spaces, backslashes, or bytes that are no text.
    spellings: tuple[str, ...] = ()


class Reference(NamedTuple):
    files: list[Expected]
    revision: str | None = None


def read_reference(location: Location) -> Reference:
    text, encoding = read_text(location)
    reference = (
        _record(text, location)
        if text.lstrip().startswith("{")
        else Reference(list(_lines(text, location)))
    )
    by_path: dict[str, Expected] = {}
    for entry in reference.files:
        path = confined(entry.path)
        if path is None:
            message = f"{location} lists {clip(entry.path)!r}, which lies outside the folder"
            raise UsageError(message, "list paths relative to the folder, without `..`")
        verbatim = entry.spellings[0] if entry.spellings else entry.path
        spellings = (verbatim, os.fsdecode(verbatim.encode(encoding, "replace")))
        if (
            by_path.setdefault(path, entry._replace(path=path, spellings=spellings)).hex
            != entry.hex
        ):
            raise UsageError(
                f"{location} lists {path} twice, with different hashes", "remove the wrong line"
            )
    if not by_path:
        raise UsageError(
            f"{location} lists no files, so it proves nothing", "make it anew with `ckptscope hash`"
        )
    return reference._replace(files=list(by_path.values()))


def _lines(text: str, where: Location) -> Iterator[Expected]:
    for number, whole_line in enumerate(text.split("\n"), 1):
        line = whole_line.strip(" \t\xa0")
        if _NOT_AN_ENTRY.fullmatch(line):
            continue
        entry = next(filter(None, (style.fullmatch(line) for style in _STYLES)), None)
        if entry is None:
            message = f"{where}, line {number}: {clip(line, 90)!r} is not a SHA-256 and a path"
            raise UsageError(message, "correct the line, or start it with #; only SHA-256 is read")
        paths = [entry["path"], whole_line.partition(entry["hex"])[2][2:]]
        if entry["escaped"]:
            paths = [
                re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[0]), p) for p in paths
            ]
        yield Expected(paths[0], entry["hex"].lower(), spellings=(paths[1],))


def _record(text: str, where: Location) -> Reference:
    try:
        record: Any = json.loads(text)
        if record.get("record_version", RECORD_VERSION) != RECORD_VERSION:
            raise UsageError(
                f"{where} is a record of another version than {RECORD_VERSION}", "upgrade ckptscope"
            )
        if record.get("failures"):
            raise UsageError(
                f"{where} is incomplete: some files could not be hashed", "make it anew"
            )
        files = [
            Expected(file["path"], file["sha256"].lower(), file.get("bytes"))
            for file in record["files"]
        ]
        for path, digest, size, *_ in files:
            if not (
                isinstance(path, str)
                and re.fullmatch(_HEX, digest)
                and isinstance(size, int | None)
            ):
                raise ValueError
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise UsageError(
            f"{where} is not a hash record", "make one with `ckptscope hash --json`"
        ) from None
    revision = record.get("revision")
    return Reference(files, revision if isinstance(revision, str) else None)
