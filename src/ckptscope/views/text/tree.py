"""The view of `tree`."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from ckptscope.commands.tree import Tree
from ckptscope.core.formatting import count_text, shape_text
from ckptscope.model.hierarchy import Node
from ckptscope.views.text import common
from ckptscope.views.text.screen import Screen, Span, bold, dim


class TreeStyle(NamedTuple):
    shape: bool
    full_name: bool
    number: bool


def print_tree(screen: Screen, tree: Tree, style: TreeStyle) -> None:
    if tree.manifest.unreadable:
        return
    numbers = count()
    for guides, node, is_leaf in _walk(tree.root, tree.depth, "", ""):
        number = dim(f"{next(numbers)} ") if style.number and is_leaf else ""
        screen.line(dim(guides), number, *_label(node, tree, style, is_root=not guides))
    common.print_graph_legend(screen, tree.manifest.tensors, plumbing_hidden=tree.plumbing > 0)


def _walk(
    node: Node, depth: int | None, guides: str, below: str
) -> Iterator[tuple[str, Node, bool]]:
    children = [] if depth == 0 else node.children
    yield guides, node, not children or node.tensor is not None
    for child in children:
        elbow, stem = ("└── ", "    ") if child is children[-1] else ("├── ", "│   ")
        yield from _walk(child, depth and depth - 1, below + elbow, below + stem)


def _label(node: Node, tree: Tree, style: TreeStyle, is_root: bool) -> Iterator[Span]:
    tensor, tensors = node.tensor, node.tensors
    is_branch = tensor is None or len(tensors) > node.repeat
    name = ".".join(node.path) if style.full_name or is_root else node.name
    if tensor and style.full_name and len(tensors) == 1 and "{" not in name:
        name = tensor.label
    if not node.path:
        name = tree.manifest.path
    yield bold(name) if is_branch else common.shared_name(name, tensors)
    if node.repeat > 1:
        yield f" ×{node.repeat:,}"
    if tensor and style.shape:
        yield f"  {shape_text(tensor.shape)}"
    if is_branch:
        parameters = node.parameters
        yield dim(
            f"  {count_text(parameters)} params"
            if parameters
            else f"  {count_text(node.elements)} elements"
        )
    elif tensor and (remark := common.remark(tensor, tree.manifest)):
        yield "  "
        yield remark
