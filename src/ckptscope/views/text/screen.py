"""Writes lines of text. Whatever comes from a file stays text: nothing in it is interpreted."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TextIO

_ASCII = str.maketrans(
    dict(zip("×·…−│├└─█▉▊▋▌▍▎▏▁▂▃▄▅▆▇░▒▓→", "x-~-||`-#####   _.:-=+*.+*>", strict=True))
)


class Styled(NamedTuple):
    text: str
    style: str  # in rich's words, such as "bold red"


Span = str | Styled
Facts = list[tuple[str, Span]]  # labels and their values


def dim(text: str) -> Styled:
    return Styled(text, "dim")


def bold(text: str) -> Styled:
    return Styled(text, "bold")


def restyled(span: Span, text: str) -> Span:
    """Other text in the same style."""
    return span._replace(text=text) if isinstance(span, Styled) else text


def text_of(span: Span) -> str:
    """With control and formatting characters spelled out, so that they have no effect."""
    text = span.text if isinstance(span, Styled) else span
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width_of(text: str) -> int:
    if text.isascii() or max(text.translate(_ASCII)) < "\u0300":  # importing rich takes a while
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


class Screen:
    """A terminal, or a pipe: there `width` is None, and nothing is wrapped or cut."""

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        is_terminal = stream.isatty()
        self.width = shutil.get_terminal_size().columns if is_terminal else None
        capable = is_terminal and os.environ.get("TERM") != "dumb"
        is_forced = bool(os.environ.get("FORCE_COLOR")) and stream in (sys.stdout, sys.stderr)
        self._colour = not os.environ.get("NO_COLOR") and (capable or is_forced)
        self._unicode = "utf" in (stream.encoding or "utf").lower()

    def line(self, *spans: Span) -> None:
        if self._colour:
            text = "".join(map(_coloured, spans))
        else:
            text = "".join(map(text_of, spans)).rstrip()
        self.stream.write((text if self._unicode else text.translate(_ASCII)) + "\n")

    def paragraph(self, lead: Span, body: Span, indent: int | None = None) -> None:
        """`body` after `lead`, wrapped at spaces. Later lines hang under it, or at `indent`."""
        used = width_of(text_of(lead))
        indent = used if indent is None else indent
        words: list[str] = []
        for word in text_of(body).split(" "):
            if words and self.width and used + width_of(word) > self.width:
                self.line(lead, restyled(body, " ".join(words)))
                lead, used, words = " " * indent, indent, []
            words.append(word)
            used += width_of(word) + 1
        self.line(lead, restyled(body, " ".join(words)))

    def text(self, body: Span) -> None:
        self.paragraph("", body, 2)

    def facts(self, facts: Facts, indent: str = "") -> None:
        """Labels, and their values in a column."""
        widest = max((len(label) for label, _ in facts), default=0)
        for label, value in facts:
            self.paragraph(dim(f"{indent}{label:<{widest}}  "), value)

    def takes_table(
        self, titles: Sequence[str], right: Sequence[bool], rows: Iterable[Sequence[Span]]
    ) -> bool:
        """False where a table must be laid out as lines, as here."""
        return False

    def shown(self, key: str, value: Any) -> Any:
        """Return a setting's value as it may be shown here. A terminal shows it as it is."""
        return value

    def shown_entries(self, entries: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
        """Return keys and their values as they may be shown here."""
        return entries

    def verbatim(self) -> AbstractContextManager[None]:
        """For lines whose spaces matter, which in a terminal they always do."""
        return nullcontext()

    def fit(self, text: str, room: int, rivals: Iterable[str] = ()) -> str:
        """Shortens a name or a path for a terminal, keeping it apart from its `rivals`."""
        text, room = text_of(text), max(room, 12)
        if self.width is None or width_of(text) <= room:
            return text
        from ckptscope.views.text.shortening import shortened

        return shortened(text, lambda short: width_of(short) <= room, rivals)


def _coloured(span: Span) -> str:
    if not isinstance(span, Styled) or not span.style or not span.text:
        return text_of(span)
    start, _, end = _escapes(span.style)
    return start + text_of(span) + end


@cache
def _escapes(style: str) -> tuple[str, str, str]:
    from rich.color import ColorSystem
    from rich.style import Style

    return Style.parse(style).render("|", color_system=ColorSystem.STANDARD).partition("|")
