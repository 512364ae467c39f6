"""Writes lines of styled text to a terminal or a pipe.

Whatever comes from a file stays text: nothing in it is interpreted.
"""

import io
import os
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TextIO

from ckptscope.core.findings import Finding

# A stand-in for each symbol that the views draw, for a stream that is not in UTF-8.
_TO_ASCII = str.maketrans("×·…−│├└─█▉▊▋▌▍▎▏▁▂▃▄▅▆▇░▒▓→", "x-~-||`-#####   _.:-=+*.+*>")
_FIRST_COMBINING_MARK = "\u0300"  # every character before it is one cell wide
_AFTER_A_PHRASE = re.compile("(?<= ·) ")
LEAST_NAME_WIDTH = 12
PIPE_WIDTH = 1000  # for a view that needs some width where there is no terminal


class Styled(NamedTuple):
    """A text with a style, which is in rich's words, such as `bold red`."""

    text: str
    style: str


Span = str | Styled
Fact = tuple[str, Span]  # a label and its value
Facts = list[Fact]


def dim(text: str) -> Styled:
    """Return the text in a faint style."""
    return Styled(text, "dim")


def bold(text: str) -> Styled:
    """Return the text in bold."""
    return Styled(text, "bold")


def style_of(span: Span) -> str:
    """Return a span's style, which is empty for plain text."""
    if isinstance(span, Styled):
        return span.style
    return ""


def restyled(span: Span, text: str) -> Span:
    """Return another text in the style of a span."""
    if isinstance(span, Styled):
        return Styled(text, span.style)
    return text


def text_of(span: Span) -> str:
    """Return a span's text, with control characters spelled out so that they have no effect."""
    text = span.text if isinstance(span, Styled) else span
    if text.isprintable():
        return text
    return "".join(map(_printable, text))


def width_of(text: str) -> int:
    """Return how many cells of a terminal a text takes."""
    if text.isascii() or max(text.translate(_TO_ASCII)) < _FIRST_COMBINING_MARK:
        return len(text)
    from rich.cells import cell_len  # slow to import

    return cell_len(text)


class Screen:
    """A terminal or a pipe, on which a view prints.

    Attributes:
        stream: Where the text goes.
        width: The terminal's columns. It is None for a pipe, where nothing is wrapped or cut.
    """

    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.width: int | None = None
        if stream.isatty():
            import shutil  # which brings three compressors with it

            self.width = shutil.get_terminal_size().columns
        self._has_colour = _wants_colour(stream)
        self._has_unicode = "utf" in (stream.encoding or "utf").lower()

    def line(self, *spans: Span) -> None:
        """Print these spans as one line, however long it is."""
        if self._has_colour:
            text = "".join(map(_coloured, spans))
        else:
            text = "".join(map(text_of, spans)).rstrip()
        if not self._has_unicode:
            text = text.translate(_TO_ASCII)
        self.stream.write(text + "\n")

    def paragraph(self, lead: Span, body: Span, indent: int | None = None) -> None:
        """Print `body` after `lead`, wrapped at spaces, and by preference after a ` · `.

        Later lines start under the body's first word, or else at `indent`.
        """
        column = width_of(text_of(lead))
        if indent is None:
            indent = column
        words: list[str] = []
        for word in self._unbroken_parts(text_of(body), max(column, indent)):
            if words and self.width and column + width_of(word) > self.width:
                self.line(lead, restyled(body, " ".join(words)))
                lead = " " * indent
                column = indent
                words = []
            words.append(word)
            column += width_of(word) + 1
        self.line(lead, restyled(body, " ".join(words)))

    def _unbroken_parts(self, text: str, indent: int) -> Iterator[str]:
        """Yield each phrase with the dot that follows it, or its words if it can't fit a line."""
        for phrase in _AFTER_A_PHRASE.split(text):
            if self.width and indent + width_of(phrase) > self.width:
                yield from phrase.split(" ")
            else:
                yield phrase

    def text(self, body: Span) -> None:
        """Print a sentence, wrapped at spaces."""
        self.paragraph("", body, 2)

    def facts(self, facts: Facts, indent: str = "") -> None:
        """Print labels, with their values in a column."""
        widest = max((len(label) for label, _ in facts), default=0)
        for label, value in facts:
            self.paragraph(dim(f"{indent}{label:<{widest}}  "), value)

    def shown(self, key: str, value: Any) -> Any:
        """Return a setting's value as it may be shown here. A terminal shows it as it is."""
        return value

    def shown_entries(self, entries: Sequence[tuple[str, Any]]) -> Sequence[tuple[str, Any]]:
        """Return keys and their values as they may be shown here."""
        return entries

    def start_finding(self, finding: Finding) -> None:
        """Say that the next line is a finding's, for a page that links it to its tensors."""

    def verbatim(self) -> AbstractContextManager[None]:
        """Return a context for lines whose spaces matter, which in a terminal they always do."""
        return nullcontext()

    def fit(self, text: str, room: int, others: Iterable[str] = ()) -> str:
        """Shorten a name or a path to `room` cells of a terminal, keeping it unlike `others`."""
        text = text_of(text)
        room = max(room, LEAST_NAME_WIDTH)
        if self.width is None or width_of(text) <= room:
            return text
        from ckptscope.views.text.shortening import shortened

        return shortened(text, lambda short: width_of(short) <= room, others)


class RecordingScreen(Screen, ABC):
    """A screen that keeps tables and heat maps whole, for another notation to lay out."""

    def __init__(self) -> None:
        super().__init__(io.StringIO())

    @abstractmethod
    def add_table(
        self, titles: Sequence[str], right_aligned: Sequence[bool], rows: Iterable[Sequence[Span]]
    ) -> None:
        """Record a table. A row of one cell is a remark."""

    @abstractmethod
    def add_grid(
        self, title: str, labels: Sequence[str], rows: Mapping[str, Sequence[Span]], legend: str
    ) -> None:
        """Record a heat map, which has a label for each column and a shade for each cell."""


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return character.encode("unicode_escape").decode()


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR") and stream in (sys.stdout, sys.stderr):
        return True
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def _coloured(span: Span) -> str:
    text = text_of(span)
    style = style_of(span)
    if not style or not text:
        return text
    start, end = _ansi_codes(style)
    return start + text + end


@cache
def _ansi_codes(style: str) -> tuple[str, str]:
    """Return the escape sequences that start and end a style."""
    from rich.color import ColorSystem
    from rich.style import Style

    sample = Style.parse(style).render("|", color_system=ColorSystem.STANDARD)
    start, _, end = sample.partition("|")
    return start, end
