"""Names as a hierarchy, with totals on each branch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import did_you_mean
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor, elements_in
from ckptscope.model.collapsing import collapse_names

Entry = tuple[list[str], Tensor]


class Node:
    """A level of the names. It may be a tensor and a parent at once.

    Children are worked out when asked for, so the top of a huge tree prints at once. A folded node
    stands for `repeat` identical siblings, and its totals and its children's cover them all.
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
        return self.path[-1] if self.path else ""

    @property
    def tensor(self) -> Tensor | None:
        depth = len(self.path)
        return next((tensor for path, tensor in self._entries if len(path) == depth), None)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, tensor in self._entries]

    @property
    def elements(self) -> int:
        return elements_in(self.tensors)

    @property
    def parameters(self) -> int:
        if not self._manifest.recounts:
            return self.elements
        return sum(map(self._manifest.parameters_of, self.tensors))

    @property
    def children(self) -> list["Node"]:
        depth = len(self.path)
        branches: dict[str, list[Entry]] = defaultdict(list)
        for entry in self._entries:
            if len(entry[0]) > depth:
                branches[entry[0][depth]].append(entry)
        found = (
            self._folded(branches) if self._collapse else ((n, e, 1) for n, e in branches.items())
        )
        return [
            Node(self._manifest, [*self.path, name], entries, self._collapse, repeat)
            for name, entries, repeat in found
        ]

    def _folded(self, branches: dict[str, list[Entry]]) -> Iterator[tuple[str, list[Entry], int]]:
        names, below = list(branches), len(self.path) + 1
        for family in collapse_names(names):
            alike: dict[object, list[str]] = defaultdict(list)
            for name in (names[at] for at in family.members):
                shapes = ((*path[below:], t.dtype, t.shape) for path, t in branches[name])
                alike[frozenset(shapes)].append(name)
            for twins in alike.values():
                for layers in collapse_names(twins):
                    members = [twins[at] for at in layers.members]
                    label = layers.label if len(members) > 1 else members[0]
                    yield (
                        label,
                        [entry for name in members for entry in branches[name]],
                        len(members),
                    )

    def to_json(self, depth: int | None) -> dict[str, Any]:
        tensor = self.tensor
        deeper = None if depth is None else depth - 1
        return {
            "name": self.name,
            "path": ".".join(self.path),
            "repeat": self.repeat,
            "tensors": len(self._entries),
            "elements": self.elements,
            "parameters": self.parameters,
            "tensor": tensor
            and {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape)},
            "children": [] if depth == 0 else [child.to_json(deeper) for child in self.children],
        }


def build_tree(
    manifest: Manifest, tensors: Sequence[Tensor], node: str | None, collapse: bool
) -> Node:
    entries = [(tensor.path, tensor) for tensor in tensors]
    if not node:
        return Node(manifest, [], entries, collapse)
    for spelling in (node, node.replace("/", ".")):
        path = spelling.strip(".").split(".")
        if below := [entry for entry in entries if entry[0][: len(path)] == path]:
            return Node(manifest, path, below, collapse)
    known = (".".join(full[:depth]) for full, _ in entries for depth in range(1, len(path) + 3))
    raise UsageError(f"{manifest.path} has no node {node!r}", did_you_mean(node, known, "nodes"))
