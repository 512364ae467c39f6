"""Reads the hashes that `verify` expects, from a checksum list or a hash record."""

import json
import os
import re
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.sources.location import Location, confined
from ckptscope.sources.text import read_text

RECORD_VERSION = 1
LIST_NAMES = ("SHA256SUMS", "SHA256SUMS.txt", "sha256sums", "sha256sums.txt", "sha256sum.txt")

_HEX = r"(?P<hex>[0-9A-Fa-f]{64})"
# A line that starts with a backslash has escapes in its path. PowerShell writes none.
_GNU_LINE = re.compile(
    rf"(?P<escaped>\\)?(?i:sha256:)?{_HEX}(?:[ \t\xa0]\*|[ \t\xa0]+)(?P<path>.+)"
)
_BSD_LINE = re.compile(rf"(?P<escaped>\\)?(?i:SHA2?-?256) ?\((?P<path>.+)\) ?= ?{_HEX}")
_POWERSHELL_LINE = re.compile(rf"(?P<escaped>)SHA256 +{_HEX} +(?P<path>.+)")
_NOT_AN_ENTRY = re.compile(r"[#;].*|Algorithm +Hash +Path|[- ]*")
_ESCAPES = {"n": "\n", "r": "\r", "\\": "\\"}


@dataclass(frozen=True)
class Expected:
    """What a list, a record or the hub says of one file.

    Attributes:
        path: The file's path in its folder.
        hex: Its digest, in lower case.
        bytes: Its size, where that is stated.
        is_git_blob: Whether the digest is git's id of the file, rather than its SHA-256.
        spellings: Names that the file may really have, with the odd spaces, backslashes or
            undecodable bytes that `path` has lost.
    """

    path: str
    hex: str
    bytes: int | None = None
    is_git_blob: bool = False
    spellings: tuple[str, ...] = ()

    def as_spelled_in(self, names: Container[str]) -> "Expected":
        """Return the entry with the first of its spellings that is among a folder's names."""
        for spelling in self.spellings:
            if spelling in names:
                return replace(self, path=spelling)
        return self


@dataclass(frozen=True)
class Reference:
    """The files that a folder should have, and the revision that they are of."""

    files: list[Expected]
    revision: str | None = None


def read_reference(location: Location) -> Reference:
    """Read a hash record or a checksum list, whichever the file is.

    Raises:
        UsageError: It is neither, lists no files, contradicts itself or has a path that leaves
            the folder.
    """
    text, encoding = read_text(location)
    if text.lstrip().startswith("{"):
        reference = _parse_record(text, location)
    else:
        reference = Reference(list(_parse_list(text, location)))

    if not reference.files:
        message = f"{location} lists no files, so it proves nothing"
        raise UsageError(message, "make it anew with `ckptscope hash`")
    files = (_with_normal_path(file, encoding, location) for file in reference.files)
    return Reference(_without_repeats(files, location), reference.revision)


def _with_normal_path(file: Expected, encoding: str, where: Location) -> Expected:
    """Return the entry with `/` in its path, and the path as written among its spellings."""
    path = confined(file.path)
    if path is None:
        message = f"{where} lists {clip(file.path)!r}, which is outside the folder"
        raise UsageError(message, "list paths relative to the folder, without `..`")
    [verbatim] = file.spellings
    # sha256sum copies a name's bytes into the list, whatever encoding they are in.
    from_same_bytes = os.fsdecode(verbatim.encode(encoding, "replace"))
    return replace(file, path=path, spellings=(verbatim, from_same_bytes))


def _without_repeats(files: Iterable[Expected], where: Location) -> list[Expected]:
    by_path: dict[str, Expected] = {}
    for file in files:
        first = by_path.setdefault(file.path, file)
        if first.hex != file.hex:
            message = f"{where} lists {file.path} twice, with different hashes"
            raise UsageError(message, "remove the wrong line")
    return list(by_path.values())


def _parse_list(text: str, where: Location) -> Iterator[Expected]:
    for number, whole_line in enumerate(text.split("\n"), 1):
        line = whole_line.strip(" \t\xa0")
        if _NOT_AN_ENTRY.fullmatch(line):
            continue
        entry = (
            _GNU_LINE.fullmatch(line)
            or _BSD_LINE.fullmatch(line)
            or _POWERSHELL_LINE.fullmatch(line)
        )
        if entry is None:
            message = f"{where}, line {number}: {clip(line, 90)!r} is not a SHA-256 and a path"
            raise UsageError(message, "correct the line, or start it with #; only SHA-256 is read")

        path = entry["path"]
        # GNU puts just two characters after the hash, so any further spaces are the name's own.
        _, _, after_hash = whole_line.partition(entry["hex"])
        verbatim = after_hash[2:]
        if entry["escaped"]:
            path = _unescaped(path)
            verbatim = _unescaped(verbatim)
        yield Expected(path, entry["hex"].lower(), spellings=(verbatim,))


def _unescaped(path: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), path)


def _parse_record(text: str, where: Location) -> Reference:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _not_a_record(where, f"its JSON is not valid ({error})") from None

    version = record.get("record_version", RECORD_VERSION)
    if not isinstance(version, int | float):
        raise _not_a_record(where, "its `record_version` is not a number")
    if version != RECORD_VERSION:
        message = f"{where} is a record of another version than {RECORD_VERSION}"
        raise UsageError(message, "upgrade ckptscope")
    if record.get("failures"):
        raise UsageError(f"{where} is incomplete: some files could not be hashed", "make it anew")
    if not isinstance(record.get("files"), list):
        raise _not_a_record(where, "it has no list of `files`")

    files = [_recorded_file(row, where) for row in record["files"]]
    revision = record.get("revision")
    if not isinstance(revision, str):
        revision = None
    return Reference(files, revision)


def _recorded_file(row: Any, where: Location) -> Expected:
    match row:
        case {"path": str(path), "sha256": str(digest)} if re.fullmatch(_HEX, digest):
            size = row.get("bytes")
            if not isinstance(size, int | None):
                raise _not_a_record(where, f"the `bytes` of {clip(path)} is not an integer")
            return Expected(path, digest.lower(), size, spellings=(path,))
        case {"path": str(path)}:
            raise _not_a_record(where, f"{clip(path)} has no `sha256` of 64 hex digits")
    raise _not_a_record(where, "one of its `files` has no `path`")


def _not_a_record(where: Location, reason: str) -> UsageError:
    message = f"{where} is not a hash record: {reason}"
    return UsageError(message, "make one with `ckptscope hash --json`")
