"""The view of `meta`."""

import json
from typing import Any

from ckptscope.commands.meta import Metadata
from ckptscope.core.documents import LONGEST_LIST, plain
from ckptscope.core.formatting import clip
from ckptscope.core.manifest import LongArray
from ckptscope.views.text.screen import Screen, dim, text_of, width_of

_WIDEST_KEY = 44
_LONGEST_VALUE = 200


def print_metadata(screen: Screen, metadata: Metadata) -> None:
    if metadata.key is not None:
        _print_bare(screen, screen.shown(metadata.key, metadata.value))
        return
    entries = [
        (text_of(key), text_of(brief(value)))
        for key, value in screen.shown_entries(metadata.entries)
    ]
    if not entries and not metadata.manifest.unreadable:
        screen.line(dim(f"{metadata.manifest.path} has no metadata"))
    widest = min(_WIDEST_KEY, max((width_of(key) for key, _ in entries), default=0))
    shortened = False
    for key, value in entries:
        lead = key + " " * (widest - width_of(key) + 2 if width_of(key) <= widest else 2)
        room = max(20, screen.width - width_of(lead)) if screen.width else _LONGEST_VALUE
        shortened |= len(value) > room
        screen.line(dim(lead), clip(value, room))
    if shortened:
        screen.text(dim("Name a key to print its whole value."))


def brief(value: Any) -> str:
    if type(value) is list and len(value) > LONGEST_LIST:
        value = LongArray(**plain(value))
    if isinstance(value, LongArray):
        return f"{value.length:,} × {value.type}: {brief(value.first)[:-1]}, …]"
    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)


def _print_bare(screen: Screen, value: Any) -> None:
    """A pipe gets a string exactly as it is stored."""
    if isinstance(value, str) and screen.width is None:
        screen.stream.write(value)
        return
    text = value if isinstance(value, str) else json.dumps(plain(value, whole=True), indent=2)
    for line in text.expandtabs(4).removesuffix("\n").split("\n"):
        screen.line(line)
