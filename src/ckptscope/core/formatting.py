"""Formats numbers, shapes and lists of names for messages and tables."""

import re
from collections.abc import Collection, Iterable
from itertools import islice

from ckptscope.core.shapes import Shape

# A path that was made from a URL may have lost one of the two slashes.
_URL = re.compile(
    r"(\b[A-Za-z][A-Za-z0-9+.-]{1,30}://|\bhttps?:/)(?:[^/\s]*@)?([^?#\s]*)"
    r"(?:[?#]\S*?(?=['\"),:]*(?:\s|$)))?"
)
_MOST_COMPARED = 5000  # difflib takes seconds on more names


def size_text(size: float) -> str:
    """Return a number of bytes in binary units, such as `1.5 GiB`."""
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB"):
        size /= 1024
        if size < 1023.95:  # any more would be rounded to 1024.0
            return f"{size:.1f} {unit}"
    return f"{size / 1024:.1f} EiB"


def count_text(count: int) -> str:
    """Return a count as the sizes of models are given, such as `7.2B`."""
    for unit, scale in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        least = scale - scale // 20_000  # the next smaller unit would round this to 1000.0
        if count >= least:
            return f"{count / scale:.1f}{unit}"
    return str(count)


def shape_text(shape: Shape) -> str:
    """Return a shape as `3 × 4`, or as `scalar`."""
    return " × ".join(map(str, shape)) or "scalar"


def plural(count: int, noun: str, many: str = "") -> str:
    """Return a count with its noun, such as `2 tensors`. `many` is an irregular plural."""
    if count != 1:
        noun = many or f"{noun}s"
    return f"{count:,} {noun}"


def some_of(items: Collection[str], most: int = 3) -> str:
    """Return the first few items and a count of the rest, such as `a, b, c and 2 more`."""
    shown = ", ".join(clip(item) for item in islice(items, most))
    if len(items) <= most:
        return shown
    return f"{shown} and {len(items) - most:,} more"


def clip(text: str, most: int = 200) -> str:
    """Return a text, cut with an ellipsis if it has more than `most` characters."""
    if len(text) <= most:
        return text
    return text[: most - 1] + "…"


def natural_order(text: str) -> list[tuple[str, int]]:
    """Return a sort key that puts `layer2` before `layer10`."""
    pieces = re.findall(r"([^0-9]*)([0-9]{0,18})", text)
    return [(word, int(number or -1)) for word, number in pieces]


def did_you_mean(wanted: str, names: Iterable[str], noun: str = "names") -> str:
    """Return a hint that offers the names nearest to one that doesn't exist."""
    import difflib

    known = list(dict.fromkeys(names))
    if not known:
        return f"there are no {noun} to choose from"
    nearest = [name for name in known if name.endswith("." + wanted)][:3]
    nearest += difflib.get_close_matches(wanted, known[:_MOST_COMPARED], 3)
    if nearest:
        return f"the nearest {noun}: {some_of(dict.fromkeys(nearest), 6)}"
    return f"these {noun} exist: {some_of(known, 8)}"


def without_secrets(text: str) -> str:
    """Return a text with each URL in it stripped of its password, query and fragment."""
    return _URL.sub(r"\1\2", text)
