"""Name maps: a user's own renames, as JSON, TOML, or two names on each line."""

import csv
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.model.errors import UsageError
from ckptscope.model.words import clip
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.presets import parse_toml
from ckptscope.userfiles.text import read_text

NameMap = Target | Mapping[str, Any]

_MOST_WILDCARDS = 5  # each multiplies the ways that a name can fail to match
_WILDCARD = re.compile(r"(\*|\{i\})")
_NAME = r"""("[^"]+"|'[^']+'|[^\s,;"'|]+?)"""
_PAIR = re.compile(rf"{_NAME}(?:\s*(?:->|=>|→|[=,;|])\s*|:?\s+){_NAME}[\s,;]*(?:\s#.*)?")
_SPACED_PAIR = re.compile(r"([^\t]+?)\s*(?:\t|->)\s*([^\t]+)")
_TITLES = (
    re.compile(r"(old|from|source|src)([ _]?name)?", re.I),
    re.compile(r"(new|to|target|dst)([ _]?name)?", re.I),
)


class Renames:
    """`*` stands for any text and `{i}` for a number, and the new name takes them in order."""

    def __init__(
        self, table: Mapping[str, Any] | None = None, where: object = "the name map"
    ) -> None:
        self._exact: dict[str, str] = {}
        self._patterns: list[tuple[str, re.Pattern[str], str]] = []
        self._used: set[str] = set()
        for old, new in _flattened(table or {}, where):
            self._add(old, new, where)

    def apply(self, name: str, graph: str = "") -> str | None:
        """A table named after a graph applies to that graph's tensors."""
        for spelling in (f"{graph}.{name}", name) if graph else (name,):
            if spelling in self._exact:
                self._used.add(spelling)
                return self._exact[spelling]
        for old, pattern, new in self._patterns:
            if found := pattern.fullmatch(name) or (graph and pattern.fullmatch(f"{graph}.{name}")):
                self._used.add(old)
                pieces = _WILDCARD.split(new)
                pieces[1::2] = found.groups()[: len(pieces) // 2]
                return "".join(pieces)
        return None

    @property
    def unused(self) -> list[str]:
        rules = [*self._exact, *(old for old, _, _ in self._patterns)]
        return [old for old in rules if old not in self._used]

    def _add(self, old: str, new: str, where: object) -> None:
        pieces = _WILDCARD.split(old)
        if len(_WILDCARD.split(new)) > len(pieces):
            raise UsageError(
                f"{where}: {new} has more wildcards than {old}", "give both the same ones"
            )
        if len(pieces) // 2 > _MOST_WILDCARDS:
            raise UsageError(
                f"{where}: {clip(old)} has too many wildcards", f"use at most {_MOST_WILDCARDS}"
            )
        if len(pieces) == 1:
            self._exact[old] = new
        else:
            parts = [
                {"*": "(.*)", "{i}": r"(\d+)"}.get(piece) or re.escape(piece) for piece in pieces
            ]
            self._patterns.append((old, re.compile("".join(parts)), new))


def read_renames(name_map: NameMap | None, session: Session) -> Renames:
    if name_map is None or isinstance(name_map, Mapping):
        return Renames(name_map)
    location = session.locate(name_map)
    text = read_text(location)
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
        table = _without_conflicts(list(_pairs(text, location)), location)
    if isinstance(table, dict) and isinstance(table.get("names"), dict):
        table = table["names"]
    if not isinstance(table, dict) or not table:
        raise UsageError(f"{location} holds no renames", "map each old name to a new one")
    return Renames(table, location)


def _without_conflicts(pairs: list[tuple[str, Any]], where: object) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for old, new in pairs:
        if table.setdefault(old, new) != new:
            raise UsageError(f"{where} gives {old} two new names", "remove one of them")
    return table


def _pairs(text: str, where: object) -> Iterator[tuple[str, str]]:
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
        yield pair


def _from_line(line: str) -> tuple[str, str] | None:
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


def _flattened(
    table: Mapping[str, Any], where: object, prefix: str = ""
) -> Iterator[tuple[str, str]]:
    for old, new in table.items():
        if isinstance(new, Mapping):
            yield from _flattened(new, where, f"{prefix}{old}.")
        elif isinstance(new, str) and new.strip():
            yield prefix + old, new
        else:
            raise UsageError(
                f"{where}: the new name of {prefix}{old} is {new!r}", "make it a name in quotes"
            )
