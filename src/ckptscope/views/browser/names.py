"""Shows the terminal browser's tree of names, each with its share of the model."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from rich.style import Style
from rich.text import Text
from textual.binding import Binding
from textual.widgets import Tree
from textual.widgets.tree import TreeNode

from ckptscope.commands.browse import Explorer
from ckptscope.core.findings import Finding, collapsed
from ckptscope.core.formatting import count_text, natural_order, shape_text
from ckptscope.core.tensors import Tensor, elements_in
from ckptscope.model.heat import HeatScale
from ckptscope.model.hierarchy import Node
from ckptscope.views.browser.changes import Change, change_of
from ckptscope.views.browser.pictures import BLUE, RED
from ckptscope.views.text import cells
from ckptscope.views.text.screen import LEAST_NAME_WIDTH, text_of
from ckptscope.views.text.shortening import layer_and_end

if TYPE_CHECKING:
    from ckptscope.commands.diff.pairs import TensorError

_MOST_CHILDREN = 500
_BAR_WIDTH = 8
_SHORT_BAR_WIDTH = 3
_ROOM_FOR_BARS = 76  # columns
_FIRST_SCREEN_ROWS = 12
_MARKER_WIDTH = 2  # of the triangle before a branch's name, with its space
_SHADES = (("░", BLUE), ("▒", "#4fd6be"), ("▓", "#ffc777"), ("█", RED))
_UNMEASURABLE_COLOUR = "#c099ff"


class Item(NamedTuple):
    """A row of the tree.

    Attributes:
        name: What the row shows, which is relative to its parent.
        tensors: All those at and below it.
        size: Their parameters.
        node: Its place among the names. A match of a search has none.
        repeat: How many collapsed layers it stands for.
        shape: That of its tensor, or of one role's tensors in all its layers, as text.
    """

    name: str
    tensors: Sequence[Tensor]
    size: int
    node: Node | None = None
    repeat: int = 1
    shape: str = ""

    @property
    def tensor(self) -> Tensor | None:
        """Its tensor, if it has only one."""
        if len(self.tensors) == 1:
            return self.tensors[0]
        return None

    @property
    def full_name(self) -> str:
        """Its dotted name from the root."""
        if self.tensor:
            return self.tensor.label
        if self.node:
            return ".".join(self.node.path)
        return ""


class NameTree(Tree[Item]):
    """The tree of a checkpoint's names. A branch gets its rows when it is opened."""

    BINDINGS: ClassVar = [
        Binding("j", "cursor_down", show=False),
        Binding("k", "cursor_up", show=False),
        Binding("l,right", "open", show=False),
        Binding("h,left", "close", show=False),
        Binding("g", "scroll_home", show=False),
        Binding("G", "scroll_end", show=False),
        Binding("ctrl+d", "page_down", show=False),
        Binding("ctrl+u", "page_up", show=False),
    ]

    def __init__(self, explorer: Explorer) -> None:
        super().__init__("")
        self.show_root = False
        self.guide_depth = 2
        self.explorer = explorer
        self.by_size = True
        self.is_collapsed = True
        self.search = ""
        self.findings: Mapping[str, list[Finding]] = {}
        self.errors: Mapping[str, TensorError] = {}
        self._scale = HeatScale.over(())
        self._total = self._size_of(explorer.tensors) or 1

    def rebuild(self) -> None:
        """Show the tree anew, after a change of order, collapsing or search."""
        self.clear()
        if self.search:
            self._add(self.root, self._leaves(self.explorer.matching(self.search)))
        else:
            self._add(self.root, self._children(self.explorer.tree(self.is_collapsed)))
            self._open_largest()
        self.root.expand()
        self.cursor_line = 0
        # The cursor's line may be the same as before, but its node is not.
        self.post_message(self.NodeHighlighted(self.root.children[0]))

    def mark_findings(self, findings: Mapping[str, list[Finding]]) -> None:
        """Mark the rows of the tensors that have findings."""
        self.findings = findings
        self._relabel(self.root)

    def mark_errors(self, errors: "Mapping[str, TensorError]") -> None:
        """Mark the rows of the tensors that differ from the other model's."""
        self.errors = errors
        self._scale = HeatScale.over(own.rel_l2 for own in errors.values() if not own.is_counter)
        self._relabel(self.root)

    def change_of(self, item: Item) -> Change | None:
        """Return how a row's tensors differ from the other model's, if they do."""
        return change_of(item.tensors, self.errors, self.explorer.manifest)

    def findings_of(self, item: Item) -> list[Finding]:
        """Return the findings about a row's tensors, each once."""
        if not self.findings:
            return []
        found: list[Finding] = []
        for tensor in item.tensors:
            found += self.findings.get(tensor.label, ())
        if item.tensor:
            return found
        return collapsed(found)

    def action_open(self) -> None:
        """Open the row under the cursor, or step into it if it is open."""
        node = self.cursor_node
        if node is None:
            return
        if node.is_expanded:
            self.action_cursor_down()
        else:
            self.action_select_cursor()

    def action_close(self) -> None:
        """Close the row under the cursor, or step out to its parent."""
        node = self.cursor_node
        if node is None:
            return
        if node.is_expanded:
            node.collapse()
        elif node.parent is not self.root:
            self.action_cursor_parent()

    def on_tree_node_expanded(self, event: Tree.NodeExpanded[Item]) -> None:
        """Give an opened branch its rows."""
        self._fill(event.node)

    def render_label(self, node: TreeNode[Item], base_style: Style, style: Style) -> Text:
        """Return a row: its name, and at the right edge its shape, size and share."""
        if node.data is None:
            return Text(str(node.label), "dim")
        share = node.data.size / self._total
        bar_width = _BAR_WIDTH if self.size.width >= _ROOM_FOR_BARS else _SHORT_BAR_WIDTH
        figures = Text.assemble(
            (f" {node.data.shape}", "dim"),
            f" {count_text(node.data.size):>6} ",
            (cells.bar(share, bar_width), BLUE),
            f"{cells.percent(share):>5}",
        )
        indent = _depth_of(node) * self.guide_depth
        room = max(8, self.size.width - 2 - indent - figures.cell_len)

        label = Text.assemble(_marker(node), node.label)
        if label.cell_len > room:
            label = _without_start(label, node.data, label.cell_len - room)
        label.truncate(room, pad=True)
        label.stylize(style)
        return label.append(figures)

    def _fill(self, row: TreeNode[Item]) -> None:
        """Add the rows under a branch, unless it has them."""
        item = row.data
        if item is None or item.node is None or row.children:
            return
        depth = len(item.node.path)
        own_tensors = [tensor for tensor in item.tensors if len(tensor.path) == depth]
        self._add(row, self._children(item.node) + self._leaves(own_tensors))

    def _children(self, parent: Node) -> list[Item]:
        """Return a node's rows. A chain of only children is one row, such as `model.layers`."""
        items = []
        for node in parent.children:
            tensors = node.tensors
            repeat = node.repeat
            if len(tensors) == 1:
                path = tensors[0].path
            else:
                while node.tensor is None and len(children := node.children) == 1:
                    node = children[0]
                    repeat *= node.repeat
                path = list(node.path)
            name = ".".join(path[len(parent.path) :])
            items.append(
                Item(name, tensors, self._size_of(tensors), node, repeat, _shape_of(tensors, path))
            )
        return items

    def _leaves(self, tensors: Iterable[Tensor]) -> list[Item]:
        return [
            Item(tensor.label, [tensor], self._size_of([tensor]), shape=shape_text(tensor.shape))
            for tensor in tensors
        ]

    def _size_of(self, tensors: Iterable[Tensor]) -> int:
        manifest = self.explorer.manifest
        if not manifest.totals.parameters:  # as in an optimizer's file
            return elements_in(tensors)
        return sum(map(manifest.parameters_of, tensors))

    def _add(self, parent: TreeNode[Item], items: list[Item]) -> None:
        if not items:
            parent.add_leaf("  no tensor matches")
            return
        items.sort(key=lambda item: natural_order(item.name))  # which settles ties in size too
        if self.by_size:
            items.sort(key=lambda item: -item.size)
        if len(items) > _MOST_CHILDREN:  # so that a branch's marks lead to the tensors with them
            items.sort(key=lambda item: (not self.findings_of(item), not self.change_of(item)))
        for item in items[:_MOST_CHILDREN]:
            parent.add(self._label(item), item, allow_expand=item.tensor is None)
        if len(items) > _MOST_CHILDREN:
            parent.add_leaf(f"  {len(items) - _MOST_CHILDREN:,} more; / searches them")

    def _open_largest(self) -> None:
        """Open the largest branch at each level, so that the first screen shows the layers."""
        row = self.root
        rows_shown = len(row.children)
        while rows_shown < _FIRST_SCREEN_ROWS:
            largest = _largest_branch(row)
            if largest is None:
                return
            row = largest.expand()
            self._fill(row)
            rows_shown += len(row.children)

    def _relabel(self, parent: TreeNode[Item]) -> None:
        pending = list(parent.children)
        while pending:
            row = pending.pop()
            pending += row.children
            if row.data:
                row.set_label(self._label(row.data))

    def _label(self, item: Item) -> Text:
        label = Text(text_of(item.name))
        if item.tensor is None:
            label.style = "bold"
        if item.repeat > 1:
            label.append(f" {cells.times(item.repeat)}", "not bold dim")
        if change := self.change_of(item):
            self._mark_change(label, change)
        findings = self.findings_of(item)
        if findings:
            label.append(f" ✗ {findings[0].code}", f"bold {RED}")
        return label

    def _mark_change(self, label: Text, change: Change) -> None:
        if change.is_of_counters:
            label.append(" differs", "not bold dim")
        elif change.rel_l2 == inf:
            label.append(" !").stylize(_UNMEASURABLE_COLOUR)
        else:
            shade, colour = _SHADES[self._scale.level(change.rel_l2)]
            label.append(f" {shade} {change.rel_l2:.2g}").stylize(colour)


def _without_start(label: Text, item: Item, excess: int) -> Text:
    """Cut the name in a row's label at its start, since its end says most. Its indexes stay."""
    marker = label[:_MARKER_WIDTH]
    name = text_of(item.name)
    if item.tensor is None or len(name) - excess < LEAST_NAME_WIDTH:
        return Text.assemble(marker, "…", label[_MARKER_WIDTH + excess + 1 :])
    marks = label[_MARKER_WIDTH + len(name) :]
    return Text.assemble(marker, layer_and_end(name, len(name) - excess), marks)


def _shape_of(tensors: Sequence[Tensor], path: Sequence[str]) -> str:
    """Return the shape that the tensors at a path share; nothing for a branch with more below."""
    first = tensors[0]
    if len(first.path) != len(path) or any(tensor.shape != first.shape for tensor in tensors):
        return ""
    return shape_text(first.shape)


def _largest_branch(parent: TreeNode[Item]) -> TreeNode[Item] | None:
    """Return the largest child that has other names below it, if there is one."""
    sizes = {}
    for row in parent.children:
        item = row.data
        if row.allow_expand and item and item.node and item.node.tensor is None:
            sizes[row] = item.size
    return max(sizes, key=lambda row: sizes[row], default=None)


def _marker(row: TreeNode[Item]) -> str:
    if not row.allow_expand:
        return "  "
    if row.is_expanded:
        return "▾ "
    return "▸ "


def _depth_of(row: TreeNode[Item]) -> int:
    """Return how far a row is indented. The root is hidden, so its children are at 0."""
    depth = -1
    while row.parent:
        row = row.parent
        depth += 1
    return depth
