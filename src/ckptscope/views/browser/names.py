"""The tree of names, each with its share of the model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf
from typing import ClassVar, NamedTuple

from rich.style import Style
from rich.text import Text
from textual.binding import Binding
from textual.widgets import Tree
from textual.widgets.tree import TreeNode

from ckptscope.commands.browse import Explorer
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import count_text, natural_order
from ckptscope.core.tensors import Tensor, elements_in
from ckptscope.model.heat import EQUAL, HeatScale
from ckptscope.model.hierarchy import Node
from ckptscope.views.text import common
from ckptscope.views.text.screen import text_of

_MOST_CHILDREN = 500
_BAR_WIDTH = 8
_SHADES = (("░", "#7aa2f7"), ("▒", "#4fd6be"), ("▓", "#ffc777"), ("█", "#ff757f"))


class Item(NamedTuple):
    name: str
    tensors: Sequence[Tensor]
    size: int
    node: Node | None = None
    repeat: int = 1

    @property
    def tensor(self) -> Tensor | None:
        return self.tensors[0] if len(self.tensors) == 1 else None

    @property
    def full_name(self) -> str:
        return self.tensor.label if self.tensor else ".".join(self.node.path if self.node else ())


class NameTree(Tree[Item]):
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
        self.explorer, self.show_root, self.guide_depth = explorer, False, 2
        self.by_size, self.is_folded, self.search = True, True, ""
        self.findings: Mapping[str, list[Finding]] = {}
        self.errors: Mapping[str, float] = {}
        self._scale = HeatScale.over(())
        self._total = self._size_of(explorer.tensors) or 1

    def rebuild(self) -> None:
        self.clear()
        if self.search:
            self._add(
                self.root,
                [
                    self._item(tensor.label, [tensor])
                    for tensor in self.explorer.matching(self.search)
                ],
            )
        else:
            self._add(self.root, self._children(self.explorer.tree(self.is_folded)))
            self._open_largest()
        self.root.expand()
        self.cursor_line = 0
        self.post_message(
            self.NodeHighlighted(self.root.children[0])
        )  # the line is the same, its node is not

    def annotate(
        self,
        findings: Mapping[str, list[Finding]] | None = None,
        errors: Mapping[str, float] | None = None,
    ) -> None:
        self.findings, self.errors = findings or self.findings, errors or self.errors
        self._scale = HeatScale.over(self.errors.values())
        pending = list(self.root.children)
        for node in pending:
            pending += node.children
            if node.data:
                node.set_label(self._label(node.data))

    def action_open(self) -> None:
        if (node := self.cursor_node) and node.is_expanded:
            self.action_cursor_down()
        elif node:
            self.action_select_cursor()

    def action_close(self) -> None:
        if (node := self.cursor_node) and node.is_expanded:
            node.collapse()
        elif node and node.parent is not self.root:
            self.action_cursor_parent()

    def on_tree_node_expanded(self, event: Tree.NodeExpanded[Item]) -> None:
        self._fill(event.node)

    def render_label(self, node: TreeNode[Item], base_style: Style, style: Style) -> Text:
        """The name, and at the right edge the share."""
        if node.data is None:
            return Text(str(node.label), "dim")
        label = Text.assemble(
            ("▾ " if node.is_expanded else "▸ ") if node.allow_expand else "  ", node.label
        )
        depth, share = len(list(_ancestors(node))) - 1, node.data.size / self._total
        figures = Text.assemble(
            f" {count_text(node.data.size):>6} ",
            (common.bar(share, _BAR_WIDTH), "#7aa2f7"),
            f"{common.percent(share):>5}",
        )
        room = max(8, self.size.width - 2 - depth * self.guide_depth - figures.cell_len)
        if (excess := label.cell_len - room) > 0:  # the end of a name says most
            label = Text.assemble(label[:2], "…", label[excess + 3 :])
        label.truncate(room, pad=True)
        label.stylize(style)
        return label.append(figures)

    def _fill(self, node: TreeNode[Item]) -> None:
        if (item := node.data) and not node.children:
            below = self._children(item.node) if item.node else []
            own = [
                tensor
                for tensor in item.tensors
                if not item.node or len(tensor.path) == len(item.node.path)
            ]
            self._add(node, [*below, *(self._item(tensor.label, [tensor]) for tensor in own)])

    def _children(self, parent: Node) -> list[Item]:
        """A chain of only children is one row, such as `model.layers`."""
        items = []
        for node in parent.children:
            tensors, repeat = node.tensors, node.repeat
            while len(tensors) > 1 and node.tensor is None and len(only := node.children) == 1:
                node, repeat = only[0], repeat * only[0].repeat
            path = tensors[0].path if len(tensors) == 1 else node.path
            items.append(
                self._item(".".join(path[len(parent.path) :]), tensors)._replace(
                    node=node, repeat=repeat
                )
            )
        return items

    def _item(self, name: str, tensors: Sequence[Tensor]) -> Item:
        return Item(name, tensors, self._size_of(tensors))

    def _size_of(self, tensors: Iterable[Tensor]) -> int:
        """An optimizer's file has no parameters, and goes by its elements."""
        manifest = self.explorer.manifest
        return (
            sum(map(manifest.parameters_of, tensors))
            if manifest.totals.parameters
            else elements_in(tensors)
        )

    def _add(self, parent: TreeNode[Item], items: list[Item]) -> None:
        if not self.by_size or len(items) <= _MOST_CHILDREN:  # it also settles ties, but is slow
            items.sort(key=lambda item: natural_order(item.name))
        if self.by_size:
            items.sort(key=lambda item: -item.size)
        for item in items[:_MOST_CHILDREN]:
            parent.add(self._label(item), item, allow_expand=item.tensor is None)
        if len(items) > _MOST_CHILDREN or not items:
            parent.add_leaf(
                f"  {len(items) - _MOST_CHILDREN:,} more; / searches them"
                if items
                else "  no tensor matches"
            )

    def _open_largest(self) -> None:
        """So that the first screen shows the model's layers."""
        node, rows = self.root, len(self.root.children)
        while rows < 12 and (
            branches := [
                child
                for child in node.children
                if child.allow_expand
                and child.data
                and child.data.node
                and child.data.node.tensor is None
            ]
        ):
            node = max(branches, key=lambda child: child.data.size if child.data else 0)
            self._fill(node.expand())
            rows += len(node.children)

    def _label(self, item: Item) -> Text:
        label = Text(text_of(item.name), "" if item.tensor else "bold")
        label.append(f" {common.times(item.repeat)}" * (item.repeat > 1), "not bold dim")
        if self.errors:
            error = max(self.errors.get(tensor.label, EQUAL) for tensor in item.tensors)
            if error != EQUAL:
                shade, colour = (
                    ("!", "#c099ff") if error == inf else _SHADES[self._scale.level(error)]
                )
                label.append(f" {shade}" + (f" {error:.2g}" if error < inf else "")).stylize(colour)
        if self.findings and (
            found := [
                item for tensor in item.tensors for item in self.findings.get(tensor.label, ())
            ]
        ):
            label.append(f" ✗ {found[0].code}", "bold #ff757f")
        return label


def _ancestors(node: TreeNode[Item]) -> Iterator[TreeNode[Item]]:
    while node.parent:
        node = node.parent
        yield node
