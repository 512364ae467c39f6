"""Shows what a command would print, on a screen of the browser that scrolls."""

from collections.abc import Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Footer, Static

_MOST_LINES = 2000


class _Scroller(VerticalScroll):
    BINDINGS: ClassVar = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
    ]


class Pager(Screen[None]):
    """A screen with a title, and the text of some commands' results."""

    BINDINGS: ClassVar = [Binding("escape,q", "dismiss", "Back")]

    def __init__(self, title: str, results: Sequence[object]) -> None:
        super().__init__()
        self._title = title
        self._results = results

    def compose(self) -> ComposeResult:
        """Yield the title, the text and the keys."""
        from ckptscope.views.results import as_text

        width = self.app.size.width - 4
        text = "\n\n".join(as_text(result, width) for result in self._results)
        lines = text.split("\n")[:_MOST_LINES]
        yield Static(self._title, classes="title")
        yield _Scroller(Static(Text("\n".join(lines)), id="page"))
        yield Footer()
