"""Prints what `edit` changed, file by file."""

import json
import os
from itertools import groupby
from pathlib import PurePath
from typing import Any

from ckptscope.commands.edit.results import Change, Edit
from ckptscope.core.documents import plain
from ckptscope.core.formatting import clip, plural, size_text, some_of
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import Screen, bold, dim

_LONGEST_VALUE = 48
_CONTEXT = 8  # characters that are shown before the place where two long values differ
_MOST_CHANGES = 12  # in one file


def print_edit(screen: Screen, edit: Edit) -> None:
    """Print where an edit was written, each change, and what `check` would now say."""
    if edit.files:
        changed = plural(len(edit.changes), "change")
        screen.text(bold(f"Wrote {_files_text(edit.files)}, with {changed}"))
    elif edit.changes:
        screen.text(bold(f"Made {plural(len(edit.changes), 'change')} in {edit.target}"))
    else:
        screen.text(bold(f"Nothing to change in {edit.target}"))

    in_order = sorted(edit.changes, key=lambda change: change.file)
    for file, own in groupby(in_order, key=lambda change: change.file):
        changes = list(own)
        screen.line("  ", _name_in(edit.target, file))
        for change in changes[:_MOST_CHANGES]:
            screen.paragraph("    ", _described(screen, change), 6)
        if len(changes) > _MOST_CHANGES:
            screen.line(dim(f"    {len(changes) - _MOST_CHANGES:,} more; --json lists them all"))
    if edit.verified_bytes:
        size = size_text(edit.verified_bytes)
        screen.text(dim(f"The other {size}, with every tensor, were read back and are the same."))
    print_findings(screen, edit.findings)


def _files_text(files: list[str]) -> str:
    if len(files) == 1:
        return some_of(files, 1)
    folder = os.path.commonpath(files) or os.curdir
    return f"{plural(len(files), 'file')} in {folder}"


def _name_in(target: str, file: str) -> str:
    """Return a file's path from a folder, since a pipeline has several `config.json` files."""
    path = PurePath(file)
    if path.is_relative_to(target) and path != PurePath(target):
        return path.relative_to(target).as_posix()
    return path.name


def _described(screen: Screen, change: Change) -> str:
    if not change.key:
        return f"renamed to {change.new}" if change.new else "removed"
    old, new = (screen.shown(change.key, own) for own in (change.old, change.new))
    pairs = enumerate(zip(_as_json(old), _as_json(new), strict=False))
    first_difference = next((at for at, (before, after) in pairs if before != after), 0)
    start = max(0, first_difference - _CONTEXT)
    return f"{change.key}: {_value_text(old, start)} → {_value_text(new, start)}"


def _as_json(value: Any) -> str:
    return json.dumps(plain(value, whole=True), ensure_ascii=False)


def _value_text(value: Any, start: int) -> str:
    """Return a value; or of a long one its size, and a little of it from `start` on."""
    if value is None:
        return "not set"
    text = _as_json(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    if start:
        text = "…" + text[start:]
    unit = "character" if isinstance(value, str) else "item"
    size = f" ({plural(len(value), unit)})" if isinstance(value, str | list | dict) else ""
    return clip(text, _LONGEST_VALUE // 2) + size
