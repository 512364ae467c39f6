"""Finds the line of an entry in a JSON or TOML file, which their parsers don't tell."""

import re
from collections import defaultdict

_QUOTED = r""""[^"]*"|'[^']*'"""
_ENTRY = re.compile(rf"({_QUOTED}|(?<![\w.-])[\w.-]+)\s*[:=]\s*({_QUOTED})")


class EntryLines:
    """The lines on which a key is given a string."""

    def __init__(self, text: str) -> None:
        self._keys_by_value: dict[str, list[tuple[str, int]]] = defaultdict(list)
        for number, line in enumerate(text.split("\n"), 1):
            if line.lstrip().startswith("#"):
                continue
            for key, value in _ENTRY.findall(line):
                self._keys_by_value[_unquoted(value)].append((_unquoted(key), number))

    def line_of(self, path: str, value: str) -> int | None:
        """Return the line of the entry at a dotted path; None unless just one can be meant."""
        entries = self._keys_by_value.get(value, ())
        lines = {number for key, number in entries if path == key or path.endswith(f".{key}")}
        return lines.pop() if len(lines) == 1 else None


def _unquoted(text: str) -> str:
    if text.startswith('"'):
        return text[1:-1].replace("\\\\", "\\")
    return text.strip("'")
