"""Numbers and lists as people read them."""

import re
from collections.abc import Collection, Iterable, Sequence
from itertools import islice

from ckptscope.core.shapes import Shape

# A path that was made from a URL may have lost one of the two slashes.
_URL = re.compile(
    r"(\b[A-Za-z][A-Za-z0-9+.-]{1,30}://|\bhttps?:/)(?:[^/\s]*@)?([^?#\s]*)"
    r"(?:[?#]\S*?(?=['\"),:]*(?:\s|$)))?"
)


def size_text(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} B"
    for unit in ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"):
        size /= 1024
        if size < 1023.95 or unit == "EiB":
            break
    return f"{size:.1f} {unit}"


def count_text(count: int) -> str:
    for unit, scale in (("T", 10**12), ("B", 10**9), ("M", 10**6), ("K", 10**3)):
        if count >= max(scale - scale // 20_000, 1000):
            return f"{count / scale:.1f}{unit}"
    return str(count)


def shape_text(shape: Shape) -> str:
    return " × ".join(map(str, shape)) or "scalar"


def plural(count: int, noun: str, many: str = "") -> str:
    return f"{count:,} {noun if count == 1 else many or noun + 's'}"


def some_of(items: Collection[str], most: int = 3) -> str:
    shown = ", ".join(clip(item) for item in islice(items, most))
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def clip(text: str, most: int = 200) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def natural_order(text: str) -> list[tuple[str, int]]:
    """A sort key that puts `layer2` before `layer10`."""
    pieces = re.findall(r"([^0-9]*)([0-9]{0,18})", text)
    return [(word, int(number or -1)) for word, number in pieces]


def did_you_mean(wanted: str, names: Iterable[str], noun: str = "names") -> str:
    """A hint that offers the names nearest to one that doesn't exist."""
    import difflib

    known: Sequence[str] = list(dict.fromkeys(names))
    if not known:
        return f"there are no {noun} to choose from"
    pool = known[:5000]  # difflib takes seconds on more
    nearest = [name for name in known if name.endswith("." + wanted)][:3]
    nearest += difflib.get_close_matches(wanted, pool, 3)
    if nearest:
        return f"the nearest {noun}: {some_of(dict.fromkeys(nearest), 6)}"
    return f"these {noun} exist: {some_of(known, 8)}"


def without_secrets(text: str) -> str:
    """The text, with each URL in it stripped of its password, query and fragment."""
    return _URL.sub(r"\1\2", text)
