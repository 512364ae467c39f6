"""Prints what `edit` changed, file by file."""

import json
from itertools import groupby
from pathlib import PurePath
from typing import Any

from ckptscope.commands.edit.results import Change, Edit
from ckptscope.core.documents import plain
from ckptscope.core.formatting import clip, plural, size_text, some_of
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import Screen, bold, dim

_LONGEST_VALUE = 48
_MOST_CHANGES = 12  # in one file


def print_edit(screen: Screen, edit: Edit) -> None:
    """Print where an edit was written, each change, and what `check` would now say."""
    if edit.files:
        files = some_of(edit.files, 1) if len(edit.files) == 1 else plural(len(edit.files), "file")
        screen.text(bold(f"Wrote {files}, with {plural(len(edit.changes), 'change')}"))
    elif edit.changes:
        screen.text(bold(f"Made {plural(len(edit.changes), 'change')} in {edit.target}"))
    else:
        screen.text(bold(f"Nothing to change in {edit.target}"))

    in_order = sorted(edit.changes, key=lambda change: change.file)
    for file, own in groupby(in_order, key=lambda change: change.file):
        changes = list(own)
        screen.line("  ", PurePath(file).name)
        for change in changes[:_MOST_CHANGES]:
            screen.paragraph("    ", _described(screen, change), 6)
        if len(changes) > _MOST_CHANGES:
            screen.line(dim(f"    {len(changes) - _MOST_CHANGES:,} more; --json lists them all"))
    if edit.verified_bytes:
        size = size_text(edit.verified_bytes)
        screen.text(dim(f"The other {size}, with every tensor, were read back and are the same."))
    print_findings(screen, edit.findings)


def _described(screen: Screen, change: Change) -> str:
    if not change.key:
        return f"renamed to {change.new}" if change.new else "removed"
    old, new = (_value_text(screen.shown(change.key, own)) for own in (change.old, change.new))
    return f"{change.key}: {old} → {new}"


def _value_text(value: Any) -> str:
    if value is None:
        return "not set"
    text = json.dumps(plain(value), ensure_ascii=False)
    if len(text) <= _LONGEST_VALUE:
        return text
    unit = "character" if isinstance(value, str) else "item"
    size = f" ({plural(len(value), unit)})" if isinstance(value, str | list | dict) else ""
    return clip(text, _LONGEST_VALUE // 2) + size
