"""The browser's main screen, and its keys."""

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
from ckptscope.views.text.screen import text_of
from ckptscope.views.text.shortening import shortened

if TYPE_CHECKING:
    from ckptscope.commands.check.command import Check
    from ckptscope.commands.diff.comparison import Comparison

_SETTLING_SECONDS = 0.08  # a key that is held down starts no work


class Browser(App[None]):
    TITLE = "ckptscope browse"
    CSS_PATH = "browser.tcss"
    ENABLE_COMMAND_PALETTE = False
    AUTO_FOCUS = "NameTree, ValueGrid, VerticalScroll"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (104, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar = [
        Binding("slash", "search", "Search"),
        Binding("s", "sort", "Sort"),
        Binding("f", "fold", "Fold"),
        Binding("y", "copy", "Copy"),
        Binding("m", "metadata", "Metadata"),
        Binding("c", "verdicts", "Check"),
        Binding("escape", "cancel", "Cancel"),
        Binding("q,ctrl+c", "quit", "Quit"),
    ]

    def __init__(self, explorer: Explorer) -> None:
        super().__init__()
        self.explorer, self.names, self._details = explorer, NameTree(explorer), Details()
        self._search, self._status = (
            Input(placeholder="Part of a name", compact=True),
            Static(id="status"),
        )
        self.background = Background(self, explorer.session, self._show_status)
        self.check: Check | None = None
        self.comparison: Comparison | None = None
        self._profiles: dict[str, Profile | CkptscopeError] = {}

    def compose(self) -> ComposeResult:
        manifest = self.explorer.manifest
        facts = (
            f" · {manifest.format} · {count_text(manifest.totals.parameters)} params · "
            f"{size_text(manifest.totals.bytes)}"
        )
        name = real_names(self.explorer.checkpoint.files.locations).get(
            manifest.path, manifest.path
        )
        path = shortened(
            text_of(name),
            lambda short: len(short + facts) <= max(self.size.width - 2, len(facts) + 12),
        )
        yield Static(Text(path + facts), classes="title")
        yield Container(self.names, self._details, id="panes")
        yield self._search
        yield self._status
        footer = Footer()
        footer.compact = True  # textual 6.0 and 6.1 don't take this as an argument
        yield footer

    def on_mount(self) -> None:
        self.theme, self._search.display = "tokyo-night", False
        self.names.rebuild()
        self.set_timer(_SETTLING_SECONDS, self._start_examining)

    def on_unmount(self) -> None:
        self.background.cancel(*self.background.shares_done)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return len(self.screen_stack) == 1 or action == "copy"

    @property
    def chosen(self) -> Item | None:
        return self.names.cursor_node.data if self.names.cursor_node else None

    def on_tree_node_highlighted(self) -> None:
        self.background.cancel("profiling")
        self._describe()
        self.set_timer(_SETTLING_SECONDS, partial(self._profile, self.chosen))

    def on_tree_node_selected(self) -> None:
        if self.chosen and (tensor := self.chosen.tensor):
            self.push_screen(ValuesScreen(self.explorer, tensor, self.background))
            self._describe()

    def on_input_changed(self, event: Input.Changed) -> None:
        def apply() -> None:
            if self._search.value == event.value != self.names.search:
                self.names.search = event.value
                self.names.rebuild()

        self.set_timer(_SETTLING_SECONDS, apply)

    def on_input_submitted(self) -> None:
        self.names.focus()

    def on_key(self, event: events.Key) -> None:
        if event.key in ("up", "down") and self._search.has_focus:
            self.names.focus()

    def action_search(self) -> None:
        self._search.display = True
        self.screen.set_focus(self._search)

    def action_cancel(self) -> None:
        """Ends a search if there is one, and else whatever is being read."""
        if self._search.display:
            self._search.value, self._search.display = "", False
            self.names.focus()
        else:
            self.background.cancel(*self.background.shares_done)

    def action_sort(self) -> None:
        self.names.by_size = not self.names.by_size
        self.names.rebuild()
        self._show_status()

    def action_fold(self) -> None:
        self.names.is_folded = not self.names.is_folded
        self.names.rebuild()

    def action_copy(self) -> None:
        if item := self.chosen:
            self.copy_to_clipboard(name := text_of(item.full_name))
            self.notify(f"Copied {name}", timeout=2, markup=False)

    def action_metadata(self) -> None:
        self.push_screen(
            Pager(
                "Metadata",
                [
                    Metadata(
                        self.explorer.manifest,
                        None,
                        None,
                        self.explorer.checkpoint.model.config_if_readable,
                    )
                ],
            )
        )

    def action_verdicts(self) -> None:
        if results := [result for result in (self.check, self.comparison) if result]:
            self.push_screen(Pager("Check" + " and comparison" * bool(self.comparison), results))
        elif "checking" not in self.background.shares_done:
            self._start_examining()

    def _start_examining(self) -> None:
        """A whole remote model is not fetched unasked."""
        self.background.start(
            "checking", partial(self.explorer.check, self.explorer.is_remote), self._on_checked
        )
        if self.explorer.against and not self.comparison:
            self.background.start("comparing", self.explorer.compare, self._on_compared)

    def _on_checked(self, check: "Check | CkptscopeError") -> None:
        if isinstance(check, CkptscopeError):
            return self._complain(check)
        self.check = check
        self.names.annotate(findings=check.findings_by_tensor(self.explorer.manifest))
        self._show_status()
        return self._describe()

    def _on_compared(self, comparison: "Comparison | CkptscopeError") -> None:
        if isinstance(comparison, CkptscopeError):
            return self._complain(comparison)
        self.comparison = comparison
        self.names.annotate(errors=comparison.errors_in_b)
        self._show_status()
        return self._describe()

    def _complain(self, error: CkptscopeError) -> None:
        self.notify(text_of(error.message), severity="error", timeout=20, markup=False)

    def _profile(self, item: Item | None) -> None:
        def keep(name: str, profile: Profile | CkptscopeError) -> None:
            self._profiles = {**dict(list(self._profiles.items())[-32:]), name: profile}
            self._describe()

        if (
            item
            and item is self.chosen
            and (tensor := item.tensor)
            and tensor.name not in self._profiles
        ):
            self.background.start(
                "profiling", partial(self.explorer.profile, tensor), partial(keep, tensor.name)
            )

    def _describe(self) -> None:
        self._details.visible = self.chosen is not None
        if item := self.chosen:
            profile = self._profiles.get(item.tensor.name) if item.tensor else None
            self._details.describe(item, self.names, profile)
            if isinstance(self.screen, ValuesScreen) and isinstance(profile, Profile):
                self.screen.show(profile.tiles)

    def _show_status(self) -> None:
        parts = [Text(f"by {'size' if self.names.by_size else 'name'}", "dim")]
        for checked in self.check.checkpoints[:1] if self.check else ():
            parts.append(
                Text.assemble(
                    ("headers: " if self.explorer.is_remote else "check: ", "dim"),
                    (checked.verdict.upper(), VERDICT_COLOURS[checked.verdict]),
                )
            )
        if self.comparison:
            parts.append(
                Text(f"{self.comparison.verdict}: {', '.join(tally_words(self.comparison))}")
            )
        parts += [
            Text(f"{kind} {share:.0%}…", "italic")
            for kind, share in self.background.shares_done.items()
        ]
        self._status.update(Text("  ·  ").join(parts))
