"""Prints the result of `meta`: a line for each entry, or one value whole."""

import json
from typing import Any

from ckptscope.commands.meta import Metadata
from ckptscope.core.documents import LONGEST_LIST, plain
from ckptscope.core.formatting import clip
from ckptscope.core.manifest import LongArray
from ckptscope.views.text.screen import Screen, dim, text_of, width_of

_WIDEST_KEY = 44
_LONGEST_VALUE = 200  # in a pipe


def print_metadata(screen: Screen, metadata: Metadata) -> None:
    """Print the value that was asked for, or else every entry."""
    if metadata.key is None:
        _print_entries(screen, metadata)
    else:
        _print_whole_value(screen, screen.shown(metadata.key, metadata.value))


def value_text(value: Any) -> str:
    """Return a value as text, with only the first items of a long list."""
    if type(value) is list and len(value) > LONGEST_LIST:
        value = LongArray(**plain(value))
    if isinstance(value, LongArray):
        first_items = value_text(value.first).removesuffix("]")
        return f"{value.length:,} × {value.type}: {first_items}, …]"
    if isinstance(value, str):
        return value
    return json.dumps(plain(value), ensure_ascii=False)


def _print_entries(screen: Screen, metadata: Metadata) -> None:
    entries = [
        (text_of(key), text_of(value_text(value)))
        for key, value in screen.shown_entries(metadata.entries)
    ]
    if not entries and not metadata.manifest.unreadable:
        screen.line(dim(f"{metadata.manifest.path} has no metadata"))
    longest_key = max((width_of(key) for key, _ in entries), default=0)
    key_width = min(longest_key, _WIDEST_KEY)
    any_clipped = False
    for key, value in entries:
        padding = " " * max(0, key_width - width_of(key))
        lead = f"{key}{padding}  "
        room = _LONGEST_VALUE
        if screen.width:
            room = max(20, screen.width - width_of(lead))
        if len(value) > room:
            any_clipped = True
        screen.line(dim(lead), clip(value, room))
    if any_clipped:
        screen.text(dim("Name a key to print its whole value."))


def _print_whole_value(screen: Screen, value: Any) -> None:
    if not isinstance(value, str):
        value = json.dumps(plain(value, whole=True), indent=2)
    elif screen.width is None:
        screen.stream.write(value)  # a pipe gets a string exactly as it is stored
        return
    for line in value.expandtabs(4).removesuffix("\n").split("\n"):
        screen.line(line)
