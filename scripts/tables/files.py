"""Writes an entry as JSON that a person can read and a diff can show: one row to a line."""

import gzip
import json

_WIDTH = 160  # a longer list of rows is written one to a line


def write_entry(folder, entry):
    """Write an entry into a library's folder, unless it is there already."""
    path = folder / f"{entry['name']}.json.gz"
    text = entry_text(entry).encode()
    if not (path.exists() and gzip.decompress(path.read_bytes()) == text):
        path.write_bytes(gzip.compress(text, mtime=0))


def entry_text(entry):
    """Return the text of an entry's file."""
    return _text(entry, 0) + "\n"


def _text(value, depth):
    compact = json.dumps(value, separators=(",", ":"), allow_nan=False)
    if len(compact) <= _WIDTH or not _has_lines(value):
        return compact
    indent = "\n" + " " * depth
    if isinstance(value, dict):
        lines = [f"{json.dumps(key)}:{_text(item, depth + 1)}" for key, item in value.items()]
        return "{" + indent + f",{indent}".join(lines) + "}"
    if isinstance(value[0], str):  # a row, which may hold rows
        return "[" + ",".join(_text(item, depth) for item in value) + "]"
    return "[" + indent + f",{indent}".join(_text(item, depth + 1) for item in value) + "]"


def _has_lines(value):
    """Return whether a value holds more than a run of numbers or names."""
    if isinstance(value, dict):
        return any(isinstance(item, dict | list | str) for item in value.values())
    return isinstance(value, list) and any(isinstance(item, dict | list) for item in value)
