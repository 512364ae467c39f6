"""Lays out the browser's main screen, and answers its keys."""

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Container
from textual.widgets import Footer, Input, Static

from ckptscope.commands.browse import Explorer, Profile
from ckptscope.commands.meta import Metadata
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.formatting import count_text, size_text
from ckptscope.loading.stores import real_names
from ckptscope.views.browser.background import Background
from ckptscope.views.browser.details import Details
from ckptscope.views.browser.names import Item, NameTree
from ckptscope.views.browser.pager import Pager
from ckptscope.views.browser.values import ValuesScreen
from ckptscope.views.text.check import VERDICT_COLOURS
from ckptscope.views.text.diff import tally_words
from ckptscope.views.text.screen import LEAST_NAME_WIDTH, text_of
from ckptscope.views.text.shortening import shortened

if TYPE_CHECKING:
    from ckptscope.commands.check.results import Check
    from ckptscope.commands.diff.comparison import Comparison

_SETTLING_SECONDS = 0.08  # a key that is held down starts no work
_MOST_PROFILES = 32  # that are remembered


class Browser(App[None]):
    """The tree of a model's names, beside the details of the chosen one.

    The model is checked, and compared with any other, in the background.
    """

    TITLE = "ckptscope browse"
    CSS_PATH = "browser.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "NameTree, ValueGrid, VerticalScroll"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (104, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        Binding("slash", "search", "Search"),
        Binding("s", "sort", "Sort"),
        Binding("f", "collapse", "Fold"),
        Binding("y", "copy", "Copy"),
        Binding("m", "metadata", "Metadata"),
        Binding("c", "verdicts", "Check"),
        Binding("escape", "cancel", "Cancel"),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(self, explorer: Explorer) -> None:
        super().__init__()
        self.explorer = explorer
        self.names = NameTree(explorer)
        self.background = Background(self, explorer.session, self._show_status)
        self.check: Check | None = None
        self.comparison: Comparison | None = None
        self._details = Details()
        self._search = Input(placeholder="Part of a name", compact=True)
        self._status = Static(id="status")
        self._profiles: dict[str, Profile | CkptscopeError] = {}

    @property
    def chosen(self) -> Item | None:
        """The row under the cursor."""
        if self.names.cursor_node is None:
            return None
        return self.names.cursor_node.data

    def compose(self) -> ComposeResult:
        """Yield the screen's parts, from the top."""
        yield Static(Text(self._title_text()), classes="title")
        yield Container(self.names, self._details, id="panes")
        yield self._search
        yield self._status
        footer = Footer()
        footer.compact = True  # textual 6.0 and 6.1 don't take this as an argument
        yield footer

    def on_mount(self) -> None:
        """Show the tree, and then start to check the model."""
        self.theme = "tokyo-night"
        self._search.display = False
        self.names.rebuild()
        self.set_timer(_SETTLING_SECONDS, self._start_examining)

    def on_unmount(self) -> None:
        """Stop whatever is being read."""
        self.background.cancel_all()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Return whether a key works now. Under another screen, only copying does."""
        return len(self.screen_stack) == 1 or action == "copy"

    def on_tree_node_highlighted(self) -> None:
        """Describe the chosen row, and read its values if the cursor stays on it."""
        self.background.cancel("profiling")
        self._describe()
        self.set_timer(_SETTLING_SECONDS, partial(self._start_profiling, self.chosen))

    def on_tree_node_selected(self) -> None:
        """Open the chosen tensor's values."""
        item = self.chosen
        if item and item.tensor:
            self.push_screen(ValuesScreen(self.explorer, item.tensor, self.background))
            self._describe()

    def on_input_changed(self, event: Input.Changed) -> None:
        """Search once the typing pauses."""

        def search() -> None:
            is_latest = event.value == self._search.value
            if is_latest and event.value != self.names.search:
                self.names.search = event.value
                self.names.rebuild()

        self.set_timer(_SETTLING_SECONDS, search)

    def on_input_submitted(self) -> None:
        """Go from the search box to its matches."""
        self.names.focus()

    def on_key(self, event: events.Key) -> None:
        """Let an arrow go from the search box to its matches."""
        if event.key in ("up", "down") and self._search.has_focus:
            self.names.focus()

    def action_search(self) -> None:
        """Open the search box."""
        self._search.display = True
        self.screen.set_focus(self._search)

    def action_cancel(self) -> None:
        """End the search if there is one, and else whatever is being read."""
        if self._search.display:
            self._search.value = ""
            self._search.display = False
            self.names.focus()
        else:
            self.background.cancel_all()

    def action_sort(self) -> None:
        """Switch between sorting by size and by name."""
        self.names.by_size = not self.names.by_size
        self.names.rebuild()
        self._show_status()

    def action_collapse(self) -> None:
        """Switch between one row for repeated layers and a row for each."""
        self.names.is_collapsed = not self.names.is_collapsed
        self.names.rebuild()

    def action_copy(self) -> None:
        """Copy the chosen row's full name."""
        if self.chosen:
            name = text_of(self.chosen.full_name)
            self.copy_to_clipboard(name)
            self.notify(f"Copied {name}", timeout=2, markup=False)

    def action_metadata(self) -> None:
        """Show what `meta` prints."""
        config = self.explorer.checkpoint.model.config_if_readable
        metadata = Metadata(self.explorer.manifest, None, None, config)
        self.push_screen(Pager("Metadata", [metadata]))

    def action_verdicts(self) -> None:
        """Show what `check` and `diff` print, or start them again if they were cancelled."""
        results = [result for result in (self.check, self.comparison) if result]
        if results:
            title = "Check and comparison" if self.comparison else "Check"
            self.push_screen(Pager(title, results))
        elif "checking" not in self.background.shares_done:
            self._start_examining()

    def _title_text(self) -> str:
        manifest = self.explorer.manifest
        parameters = count_text(manifest.totals.parameters)
        facts = f" · {manifest.format} · {parameters} params · {size_text(manifest.totals.bytes)}"
        names = real_names(self.explorer.checkpoint.files.locations)
        name = text_of(names.get(manifest.path, manifest.path))
        room = max(self.size.width - 2 - len(facts), LEAST_NAME_WIDTH)
        return shortened(name, lambda short: len(short) <= room) + facts

    def _start_examining(self) -> None:
        quick = self.explorer.is_remote  # a whole remote model is not fetched unasked
        self.background.start("checking", partial(self.explorer.check, quick), self._on_checked)
        if self.explorer.against and not self.comparison:
            self.background.start("comparing", self.explorer.compare, self._on_compared)

    def _on_checked(self, check: "Check | CkptscopeError") -> None:
        if isinstance(check, CkptscopeError):
            self._show_error(check)
            return
        self.check = check
        float_names = self.explorer.checkpoint.float_names
        self.names.mark_findings(check.findings_by_tensor(self.explorer.manifest, float_names))
        self._show_status()
        self._describe()

    def _on_compared(self, comparison: "Comparison | CkptscopeError") -> None:
        if isinstance(comparison, CkptscopeError):
            self._show_error(comparison)
            return
        self.comparison = comparison
        self.names.mark_errors(comparison.errors_in_b)
        self._show_status()
        self._describe()

    def _start_profiling(self, item: Item | None) -> None:
        """Read a tensor's values for the side pane, if it is still the chosen one."""
        if item is None or item is not self.chosen:
            return
        tensor = item.tensor
        if tensor is None or tensor.name in self._profiles:
            return
        work = partial(self.explorer.profile, tensor)
        self.background.start("profiling", work, partial(self._on_profiled, tensor.name))

    def _on_profiled(self, name: str, profile: Profile | CkptscopeError) -> None:
        self._profiles[name] = profile
        if len(self._profiles) > _MOST_PROFILES:
            oldest = next(iter(self._profiles))
            del self._profiles[oldest]
        self._describe()

    def _describe(self) -> None:
        """Bring the side pane up to date, and the heat map over any open values."""
        item = self.chosen
        self._details.visible = item is not None
        if item is None:
            return
        profile = None
        if item.tensor:
            profile = self._profiles.get(item.tensor.name)
        self._details.describe(item, self.names, profile)
        if isinstance(self.screen, ValuesScreen) and isinstance(profile, Profile):
            self.screen.show(profile.tiles)

    def _show_error(self, error: CkptscopeError) -> None:
        self.notify(text_of(error.message), severity="error", timeout=20, markup=False)

    def _show_status(self) -> None:
        parts = [Text("by size" if self.names.by_size else "by name", "dim")]
        if self.check and self.check.checkpoints:
            verdict = self.check.checkpoints[0].verdict
            label = "headers: " if self.explorer.is_remote else "check: "
            parts.append(Text.assemble((label, "dim"), (verdict.upper(), VERDICT_COLOURS[verdict])))
        if self.comparison:
            counts = ", ".join(tally_words(self.comparison))
            parts.append(Text(f"{self.comparison.verdict}: {counts}"))
        for kind, share in self.background.shares_done.items():
            parts.append(Text(f"{kind} {share:.0%}…", "italic"))
        self._status.update(Text("  ·  ").join(parts))
