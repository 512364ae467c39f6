"""Arranges tensors in a tree by the levels of their names, with totals on each branch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ckptscope.core.documents import Json
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor, elements_in
from ckptscope.model.collapsing import collapse_names

Entry = tuple[list[str], Tensor]  # the levels of a name, and its tensor
Branches = dict[str, list[Entry]]  # by the name of a child


class Node:
    """A level of the names. It may be a tensor and a parent at once.

    Children are worked out when asked for, so the top of a huge tree prints at once. A collapsed
    node stands for `repeat` identical siblings, and its totals and its children's cover them all.
    """

    def __init__(
        self,
        manifest: Manifest,
        path: list[str],
        entries: list[Entry],
        collapse: bool,
        repeat: int = 1,
    ) -> None:
        self.path = path
        self.repeat = repeat
        self._manifest = manifest
        self._entries = entries
        self._collapse = collapse

    @property
    def name(self) -> str:
        """The last level of its path. The root's is empty."""
        if not self.path:
            return ""
        return self.path[-1]

    @property
    def tensor(self) -> Tensor | None:
        """The tensor whose name ends at this level, if there is one."""
        depth = len(self.path)
        for path, tensor in self._entries:
            if len(path) == depth:
                return tensor
        return None

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors at and under it."""
        return [tensor for _, tensor in self._entries]

    @property
    def elements(self) -> int:
        """The elements at and under it."""
        return elements_in(self.tensors)

    @property
    def parameters(self) -> int:
        """The parameters at and under it."""
        if not self._manifest.recounts:
            return self.elements
        return sum(map(self._manifest.parameters_of, self.tensors))

    @property
    def children(self) -> list["Node"]:
        """The nodes of the next level."""
        depth = len(self.path)
        branches: Branches = defaultdict(list)
        for entry in self._entries:
            path, _ = entry
            if len(path) > depth:
                branches[path[depth]].append(entry)
        if self._collapse:
            return list(self._collapsed_children(branches))
        return [self._child(name, entries) for name, entries in branches.items()]

    def _child(self, name: str, entries: list[Entry], repeat: int = 1) -> "Node":
        return Node(self._manifest, [*self.path, name], entries, self._collapse, repeat)

    def _collapsed_children(self, branches: Branches) -> Iterator["Node"]:
        for names in self._identical_siblings(branches):
            for family in collapse_names(names):
                entries = [entry for at in family.members for entry in branches[names[at]]]
                yield self._child(family.label_among(names), entries, repeat=len(family.members))

    def _identical_siblings(self, branches: Branches) -> Iterator[list[str]]:
        """Yield each set of children whose names are of one family, and whose tensors are alike."""
        names = list(branches)
        below = len(self.path) + 1
        for family in collapse_names(names):
            by_structure: dict[object, list[str]] = defaultdict(list)
            for at in family.members:
                entries = branches[names[at]]
                structure = frozenset(
                    (*path[below:], tensor.dtype, tensor.shape) for path, tensor in entries
                )
                by_structure[structure].append(names[at])
            yield from by_structure.values()

    def to_json(self, depth: int | None) -> Json:
        """Return it with `depth` levels of children, or with all of them."""
        return {
            "name": self.name,
            "path": ".".join(self.path),
            "repeat": self.repeat,
            "tensors": len(self._entries),
            "elements": self.elements,
            "parameters": self.parameters,
            "tensor": self._tensor_json(),
            "children": self._children_json(depth),
        }

    def _tensor_json(self) -> Json | None:
        tensor = self.tensor
        if tensor is None:
            return None
        return {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape)}

    def _children_json(self, depth: int | None) -> list[Json]:
        if depth == 0:
            return []
        if depth is not None:
            depth -= 1
        return [child.to_json(depth) for child in self.children]


def build_tree(
    manifest: Manifest, tensors: Sequence[Tensor], node: str | None, collapse: bool
) -> Node:
    """Return the root of the tree that these tensors' names form.

    Args:
        manifest: The one that lists them.
        tensors: Those to put in the tree.
        node: The path of the level to make the root, with dots or slashes.
        collapse: Whether identical numbered siblings become one node.

    Raises:
        UsageError: No tensor is at or under `node`.
    """
    entries = [(tensor.path, tensor) for tensor in tensors]
    if not node:
        return Node(manifest, [], entries, collapse)
    for spelling in (node, node.replace("/", ".")):
        if root := _level_named(spelling.strip("."), entries):
            below = [(path, tensor) for path, tensor in entries if path[: len(root)] == root]
            return Node(manifest, root, below, collapse)
    levels = node.replace("/", ".").count(".") + 1
    depths = range(1, levels + 3)  # suggest nodes that are up to two levels deeper
    known = (".".join(path[:depth]) for path, _ in entries for depth in depths)
    raise UsageError(f"{manifest.path} has no node {node!r}", did_you_mean(node, known, "nodes"))


def _level_named(name: str, entries: Sequence[Entry]) -> list[str] | None:
    """Return the path whose levels make a dotted name. A level of Keras's may have a dot itself."""
    for path, _ in entries:
        if f"{'.'.join(path)}.".startswith(f"{name}."):
            for depth in range(1, len(path) + 1):
                if ".".join(path[:depth]) == name:
                    return path[:depth]
    return None
