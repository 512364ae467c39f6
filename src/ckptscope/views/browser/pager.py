"""What a command would print, on a screen that scrolls."""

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
        Binding(key, action, show=False)
        for key, action in (
            ("j", "scroll_down"),
            ("k", "scroll_up"),
            ("g", "scroll_home"),
            ("G", "scroll_end"),
        )
    ]


class Pager(Screen[None]):
    BINDINGS: ClassVar = [Binding("escape,q", "dismiss", "Back")]

    def __init__(self, title: str, results: Sequence[object]) -> None:
        super().__init__()
        self._title, self._results = title, results

    def compose(self) -> ComposeResult:
        from ckptscope.views.results import as_text

        text = "\n\n".join(as_text(result, self.app.size.width - 4) for result in self._results)
        yield Static(self._title, classes="title")
        yield _Scroller(Static(Text("\n".join(text.split("\n")[:_MOST_LINES])), id="page"))
        yield Footer()
