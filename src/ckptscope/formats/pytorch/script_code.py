"""Reads what the classes in a TorchScript archive's source files declare. Nothing is run."""

import re
from collections.abc import Callable
from typing import NamedTuple

_CLASS = re.compile(
    r"^class (?P<name>\w+)\(Module\):\n  __parameters__ = \[(?P<parameters>.*)\]"
    r"(?P<body>(?:\n  .*)*)",
    re.M,
)
_NUMBER = r"(\d+\.\d*(?:e-\d+)?|\d+e-\d+)"
_SCRIPTED_EPSILON = re.compile(rf"^  eps : Final\[float\] = {_NUMBER}$", re.M)
_TRACED_EPSILON = re.compile(rf"torch\.batch_norm\((?:[\w.-]+, ){{7}}{_NUMBER}, ")


class ScriptClass(NamedTuple):
    """What a module's code says of it, and its pickle doesn't.

    Attributes:
        parameters: Which of its tensors are parameters, and not buffers.
        epsilon: That of a norm, which scripting and tracing both turn into a constant.
    """

    parameters: frozenset[str]
    epsilon: float | None


class ScriptCode:
    """An archive's source files, each of which is read when one of its classes is first needed."""

    def __init__(self, read_member: Callable[[str], bytes]) -> None:
        self._read_member = read_member
        self._classes_by_module: dict[str, dict[str, ScriptClass]] = {}

    def find_class(self, class_name: str) -> ScriptClass | None:
        """Return what a class declares; None where its code is missing."""
        module, _, name = class_name.rpartition(".")
        if module not in self._classes_by_module:
            code = self._read_member(f"code/{module.replace('.', '/')}.py")
            self._classes_by_module[module] = _classes_in(code.decode(errors="replace"))
        return self._classes_by_module[module].get(name)


def _classes_in(code: str) -> dict[str, ScriptClass]:
    classes = {}
    for found in _CLASS.finditer(code):
        parameters = frozenset(re.findall(r'"([^"]*)"', found["parameters"]))
        classes[found["name"]] = ScriptClass(parameters, _epsilon_in(found["body"]))
    return classes


def _epsilon_in(body: str) -> float | None:
    stated = {*_SCRIPTED_EPSILON.findall(body), *_TRACED_EPSILON.findall(body)}
    if len(stated) != 1:
        return None
    return float(stated.pop())
