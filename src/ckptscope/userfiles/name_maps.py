"""Name maps: a user's own renames, as JSON, TOML, or two names on each line."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.sources.session import Session, Target
from ckptscope.sources.text import read_text
from ckptscope.userfiles.entry_lines import EntryLines
from ckptscope.userfiles.presets import parse_toml
from ckptscope.userfiles.renames import STEP_SEPARATOR, Renames

NameMap = Target | Mapping[str, Any]

_NAME = r"""("[^"]+"|'[^']+'|[^\s,;"'|]+?)"""
_PAIR = re.compile(rf"{_NAME}(?:\s*(?:->|=>|→|[=,;|])\s*|:?\s+){_NAME}[\s,;]*(?:\s#.*)?")
_SPACED_PAIR = re.compile(r"([^\t]+?)\s*(?:\t|->)\s*([^\t]+)")
_TITLES = (
    re.compile(r"(old|from|source|src)([ _]?name)?", re.I),
    re.compile(r"(new|to|target|dst)([ _]?name)?", re.I),
)


def read_renames(name_map: NameMap | None, session: Session) -> Renames:
    if name_map is None or isinstance(name_map, Mapping):
        return Renames(name_map)
    location = session.locate(name_map)
    text = read_text(location).text
    lines: dict[str, int] = {}
    if location.name.lower().endswith(".json") or re.match(r'\s*\{\s*["}]', text):
        try:
            table = json.loads(
                text, object_pairs_hook=lambda pairs: _without_conflicts(pairs, location)
            )
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"{location} is not valid JSON: {error}", "correct that line"
            ) from None
    elif location.name.lower().endswith(".toml"):
        table = parse_toml(text, location)
    else:
        numbered = list(_pairs(text, location))
        table = _without_conflicts([pair for _, pair in numbered], location)
        lines = {old: number for number, (old, _) in numbered}
    if isinstance(table, dict) and isinstance(table.get("names"), dict):
        table = table["names"]
    if not isinstance(table, dict) or not table:
        raise UsageError(f"{location} holds no renames", "map each old name to a new one")
    if lines:
        return Renames(table, location, lambda old, new: lines[old])
    return Renames(table, location, EntryLines(text).line_of)


def _without_conflicts(pairs: list[tuple[str, Any]], where: object) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for old, new in pairs:
        if table.setdefault(old, new) != new:
            raise UsageError(f"{where} gives {old} two new names", "remove one of them")
    return table


def _pairs(text: str, where: object) -> Iterator[tuple[int, tuple[str, str]]]:
    """Each line's number, its old name, and its new name with any steps."""
    lines = [
        (number, line)
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip(',; \t"\xa0') and not line.lstrip().startswith(("#", "sep="))
    ]
    table = _table_layout(lines[0][1]) if lines else None
    for number, line in lines[1:] if table else lines:
        pair = _from_row(line, *table) if table else _from_line(line.strip())
        if pair is None:
            message = f"{where}, line {number}: {clip(line, 60)!r} is not an old and a new name"
            raise UsageError(message, "write `old -> new`, or start the line with #")
        yield number, pair


def _from_line(line: str) -> tuple[str, str] | None:
    """A bar may also part the two names, so steps start at the first bar after a whole pair."""
    for bar in islice(STEP_SEPARATOR.finditer(line), 2):
        if " #" not in line[: bar.start()] and (pair := _two_names(line[: bar.start()])):
            return pair[0], pair[1] + re.sub(r"\s#.*", "", line[bar.start() :]).rstrip(",; \t")
    return _two_names(line)


def _two_names(line: str) -> tuple[str, str] | None:
    found = _PAIR.fullmatch(line) or _SPACED_PAIR.fullmatch(line)
    return found and (found[1].strip("\"' "), found[2].strip("\"' "))


def _table_layout(heading: str) -> tuple[str, int, int] | None:
    """The delimiter and the two columns, if the line is a spreadsheet's heading."""
    for delimiter in ",;\t|":
        titles = _cells(heading, delimiter)
        old, new = (
            [at for at, title in enumerate(titles) if word.fullmatch(title)] for word in _TITLES
        )
        if len(old) == len(new) == 1:
            return delimiter, old[0], new[0]
    return None


def _from_row(line: str, delimiter: str, old: int, new: int) -> tuple[str, str] | None:
    cells = _cells(line, delimiter) + [""] * max(old, new)
    return (cells[old], cells[new]) if cells[old] and cells[new] else None


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [
            cell.strip()
            for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
    except csv.Error:
        return [line]
