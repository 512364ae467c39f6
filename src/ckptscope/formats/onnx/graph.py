"""GraphProto: the nodes, and every tensor wherever it is kept."""

import re
from typing import Any, NamedTuple

from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.tensors import TensorReader, dtype_of
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Field, Wire, signed
from ckptscope.model.dtypes import DTYPES
from ckptscope.model.errors import over_limit
from ckptscope.model.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.model.tensors import Encoding, Tensor

# Standard operators whose attributes hold tensors or graphs, or tell a weight's layout.
_ATTRIBUTES_MATTER = frozenset(
    {"", "Constant", "If", "Loop", "Scan", "SequenceMap", "Gemm", "MatMulNBits", "MatMulBnb4"}
)
# A Constant's plain attributes, by field: the dtype, the encoding, and whether it is a list.
_PLAIN_VALUES = {
    2: ("float32", Encoding.RAW, False),
    3: ("int64", Encoding.VARINTS, False),
    4: ("string", Encoding.STRINGS, False),
    7: ("float32", Encoding.RAW, True),
    8: ("int64", Encoding.VARINTS, True),
    9: ("string", Encoding.STRINGS, True),
}
_EXPORTER_KEYS = {
    "pkg.torch.onnx.name_scopes": "scopes",
    "pkg.torch.onnx.class_hierarchy": "classes",
}
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


class Node:
    __slots__ = ("domain", "facts", "inputs", "name", "op", "outputs")

    def __init__(self) -> None:
        self.name = self.op = self.domain = ""
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.facts: dict[str, Any] = {}  # integer attributes, and the exporter's notes


class Held(NamedTuple):
    tensor: Tensor
    site: str


class Graph:
    """A model's graphs and functions, flattened."""

    def __init__(self, wire: Wire, contents: Contents) -> None:
        self._wire = wire
        self.tensors = TensorReader(wire, contents)
        self.nodes: list[Node] = []
        self.held: list[Held] = []
        self.inputs: list[dict[str, Any]] = []
        self.outputs: list[dict[str, Any]] = []
        self.folded_from: dict[str, list[str]] = {}

    def read_graph(self, start: int, end: int, site: str = "", depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise over_limit(self._wire.source, f"graphs nested more than {MAX_DEPTH} deep")
        for number, kind, first, last in self._wire.fields(start, end):
            if kind != DELIMITED:
                continue
            if number == 1:
                self._read_node(first, last, site, depth)
            elif number == 5:
                self.held.append(Held(self.tensors.dense(first, last), site or "initializer"))
            elif number == 15:
                self.held.append(Held(self.tensors.sparse(first, last), site or "sparse"))
            elif number == 13:
                self._read_provenance(first, last)
            elif number in (11, 12) and not site:
                (self.inputs if number == 11 else self.outputs).append(self._port(first, last))
            if len(self.nodes) + len(self.held) > 2 * MAX_TENSORS:
                raise over_limit(self._wire.source, f"over {2 * MAX_TENSORS:,} nodes and tensors")

    def read_function(self, start: int, end: int) -> None:
        for number, kind, first, last in self._wire.fields(start, end):
            if number == 7 and kind == DELIMITED:
                self._read_node(first, last, "function", 1)

    def _read_node(self, start: int, end: int, site: str, depth: int) -> None:
        wire, node = self._wire, Node()
        deferred = []
        for number, kind, first, last in wire.fields(start, end):
            if number == 1:
                node.inputs.append(wire.text(first, last))
            elif number == 2:
                node.outputs.append(wire.text(first, last))
            elif number == 3:
                node.name = wire.text(first, last)
            elif number == 4:
                node.op = wire.text(first, last)
            elif number == 5 and kind == DELIMITED:
                if node.op in _ATTRIBUTES_MATTER:
                    self._read_attribute(first, last, node, site, depth)
                else:
                    deferred.append((first, last))
            elif number == 7:
                node.domain = wire.text(first, last)
            elif number == 9 and kind == DELIMITED:
                key, value = wire.pair(first, last)
                if key in _EXPORTER_KEYS:
                    node.facts[_EXPORTER_KEYS[key]] = _quoted_items(value)
        if node.domain not in ("", "ai.onnx"):  # another domain's operator may hold anything
            for first, last in deferred:
                self._read_attribute(first, last, node, site, depth)
        if node.op or node.outputs:
            self.nodes.append(node)

    def _read_attribute(self, start: int, end: int, node: Node, site: str, depth: int) -> None:
        name = ""
        runs: list[Field] = []
        is_constant = node.op == "Constant"
        output = node.outputs[0] if node.outputs else node.name
        for field in self._wire.fields(start, end):
            number, kind, first, last = field
            if number == 1:
                name = self._wire.text(first, last)
            elif is_constant and number in _PLAIN_VALUES:
                runs.append(field)
            elif number == 3 and kind == VARINT and name in ("transB", "K", "N"):
                node.facts[name] = signed(first)
            elif number in (6, 11) and kind == DELIMITED:
                self.read_graph(first, last, site or "subgraph", depth + 1)
            elif number in (5, 10, 22, 23) and kind == DELIMITED:
                read = self.tensors.dense if number < 22 else self.tensors.sparse
                tensor = read(first, last, output if is_constant else f"{output}.{name}")
                self.held.append(Held(tensor, site or "constant"))
        if runs:
            self.held.append(Held(self._plain_constant(output, runs), site or "constant"))

    def _plain_constant(self, name: str, runs: list[Field]) -> Tensor:
        dtype, encoding, is_list = _PLAIN_VALUES[runs[0][0]]
        if encoding is Encoding.VARINTS:
            count = sum(len(self._wire.integers(*run[1:])) for run in runs)
        elif encoding is Encoding.RAW:
            count = sum(max(0, last - first) for _, _, first, last in runs) // 4
        else:
            count = len(runs)
        return self.tensors.from_runs(
            name, DTYPES[dtype], (count,) if is_list else (), runs, encoding
        )

    def _read_provenance(self, start: int, end: int) -> None:
        wire = self._wire
        if end - start < len(_FOLDED_FROM) or _FOLDED_FROM.encode() not in wire.data(start, end):
            return
        name = ""
        for number, kind, first, last in wire.fields(start, end):
            if number == 1:
                name = wire.text(first, last)
            elif number == 4 and kind == DELIMITED:
                key, value = wire.pair(first, last)
                if key == _FOLDED_FROM:
                    self.folded_from[name] = _quoted_items(value)

    def _port(self, start: int, end: int) -> dict[str, Any]:
        """An input or output. Only a tensor has a dtype and a shape."""
        port: dict[str, Any] = {"name": "", "dtype": None, "shape": None}
        for _, _, first, last in self._nested(start, end, 1):
            port["name"] = self._wire.text(first, last)
        for _, _, element_type, _ in self._nested(start, end, 2, 1, 1):
            port["dtype"] = dtype_of(element_type)
        for _, _, first, last in self._nested(start, end, 2, 1, 2):
            port["shape"] = [self._dimension(*dim[2:]) for dim in self._nested(first, last, 1)]
        return port

    def _dimension(self, start: int, end: int) -> int | str | None:
        for number, kind, first, last in self._wire.fields(start, end) if end else ():
            if number in (1, 2):
                return signed(first) if kind == VARINT else self._wire.text(first, last)
        return None

    def _nested(self, start: int, end: int, *numbers: int) -> list[Field]:
        """The fields at the end of a path of field numbers."""
        found = [field for field in self._wire.fields(start, end) if field[0] == numbers[0]]
        if len(numbers) == 1:
            return found
        messages = [(first, last) for _, kind, first, last in found if kind == DELIMITED]
        return [field for message in messages for field in self._nested(*message, *numbers[1:])]


def _quoted_items(text: str) -> list[str]:
    """The strings of a Python list's `repr`."""
    return re.findall(r"'([^']*)'", text)
