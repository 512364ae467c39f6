"""Shortens names and paths by leaving out the parts that say least."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

from ckptscope.layouts.names import loader_name

_PART = re.compile(r"[^/\\]*[/\\]|[^/\\]+")
_LEVEL = re.compile(r"(?:\{[^}]*\}|[^.])*\.|.+")
_BOILERPLATE = re.compile(r"(snapshots|\.cache|huggingface|hub|[0-9a-f]{32,})?[/\\]")
_GAP = "…"


def shortened(text: str, fits: Callable[[str], bool], rivals: Iterable[str] = ()) -> str:
    """Commit hashes and cache folders go first, then what all rivals share, then outer levels."""
    split = (_PART if re.search(r"[/\\]", text) else _LEVEL).findall
    parts = split(text.replace("/models--", "/"))
    others = [split(rival) for rival in rivals if rival != text]
    shared = Counter(part for other in others for part in set(other))
    is_path = split == _PART.findall

    def worth(at: int) -> tuple[bool, bool, int, int]:
        part = parts[at]
        is_telling = bool(others) and any(_is_twin(parts, other, at) for other in others)
        # A path says more towards its end, and a name says least in its middle.
        order = at if is_path or shared[part] == len(others) > 0 else abs(2 * at - len(parts))
        return not _BOILERPLATE.fullmatch(part), is_telling, shared[part] < len(others), order

    kept = list(parts)
    order = sorted(range(len(parts) - 1), key=worth)
    if (
        is_path
        and order
        and loader_name(parts[-1])
        and not fits(f"{_GAP}/{parts[order[-1]]}{_GAP}/{parts[-1]}")
    ):
        order[-1] = len(parts) - 1  # every model's file has this name, and its folder says which
    for at in order:
        if fits(_joined(kept)):
            break
        kept[at] = _GAP + parts[at][-1] * (is_path and at < len(parts) - 1)
    short = _joined(kept)
    while not fits(short) and len(short) > 2:  # one long word: keep both of its ends
        plain = short.replace(_GAP, "")
        short = plain[: (len(short) - 1) // 2] + _GAP + plain[len(plain) - (len(short) - 2) // 2 :]
    return short


def _is_twin(parts: list[str], other: list[str], at: int) -> bool:
    """Whether only this part tells the two apart."""
    return (
        len(other) == len(parts) and other[:at] == parts[:at] and other[at + 1 :] == parts[at + 1 :]
    )


def _joined(parts: list[str]) -> str:
    return re.sub(rf"(?:{_GAP}[/\\]?)+({_GAP})", r"\1", "".join(parts))
