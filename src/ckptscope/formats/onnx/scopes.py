"""Reads which torch module a node came from, as each of torch's exporters records it.

The dynamo exporter notes each enclosing module's path and class. The legacy exporter only names
the node after the modules that were being called, its scopes: `/encoder/layers.0/fc/MatMul`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from ckptscope.core.limits import MAX_DEPTH
from ckptscope.formats.onnx.graph import Node

_LONGEST_NAME = 2000
_FUSIONS = re.compile(r"/[A-Za-z]+Fusion(_token_\d+)?/?$")  # ONNX Runtime adds this to a name
_NUMBERS = re.compile(r"(\.\d+)+(_\d+)?")
_INNERMOST_MODULE = -2  # among the dynamo exporter's notes, whose last is of the operation
_LIBRARIES = ("torch.nn.", "transformers.")


def module_of(node: Node) -> str | None:
    """Return the path of a node's module, which is empty for the root; None if it isn't known."""
    if len(node.scopes) > 1:
        return node.scopes[_INNERMOST_MODULE]
    if node.scopes or not node.name.startswith("/") or len(node.name) > _LONGEST_NAME:
        return None
    scopes, _, _ = _FUSIONS.sub("", node.name).rpartition("/")
    return _path_of(scopes)


@lru_cache(maxsize=1024)  # a module has many nodes
def _path_of(scopes: str) -> str:
    path: list[str] = []
    for scope in scopes.split("/")[1:]:
        # A numbered child repeats its parent's name: /mlp/mlp.0/
        if path and scope.startswith(path[-1]) and _NUMBERS.fullmatch(scope, len(path[-1])):
            path.pop()
        path.append(scope)
    return ".".join(path)


def class_of(node: Node) -> str:
    """Return the name of the class of a node's module, which is empty if it isn't known."""
    return leaf_of(_full_class_of(node))


def is_library_layer(node: Node) -> bool:
    """Return whether the module's class is from a library that names parameters as torch does."""
    return _full_class_of(node).startswith(_LIBRARIES)


def _full_class_of(node: Node) -> str:
    if len(node.classes) > 1:
        return node.classes[_INNERMOST_MODULE]
    return ""


def parent_of(path: str) -> str:
    """Return a dotted path without its last level."""
    return path.rpartition(".")[0]


def leaf_of(path: str) -> str:
    """Return the last level of a dotted path."""
    return path.rpartition(".")[2]


def within(module: str, name: str) -> str:
    """Return the dotted path of something that a module holds."""
    if module:
        return f"{module}.{name}"
    return name


def parents_among(modules: Iterable[str]) -> set[str]:
    """Return every module that encloses one of these, at any depth."""
    parents = set()
    for module in filter(None, modules):
        parts = module.split(".", MAX_DEPTH)
        for depth in range(len(parts)):
            parents.add(".".join(parts[:depth]))
    return parents


def first_call(module: str) -> str:
    """Return a scope without the number that tells a later call from the first, as in `fc_1`."""
    return re.sub(r"_\d+$", "", module)


def is_repeated_call(path: str, earlier: str) -> bool:
    """Return whether a path is an earlier one, apart from the numbers of later calls."""
    parts = path.split(".")
    earlier_parts = earlier.split(".")
    if len(parts) != len(earlier_parts):
        return False
    pairs = zip(parts, earlier_parts, strict=True)
    return all(earlier_part in (part, first_call(part)) for part, earlier_part in pairs)


def is_abridgement(module: str, full: str) -> bool:
    """Return whether a scope is a full path with some parents left out, or with none.

    Scopes leave out the modules whose `forward` was not called, such as a ModuleDict.
    """
    if leaf_of(module) != leaf_of(full):
        return False
    remaining = iter(full.split("."))  # `in` consumes it, so the levels must come in order
    return all(part in remaining for part in module.split("."))


class FullPaths:
    """Puts back the levels that scopes leave out, where a neighbour's stored name shows them."""

    def __init__(self, known: Iterable[tuple[str, str]]) -> None:
        """Learn from some nodes' scopes, each paired with the module that its parameter names."""
        self._paths_by_scope: dict[str, set[str]] = defaultdict(set)
        # For a scope, the true parents of the modules that are called in it.
        self._parents_by_caller: dict[str, set[str]] = defaultdict(set)
        for scope, full in set(known):
            if is_abridgement(scope, full):
                self._learn(scope, full)

    def _learn(self, scope: str, full: str) -> None:
        """Pair a scope and each of its parents with their full paths, from the inside out."""
        while scope and full and full not in self._paths_by_scope[scope]:
            if leaf_of(full) == leaf_of(scope):
                self._paths_by_scope[scope].add(full)
                scope = parent_of(scope)
                self._parents_by_caller[scope].add(parent_of(full))
            full = parent_of(full)

    def of(self, scope: str) -> str:
        """Return a module's path, with the levels that are known to be left out of its scope."""
        parts = scope.split(".", MAX_DEPTH)
        for depth in range(len(parts), 0, -1):
            paths = self._paths_by_scope.get(".".join(parts[:depth]), set())
            if len(paths) > 1:
                return scope
            if paths:
                return ".".join([*paths, *parts[depth:]])
        return scope

    def hidden_parents_near(self, scope: str) -> list[str]:
        """Return the parents that scopes leave out for modules that are called beside this one."""
        if self._paths_by_scope.get(scope):
            return []
        parts = scope.split(".", MAX_DEPTH)
        for depth in reversed(range(len(parts))):
            caller = ".".join(parts[:depth])
            if not caller or self._paths_by_scope.get(caller):
                parents = self._parents_by_caller.get(caller, set())
                return sorted(parents - {self.of(caller)})
        return []
