"""Prints the result of `tree`: a checkpoint's names as a tree, with each branch's size."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from ckptscope.commands.tree import Tree
from ckptscope.core.formatting import count_text, shape_text
from ckptscope.model.hierarchy import Node
from ckptscope.views.text import cells
from ckptscope.views.text.screen import Screen, Span, bold, dim


class TreeStyle(NamedTuple):
    """What each line of a tree has, as the flags of the same names ask."""

    shape: bool = False
    full_name: bool = False
    number: bool = False


def print_tree(screen: Screen, tree: Tree, style: TreeStyle) -> None:
    """Print a line for each node, down to the tree's depth."""
    if tree.manifest.unreadable:
        return
    numbers = count()
    for guides, node, is_leaf in _walk(tree.root, tree.depth):
        spans: list[Span] = [dim(guides)]
        if style.number and is_leaf:
            spans.append(dim(f"{next(numbers)} "))
        screen.line(*spans, *_label(node, tree, style))
    cells.print_graph_legend(screen, tree.manifest.tensors, plumbing_hidden=tree.plumbing > 0)


def _walk(
    node: Node, depth: int | None, guides: str = "", child_indent: str = ""
) -> Iterator[tuple[str, Node, bool]]:
    """Yield each node that is shown, with the guide lines before it and whether it is a leaf."""
    if depth == 0:
        yield guides, node, True
        return
    children = node.children
    yield guides, node, not children or node.tensor is not None
    if depth is not None:
        depth -= 1
    for child in children[:-1]:
        yield from _walk(child, depth, child_indent + "├── ", child_indent + "│   ")
    if children:
        yield from _walk(children[-1], depth, child_indent + "└── ", child_indent + "    ")


def _label(node: Node, tree: Tree, style: TreeStyle) -> Iterator[Span]:
    tensor = node.tensor
    tensors = node.tensors
    is_branch = tensor is None or len(tensors) > node.repeat
    name = _name(node, tree, style)
    if is_branch:
        yield bold(name)
    else:
        yield cells.shared_name(name, tensors)
    if node.repeat > 1:
        yield f" ×{node.repeat:,}"
    if tensor and style.shape:
        yield f"  {shape_text(tensor.shape)}"
    if is_branch:
        yield dim(f"  {_size(node)}")
    elif tensor and (remark := cells.remark(tensor, tree.manifest)):
        yield "  "
        yield remark


def _name(node: Node, tree: Tree, style: TreeStyle) -> str:
    if not node.path:
        return tree.manifest.path
    if not style.full_name and node is not tree.root:
        return node.name
    dotted_name = ".".join(node.path)
    if style.full_name and node.tensor and len(node.tensors) == 1 and "{" not in dotted_name:
        return node.tensor.label  # which may have other separators than dots
    return dotted_name


def _size(node: Node) -> str:
    parameters = node.parameters
    if parameters:
        return f"{count_text(parameters)} params"
    return f"{count_text(node.elements)} elements"
