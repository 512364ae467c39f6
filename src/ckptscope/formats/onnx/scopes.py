"""The torch module that a node came from, as each of torch's exporters records it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from ckptscope.formats.onnx.graph import Node

_LONGEST_NAME = 2000
_FUSIONS = re.compile(r"/[A-Za-z]+Fusion(_token_\d+)?/?$")  # ONNX Runtime adds this to a name
_NUMBERS = re.compile(r"(\.\d+)+(_\d+)?")


def module_of(node: Node) -> str | None:
    """The module's dotted path; the root's is empty."""
    if scopes := node.facts.get("scopes"):
        return str(scopes[-2]) if len(scopes) > 1 else None
    if not node.name.startswith("/") or len(node.name) > _LONGEST_NAME:
        return None
    return _path_of(_FUSIONS.sub("", node.name).rpartition("/")[0])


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
    """The module's class, which only the dynamo exporter records."""
    classes = node.facts.get("classes", ())
    return str(classes[-2]).rpartition(".")[2] if len(classes) > 1 else ""


def is_library_layer(node: Node) -> bool:
    """Return whether the module's class is from a library that names parameters as torch does."""
    classes = node.facts.get("classes", ())
    return len(classes) > 1 and classes[-2].startswith(("torch.nn.", "transformers."))


def within(module: str, name: str) -> str:
    """Return the dotted path of something that a module holds."""
    return f"{module}.{name}" if module else name


def first_call(module: str) -> str:
    """Return a scope without the number that tells a later call from the first."""
    return re.sub(r"_\d+$", "", module)


def parents_among(modules: Iterable[str]) -> set[str]:
    return {
        ".".join(parts[:depth])
        for parts in (module.split(".", 100) for module in modules if module)
        for depth in range(len(parts))
    }


def is_repeated_call(module: str, earlier: str) -> bool:
    """A module's second call is recorded as `name_1`."""
    parts, earlier_parts = module.split("."), earlier.split(".")
    return len(parts) == len(earlier_parts) and all(
        first in (part, first_call(part)) for part, first in zip(parts, earlier_parts, strict=True)
    )


def is_abridgement(module: str, full: str) -> bool:
    """Scopes leave out the modules whose `forward` was not called, such as a ModuleDict."""
    parts, full_parts = module.split("."), full.split(".")
    remaining = iter(full_parts)
    return parts[-1] == full_parts[-1] and all(part in remaining for part in parts)


class WholePaths:
    """Puts back the levels that scopes leave out, where a neighbour's stored name shows them."""

    def __init__(self, known: Iterable[tuple[str, str]]) -> None:
        """`known` has the scopes of some nodes, and the modules that their parameters name."""
        self._wholes: dict[str, set[str]] = defaultdict(set)
        # For a scope, the true parents of the modules that are called in it.
        self._homes: dict[str, set[str]] = defaultdict(set)
        for module, full in (pair for pair in set(known) if is_abridgement(*pair)):
            while module and full and full not in self._wholes[module]:
                if f".{full}".endswith(f".{module.rpartition('.')[2]}"):
                    self._wholes[module].add(full)
                    module = module.rpartition(".")[0]
                    self._homes[module].add(full.rpartition(".")[0])
                full = full.rpartition(".")[0]

    def hidden_parents_near(self, module: str) -> list[str]:
        """Return the parents that scopes leave out for modules that are called beside this one."""
        if self._wholes.get(module):
            return []
        parts = module.split(".", 100)
        for depth in reversed(range(len(parts))):
            caller = ".".join(parts[:depth])
            if not caller or self._wholes.get(caller):
                return sorted(self._homes.get(caller, set()) - {self.of(caller)})
        return []

    def of(self, module: str) -> str:
        """Return the module's path, with the levels that are known to be left out."""
        parts = module.split(".", 100)
        for depth in range(len(parts), 0, -1):
            if wholes := self._wholes.get(".".join(parts[:depth])):
                return ".".join([*wholes, *parts[depth:]]) if len(wholes) == 1 else module
        return module
