"""GraphProto: the nodes, and every tensor wherever it is kept."""

import re
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import DamageError, over_limit, too_many_tensors
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.core.tensors import Attribute, Encoding, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.ports import read_port
from ckptscope.formats.onnx.schema import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    ValueInfoProto,
)
from ckptscope.formats.onnx.tensors import TensorReader
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Field, Wire, signed

# Standard operators whose attributes hold tensors or graphs, or tell how a weight is applied.
_ATTRIBUTES_MATTER = frozenset(
    {"", "Constant", "If", "Loop", "Scan", "SequenceMap", "Gemm", "DequantizeLinear", "Conv",
     "ConvTranspose", "ConvInteger", "QLinearConv", "DeformConv", "BatchNormalization",
     "LayerNormalization", "InstanceNormalization", "GroupNormalization", "RMSNormalization",
     "LSTM", "GRU", "RNN"}
)  # fmt: skip
# The attributes in which `ai.onnx.ml` keeps what scikit-learn and its kin have learned.
_LEARNED_ATTRIBUTES = frozenset(
    {"coefficients", "intercepts", "support_vectors", "rho", "prob_a", "prob_b", "nodes_values",
     "class_weights", "target_weights", "base_values", "offset", "scale", "imputed_value_floats"}
)  # fmt: skip
_MOST_SETTING_BYTES = 256  # a longer attribute is data, and no setting
_MANY_TENSORS = 50_000  # from here on, it pays to count the rest before reading them
# A Constant's plain attributes, by field: the dtype, the encoding, and whether it is a list.
_PLAIN_VALUES = {
    AttributeProto.F: ("float32", Encoding.RAW, False),
    AttributeProto.I: ("int64", Encoding.VARINTS, False),
    AttributeProto.S: ("string", Encoding.STRINGS, False),
    AttributeProto.FLOATS: ("float32", Encoding.RAW, True),
    AttributeProto.INTS: ("int64", Encoding.VARINTS, True),
    AttributeProto.STRINGS: ("string", Encoding.STRINGS, True),
}
_TENSOR_ATTRIBUTES = {
    AttributeProto.T: TensorReader.dense,
    AttributeProto.TENSORS: TensorReader.dense,
    AttributeProto.SPARSE_TENSOR: TensorReader.sparse,
    AttributeProto.SPARSE_TENSORS: TensorReader.sparse,
}
_EXPORTER_KEYS = {
    "pkg.torch.onnx.name_scopes": "scopes",
    "pkg.torch.onnx.class_hierarchy": "classes",
}
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"


class Node:
    __slots__ = ("attributes", "domain", "facts", "inputs", "name", "op", "outputs")

    def __init__(self) -> None:
        self.name = self.op = self.domain = ""
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.attributes: dict[str, Attribute] = {}  # those that are small settings
        self.facts: dict[str, list[str]] = {}  # the exporter's notes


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
            if number == GraphProto.NODE:
                self._read_node(first, last, site, depth)
            elif number == GraphProto.INITIALIZER:
                self.held.append(Held(self.tensors.dense(first, last), site or "initializer"))
            elif number == GraphProto.SPARSE_INITIALIZER:
                self.held.append(Held(self.tensors.sparse(first, last), site or "sparse"))
            elif number == GraphProto.VALUE_INFO:
                self._read_provenance(first, last)
            elif number in (GraphProto.INPUT, GraphProto.OUTPUT) and not site:
                ports = self.inputs if number == GraphProto.INPUT else self.outputs
                ports.append(read_port(self._wire, first, last))
            if number == GraphProto.INITIALIZER and len(self.held) == _MANY_TENSORS:
                self._refuse_too_many(last, end)
            if len(self.nodes) + len(self.held) > 2 * MAX_TENSORS:
                raise over_limit(self._wire.source, f"over {2 * MAX_TENSORS:,} nodes and tensors")

    def _refuse_too_many(self, start: int, end: int) -> None:
        count = len(self.held)
        with suppress(DamageError):  # reading on will say what is wrong
            for field in self._wire.fields(start, end):
                count += field[0] == GraphProto.INITIALIZER
                if count > MAX_TENSORS:
                    break
        if count > MAX_TENSORS:
            self.held.clear()
            raise too_many_tensors(self._wire.source)

    def read_function(self, start: int, end: int) -> None:
        for number, kind, first, last in self._wire.fields(start, end):
            if number == FunctionProto.NODE and kind == DELIMITED:
                self._read_node(first, last, "function", 1)

    def _read_node(self, start: int, end: int, site: str, depth: int) -> None:
        wire, node = self._wire, Node()
        deferred = []
        for number, kind, first, last in wire.fields(start, end):
            if number == NodeProto.INPUT:
                node.inputs.append(wire.text(first, last))
            elif number == NodeProto.OUTPUT:
                node.outputs.append(wire.text(first, last))
            elif number == NodeProto.NAME:
                node.name = wire.text(first, last)
            elif number == NodeProto.OP_TYPE:
                node.op = wire.text(first, last)
            elif number == NodeProto.ATTRIBUTE and kind == DELIMITED:
                if node.op in _ATTRIBUTES_MATTER:
                    self._read_attribute(first, last, node, site, depth)
                else:
                    deferred.append((first, last))
            elif number == NodeProto.DOMAIN:
                node.domain = wire.text(first, last)
            elif number == NodeProto.METADATA_PROPS and kind == DELIMITED:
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
        settings: list[Field] = []
        is_constant = node.op == "Constant"
        output = node.outputs[0] if node.outputs else node.name
        for field in self._wire.fields(start, end):
            number, kind, first, last = field
            if number == AttributeProto.NAME:
                name = self._wire.text(first, last)
            elif is_constant and number in _PLAIN_VALUES:
                runs.append(field)
            elif number in _PLAIN_VALUES:
                settings.append(field)
            elif number in (AttributeProto.G, AttributeProto.GRAPHS) and kind == DELIMITED:
                self.read_graph(first, last, site or "subgraph", depth + 1)
            elif number in _TENSOR_ATTRIBUTES and kind == DELIMITED:
                label = output if is_constant else f"{output}.{name}"
                tensor = _TENSOR_ATTRIBUTES[number](self.tensors, first, last, label)
                self.held.append(Held(tensor, site or "constant"))
        if runs:
            self.held.append(Held(self._plain_constant(output, runs), site or "constant"))
        elif settings and name in _LEARNED_ATTRIBUTES and settings[0][0] == AttributeProto.FLOATS:
            learned = self._plain_constant(f"{node.name or output}.{name}", settings)
            self.held.append(Held(learned, site or "attribute"))
        elif settings and end - start <= _MOST_SETTING_BYTES:
            self._keep_setting(node, name, settings)

    def _keep_setting(self, node: Node, name: str, runs: list[Field]) -> None:
        wire, (number, kind, first, last) = self._wire, runs[0]
        if number == AttributeProto.I and kind == VARINT:
            node.attributes[name] = signed(first)
        elif number == AttributeProto.INTS:
            node.attributes[name] = tuple(item for run in runs for item in wire.integers(*run[1:]))
        elif number == AttributeProto.S:
            node.attributes[name] = wire.text(first, last)
        elif number == AttributeProto.F and last - first == 4:
            node.attributes[name] = float(f"{struct.unpack('<f', wire.data(first, last))[0]:.7g}")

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
            if number == ValueInfoProto.NAME:
                name = wire.text(first, last)
            elif number == ValueInfoProto.METADATA_PROPS and kind == DELIMITED:
                key, value = wire.pair(first, last)
                if key == _FOLDED_FROM:
                    self.folded_from[name] = _quoted_items(value)


def _quoted_items(text: str) -> list[str]:
    """The strings of a Python list's `repr`."""
    return re.findall(r"'([^']*)'", text)
