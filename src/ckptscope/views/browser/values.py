"""A tensor's values as a grid to move through. Only what is on the screen is read."""

from functools import partial
from itertools import chain, product
from typing import TYPE_CHECKING, Any, ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Footer, Static

from ckptscope.commands.browse import Explorer
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.formatting import clip, shape_text
from ckptscope.core.shapes import row_major
from ckptscope.core.tensors import Tensor
from ckptscope.views.browser.background import Background
from ckptscope.views.browser.pictures import HeatMap
from ckptscope.views.text.screen import text_of

if TYPE_CHECKING:
    from ckptscope.scan.tiles import Tiles

_CELL, _MARGIN = 12, 7
_MOVES = {"up,k": (-1, 0), "down,j": (1, 0), "left,h": (0, -1), "right,l": (0, 1)}


class ValueGrid(Widget, can_focus=True):
    BINDINGS: ClassVar = [
        *(
            Binding(keys, f"move({rows}, {columns})", show=False)
            for keys, (rows, columns) in _MOVES.items()
        ),
        Binding("pageup,ctrl+u", "page(-1, 0)", show=False),
        Binding("pagedown,ctrl+d", "page(1, 0)", "Page"),
        Binding("b", "page(0, -1)", "Page left"),
        Binding("w", "page(0, 1)", "Page right"),
        Binding("home,g", "jump(0)", "First", key_display="g"),
        Binding("end,G", "jump(1)", "Last", key_display="G"),
    ]

    def __init__(self, explorer: Explorer, tensor: Tensor, background: Background) -> None:
        super().__init__()
        self._explorer, self._tensor, self._background = explorer, tensor, background
        self._full_shape, self._shape = (
            explorer.decoded(tensor).value_shape,
            explorer.matrix(tensor).value_shape,
        )
        self.cursor = self._corner = (0, 0)
        self.numbers: dict[tuple[int, int], Any] = {}
        self._problem = ""

    @property
    def _room(self) -> tuple[int, int]:
        return max(1, self.size.height - 2), max(1, (self.size.width - _MARGIN) // _CELL)

    @property
    def _visible(self) -> list[range]:
        return [
            range(start, min(start + room, size))
            for start, room, size in zip(self._corner, self._room, self._shape, strict=True)
        ]

    def action_move(self, rows: int, columns: int) -> None:
        row, column = (
            max(0, min(size - 1, at + by))
            for at, by, size in zip(self.cursor, (rows, columns), self._shape, strict=True)
        )
        self.cursor = row, column
        top, left = (
            max(min(start, at), at - room + 1)
            for start, at, room in zip(self._corner, self.cursor, self._room, strict=True)
        )
        self._corner = top, left
        self.refresh()
        if any((row, column) not in self.numbers for row, column in product(*self._visible)):
            down, across = self._visible
            self._background.start(
                "reading",
                lambda _: self._explorer.excerpt(self._tensor, down, across).tolist(),
                partial(self._receive, down, across),
            )

    def action_page(self, rows: int, columns: int) -> None:
        self.action_move(rows * self._room[0], columns * self._room[1])

    def action_jump(self, to_end: int) -> None:
        self.action_move(*(size if to_end else -size for size in self._shape))

    def on_resize(self) -> None:
        self.action_move(0, 0)

    def on_click(self, event: events.Click) -> None:
        row, column = self._corner[0] + event.y - 1, self._corner[1] + (event.x - _MARGIN) // _CELL
        self.action_move(row - self.cursor[0], column - self.cursor[1])

    def on_mouse_scroll_down(self) -> None:
        self.action_move(3, 0)

    def on_mouse_scroll_up(self) -> None:
        self.action_move(-3, 0)

    def _receive(
        self, rows: range, columns: range, found: list[list[Any]] | CkptscopeError
    ) -> None:
        if isinstance(found, CkptscopeError):
            self._problem = found.message
        else:
            self.numbers = dict(
                zip(product(rows, columns), chain.from_iterable(found), strict=True)
            )
        self.refresh()

    def render(self) -> Text:
        if self._problem or 0 in self._shape:
            return Text(text_of(self._problem or "It has no values."))
        rows, columns = self._visible
        text = Text(" " * _MARGIN, no_wrap=True, overflow="crop").append(
            "".join(f"{column:>{_CELL}}" for column in columns), "dim"
        )
        for row in rows:
            text.append(f"\n{row:>{_MARGIN}}", "dim")
            for column in columns:
                value = self.numbers.get((row, column), "…")
                shown = clip(
                    text_of(f"{value:.4g}" if isinstance(value, float | complex) else str(value)),
                    _CELL - 1,
                )
                text.append(" " * (_CELL - len(shown))).append(
                    shown,
                    "reverse"
                    if (row, column) == self.cursor
                    else "#7aa2f7"
                    if shown.startswith("-")
                    else "",
                )
        return text.append(
            f"\n{self._index()} = {text_of(str(self.numbers.get(self.cursor, '…')))}", "bold"
        )

    def _index(self) -> list[int]:
        flat = self.cursor[0] * self._shape[1] + self.cursor[1]
        return [
            flat // stride % size
            for stride, size in zip(row_major(self._full_shape), self._full_shape, strict=True)
        ]


class ValuesScreen(Screen[None]):
    BINDINGS: ClassVar = [Binding("escape,q", "dismiss", "Back")]

    def __init__(self, explorer: Explorer, tensor: Tensor, background: Background) -> None:
        super().__init__()
        self._title = (
            f"{tensor.label} · {tensor.dtype} · {shape_text(explorer.decoded(tensor).value_shape)}"
        )
        self._grid, self._heat_map = ValueGrid(explorer, tensor, background), HeatMap()
        self.show(None)

    def compose(self) -> ComposeResult:
        yield Static(Text(text_of(self._title)), classes="title")
        yield self._heat_map
        yield self._grid
        yield Footer()

    def show(self, tiles: "Tiles | None") -> None:
        self._heat_map.display = tiles is not None
        self._heat_map.show(tiles)
