"""Reads a name map from its file: JSON, TOML, a spreadsheet, or two names on each line."""

import csv
import json
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import clip
from ckptscope.sources.location import Location
from ckptscope.sources.session import Session, Target
from ckptscope.sources.text import read_text
from ckptscope.userfiles.renames import STEP_SEPARATOR, Renames

NameMap = Target | Mapping[str, Any]

_Pair = tuple[str, str]  # an old name, and a new one with any steps

_JSON_START = re.compile(r'\s*\{\s*["}]')  # a line of a map may start with `{q,k}`
_QUOTED = r""""[^"]*"|'[^']*'"""
_KEY_AND_STRING = re.compile(rf"({_QUOTED}|(?<![\w.-])[\w.-]+)\s*[:=]\s*({_QUOTED})")

_NAME = r"""("[^"]+"|'[^']+'|[^\s,;"'|]+?)"""
_BETWEEN_NAMES = r"(?:\s*(?:->|=>|→|[=,;|])\s*|:?\s+)"
_COMMENT = r"\s#.*"
_TWO_NAMES = re.compile(rf"{_NAME}{_BETWEEN_NAMES}{_NAME}[\s,;]*(?:{_COMMENT})?")
_TWO_NAMES_WITH_SPACES = re.compile(r"([^\t]+?)\s*(?:\t|->)\s*([^\t]+)")

_OLD_HEADING = re.compile(r"(old|from|source|src)([ _]?name)?", re.IGNORECASE)
_NEW_HEADING = re.compile(r"(new|to|target|dst)([ _]?name)?", re.IGNORECASE)


def read_renames(name_map: NameMap | None, session: Session) -> Renames:
    """Return the rules of a name map, given as a file or a dict. None gives no rules.

    Raises:
        UsageError: The map is empty, or has a line that makes no sense.
    """
    if name_map is None or isinstance(name_map, Mapping):
        return Renames(name_map)

    location = session.locate(name_map)
    text = read_text(location).text
    file_name = location.name.lower()
    if file_name.endswith(".json") or _JSON_START.match(text):
        return _from_document(_parse_json(text, location), text, location)
    if file_name.endswith(".toml"):
        return _from_document(parse_toml(text, location), text, location)
    return _from_lines(text, location)


class EntryLines:
    """Finds the line of an entry in JSON or TOML text, which their parsers don't report."""

    def __init__(self, text: str) -> None:
        self._keys_by_value: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for number, line in enumerate(text.split("\n"), 1):
            if line.lstrip().startswith("#"):
                continue
            for key, value in _KEY_AND_STRING.findall(line):
                self._keys_by_value[_unquoted(value)].append((_unquoted(key), number))

    def line_of(self, path: str, value: str) -> int | None:
        """Return the line of the entry at a dotted path; None unless just one can be meant."""
        entries = self._keys_by_value.get(value, ())
        lines = {number for key, number in entries if path == key or path.endswith(f".{key}")}
        if len(lines) != 1:
            return None
        return lines.pop()


def _unquoted(text: str) -> str:
    if text.startswith('"'):
        return text[1:-1].replace("\\\\", "\\")
    return text.strip("'")


def parse_toml(text: str, where: object) -> dict[str, Any]:
    """Return the table that some TOML text holds, or raise UsageError."""
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}", "correct that line") from None


def _parse_json(text: str, where: Location) -> Any:
    try:
        return json.loads(text, object_pairs_hook=partial(_without_conflicts, where=where))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not valid JSON: {error}", "correct that line") from None


def _from_document(document: Any, text: str, where: Location) -> Renames:
    """Return the rules in parsed JSON or TOML, which are bare or under `names`."""
    table = document
    if isinstance(document, dict) and isinstance(document.get("names"), dict):
        table = document["names"]
    if not isinstance(table, dict) or not table:
        raise _no_renames(where)
    return Renames(table, where, EntryLines(text).line_of)


def _from_lines(text: str, where: Location) -> Renames:
    pairs_by_line = dict(_numbered_pairs(text, where))
    if not pairs_by_line:
        raise _no_renames(where)
    table = _without_conflicts(pairs_by_line.values(), where)
    lines_by_pair = {pair: number for number, pair in pairs_by_line.items()}
    return Renames(table, where, lambda old, new: lines_by_pair[old, new])


def _no_renames(where: Location) -> UsageError:
    return UsageError(f"{where} holds no renames", "map each old name to a new one")


def _without_conflicts(pairs: Iterable[tuple[str, Any]], where: Location) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for old, new in pairs:
        if table.setdefault(old, new) != new:
            raise UsageError(f"{where} gives {old} two new names", "remove one of them")
    return table


def _numbered_pairs(text: str, where: Location) -> Iterator[tuple[int, _Pair]]:
    """Yield the number and the pair of each line that is not blank, a comment or the headings."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if _has_names(line)]
    if not lines:
        return

    parse = _parse_line
    _, first_line = lines[0]
    if columns := _find_columns(first_line):
        parse = columns.parse_row
        del lines[0]

    for number, line in lines:
        pair = parse(line)
        if pair is None:
            message = f"{where}, line {number}: {clip(line, 60)!r} is not an old and a new name"
            raise UsageError(message, "write `old -> new`, or start the line with #")
        yield number, pair


def _has_names(line: str) -> bool:
    """Return False for a comment, an empty row, and the `sep=;` that tells Excel the delimiter."""
    is_blank = not line.strip(',; \t"\xa0')
    return not is_blank and not line.lstrip().startswith(("#", "sep="))


def _parse_line(line: str) -> _Pair | None:
    line = line.strip()
    # A bar may also stand between the two names, so the steps start at the first or the second.
    for bar in islice(STEP_SEPARATOR.finditer(line), 2):
        names = line[: bar.start()]
        if " #" in names:  # the bar is part of a comment
            break
        if pair := _parse_two_names(names):
            old, new = pair
            steps = re.sub(_COMMENT, "", line[bar.start() :]).rstrip(",; \t")
            return old, new + steps
    return _parse_two_names(line)


def _parse_two_names(text: str) -> _Pair | None:
    match = _TWO_NAMES.fullmatch(text) or _TWO_NAMES_WITH_SPACES.fullmatch(text)
    if match is None:
        return None
    return match[1].strip("\"' "), match[2].strip("\"' ")


@dataclass(frozen=True)
class _Columns:
    """How a spreadsheet's rows are split, which cells hold the names, and how many it has."""

    delimiter: str
    old: int
    new: int
    count: int

    def parse_row(self, line: str) -> _Pair | None:
        cells = dict(enumerate(_split_row(line, self.delimiter)))
        old = cells.get(self.old)
        new = cells.get(self.new)
        if not old or not new:
            return None
        has_spilled = any(cell for column, cell in cells.items() if column >= self.count)
        if has_spilled and STEP_SEPARATOR.search(new):  # as an unquoted `reshape -1,64` does
            return None
        return old, new


def _find_columns(line: str) -> _Columns | None:
    """Return the columns that a line names, if it is a spreadsheet's row of headings."""
    for delimiter in ",;\t|":
        headings = list(enumerate(_split_row(line, delimiter)))
        old = [column for column, heading in headings if _OLD_HEADING.fullmatch(heading)]
        new = [column for column, heading in headings if _NEW_HEADING.fullmatch(heading)]
        if len(old) == len(new) == 1:
            return _Columns(delimiter, old[0], new[0], len(headings))
    return None


def _split_row(line: str, delimiter: str) -> list[str]:
    try:
        [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error:
        return [line]
    return [cell.strip() for cell in cells]
