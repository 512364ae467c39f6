"""Shows a tensor's values as a grid to move through. Only what is on the screen is read."""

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
from ckptscope.views.browser.pictures import BLUE, HeatMap
from ckptscope.views.text.screen import text_of

if TYPE_CHECKING:
    from ckptscope.scan.tiles import Tiles

_CELL_WIDTH = 12
_MARGIN = 7  # for the rows' numbers
_ROWS_PER_SCROLL = 3
_NOT_YET_READ = "…"


class _Axis:
    """The cursor's place along the rows or the columns, and the window that follows it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.room = 1  # how many fit on the screen
        self.cursor = 0
        self.first_visible = 0

    @property
    def visible(self) -> range:
        return range(self.first_visible, min(self.first_visible + self.room, self.size))

    def move(self, steps: int) -> None:
        self.cursor = max(0, min(self.cursor + steps, self.size - 1))
        self.first_visible = min(self.first_visible, self.cursor)
        self.first_visible = max(self.first_visible, self.cursor - self.room + 1)


class ValueGrid(Widget, can_focus=True):
    """A tensor's values as a matrix, with a cursor.

    Attributes:
        numbers: The values that were last read, by row and column.
    """

    BINDINGS: ClassVar = [
        Binding("up,k", "move(-1, 0)", show=False),
        Binding("down,j", "move(1, 0)", show=False),
        Binding("left,h", "move(0, -1)", show=False),
        Binding("right,l", "move(0, 1)", show=False),
        Binding("pageup,ctrl+u", "page(-1, 0)", show=False),
        Binding("pagedown,ctrl+d", "page(1, 0)", "Page"),
        Binding("b", "page(0, -1)", "Page left"),
        Binding("w", "page(0, 1)", "Page right"),
        Binding("home,g", "first", "First", key_display="g"),
        Binding("end,G", "last", "Last", key_display="G"),
    ]

    def __init__(self, explorer: Explorer, tensor: Tensor, background: Background) -> None:
        super().__init__()
        self._explorer = explorer
        self._tensor = tensor
        self._background = background
        self._full_shape = explorer.decoded(tensor).value_shape
        rows, columns = explorer.matrix(tensor).value_shape
        self._rows = _Axis(rows)
        self._columns = _Axis(columns)
        self._problem = ""
        self.numbers: dict[tuple[int, int], Any] = {}

    def action_move(self, rows: int, columns: int) -> None:
        """Move the cursor, and read the values that come into view."""
        self._rows.move(rows)
        self._columns.move(columns)
        self.refresh()
        self._read(self._rows.visible, self._columns.visible)

    def action_page(self, rows: int, columns: int) -> None:
        """Move the cursor by whole screens."""
        self.action_move(rows * self._rows.room, columns * self._columns.room)

    def action_first(self) -> None:
        """Move the cursor to the first value."""
        self.action_move(-self._rows.size, -self._columns.size)

    def action_last(self) -> None:
        """Move the cursor to the last value."""
        self.action_move(self._rows.size, self._columns.size)

    def on_resize(self) -> None:
        """Show as many values as now fit."""
        self._rows.room = max(1, self.size.height - 2)  # less the first line and the last
        self._columns.room = max(1, (self.size.width - _MARGIN) // _CELL_WIDTH)
        self.action_move(0, 0)

    def on_click(self, event: events.Click) -> None:
        """Move the cursor to the value that was clicked."""
        row = self._rows.first_visible + event.y - 1
        column = self._columns.first_visible + (event.x - _MARGIN) // _CELL_WIDTH
        self.action_move(row - self._rows.cursor, column - self._columns.cursor)

    def on_mouse_scroll_down(self) -> None:
        """Move the cursor down."""
        self.action_move(_ROWS_PER_SCROLL, 0)

    def on_mouse_scroll_up(self) -> None:
        """Move the cursor up."""
        self.action_move(-_ROWS_PER_SCROLL, 0)

    def render(self) -> Text:
        """Return the visible values, and under them the cursor's index and its value in full."""
        if self._problem:
            return Text(text_of(self._problem))
        if not self._rows.size or not self._columns.size:
            return Text("It has no values.")
        cursor = self._rows.cursor, self._columns.cursor
        text = Text(" " * _MARGIN, no_wrap=True, overflow="crop")
        for column in self._columns.visible:
            text.append(f"{column:>{_CELL_WIDTH}}", "dim")
        for row in self._rows.visible:
            text.append(f"\n{row:>{_MARGIN}}", "dim")
            for column in self._columns.visible:
                value = self.numbers.get((row, column), _NOT_YET_READ)
                text.append(_cell(value, has_cursor=(row, column) == cursor))
        chosen = text_of(str(self.numbers.get(cursor, _NOT_YET_READ)))
        return text.append(f"\n{self._cursor_index()} = {chosen}", "bold")

    def _read(self, rows: range, columns: range) -> None:
        """Start to read these values, unless all are known."""
        places = list(product(rows, columns))
        if all(place in self.numbers for place in places):
            return

        def receive(found: list[list[Any]] | CkptscopeError) -> None:
            if isinstance(found, CkptscopeError):
                self._problem = found.message
            else:
                self.numbers = dict(zip(places, chain.from_iterable(found), strict=True))
            self.refresh()

        self._background.start(
            "reading",
            lambda session: self._explorer.excerpt(self._tensor, rows, columns).tolist(),
            receive,
        )

    def _cursor_index(self) -> list[int]:
        """Return the cursor's index in the tensor's own shape."""
        flat = self._rows.cursor * self._columns.size + self._columns.cursor
        strides = row_major(self._full_shape)
        return [
            flat // stride % size for stride, size in zip(strides, self._full_shape, strict=True)
        ]


class ValuesScreen(Screen[None]):
    """A screen for one tensor, with its heat map and its values."""

    BINDINGS: ClassVar = [Binding("escape,q", "dismiss", "Back")]

    def __init__(self, explorer: Explorer, tensor: Tensor, background: Background) -> None:
        super().__init__()
        shape = explorer.decoded(tensor).value_shape
        self._title = f"{tensor.label} · {tensor.dtype} · {shape_text(shape)}"
        self._grid = ValueGrid(explorer, tensor, background)
        self._heat_map = HeatMap()
        self.show(None)

    def compose(self) -> ComposeResult:
        """Yield the title, the heat map, the values and the keys."""
        yield Static(Text(text_of(self._title)), classes="title")
        yield self._heat_map
        yield self._grid
        yield Footer()

    def show(self, tiles: "Tiles | None") -> None:
        """Draw the heat map of these tiles, or give its room to the values."""
        self._heat_map.display = tiles is not None
        self._heat_map.show(tiles)


def _cell(value: object, has_cursor: bool) -> Text:
    if isinstance(value, float | complex):
        value = f"{value:.4g}"
    shown = clip(text_of(str(value)), _CELL_WIDTH - 1)
    style = ""
    if has_cursor:
        style = "reverse"
    elif shown.startswith("-"):
        style = BLUE
    return Text.assemble(" " * (_CELL_WIDTH - len(shown)), (shown, style))
