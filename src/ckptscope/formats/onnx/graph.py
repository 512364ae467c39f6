"""Reads a graph: its nodes, its inputs and outputs, and every tensor wherever it is kept."""

import re
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from ckptscope.core.dtypes import DTYPES
from ckptscope.core.errors import DamageError, nested_too_deep, over_limit, too_many_tensors
from ckptscope.core.limits import MAX_DEPTH, MAX_TENSORS
from ckptscope.core.tensors import Attribute, Encoding, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.schema import (
    STANDARD_DOMAINS,
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
)
from ckptscope.formats.onnx.tensors import TensorReader, dtype_of
from ckptscope.formats.protobuf import DELIMITED, VARINT, Field, Wire, signed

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
_MOST_NODES_AND_TENSORS = 2 * MAX_TENSORS
_MOST_SETTING_BYTES = 256  # a longer attribute is data, not a setting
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
_GRAPH_ATTRIBUTES = (AttributeProto.G, AttributeProto.GRAPHS)
_FLOAT = struct.Struct("<f")

# The keys of the notes that torch's dynamo exporter leaves on nodes and values.
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_CLASSES_KEY = "pkg.torch.onnx.class_hierarchy"
_FOLDED_FROM_KEY = "pkg.onnxscript.optimizer.folded_from"

# The paths of field numbers that lead from a value's declaration to its dtype and its shape.
_TENSOR_TYPE_PATH = (ValueInfoProto.TYPE, TypeProto.TENSOR_TYPE)
_DTYPE_PATH = (*_TENSOR_TYPE_PATH, TypeProto.Tensor.ELEM_TYPE)
_SHAPE_PATH = (*_TENSOR_TYPE_PATH, TypeProto.Tensor.SHAPE)
_SIZE_FIELDS = (TensorShapeProto.Dimension.DIM_VALUE, TensorShapeProto.Dimension.DIM_PARAM)


class Node:
    """One use of an operator.

    Attributes:
        name: Its name, which may be empty.
        op: The operator's name.
        domain: The operator's domain.
        inputs: The names of the values that it takes. One that is left out is empty.
        outputs: The names of the values that it makes.
        attributes: Those that are small settings.
        scopes: The paths of the torch modules that it lies in, outermost first, and then the name
            of its operation. Only the dynamo exporter records them.
        classes: The class of each of those modules, and then the operation's.
    """

    __slots__ = ("attributes", "classes", "domain", "inputs", "name", "op", "outputs", "scopes")

    def __init__(self) -> None:
        self.name = ""
        self.op = ""
        self.domain = ""
        self.inputs: list[str] = []
        self.outputs: list[str] = []
        self.attributes: dict[str, Attribute] = {}
        self.scopes: tuple[str, ...] = ()
        self.classes: tuple[str, ...] = ()

    def input_at(self, position: int | None) -> str | None:
        """Return the name of an input; None if it is left out, or there is no position."""
        if position is None or position >= len(self.inputs):
            return None
        return self.inputs[position] or None


class StoredTensor(NamedTuple):
    """A tensor, and the part of the model that stores it."""

    tensor: Tensor
    site: str  # as `GraphFacts.site`


class Graph:
    """All of a model's graphs and functions, flattened into one.

    Attributes:
        tensor_reader: Reads its tensors, and knows their data files.
        nodes: Its nodes, with those of each subgraph before the node that runs it.
        stored: Its tensors, in the file's order.
        inputs: The name, dtype and shape of each of the main graph's inputs.
        outputs: The same, for its outputs.
        folded_from: For a value that the exporter computed, the names of those it started from.
    """

    def __init__(self, wire: Wire, contents: Contents) -> None:
        self._wire = wire
        self.tensor_reader = TensorReader(wire, contents)
        self.nodes: list[Node] = []
        self.stored: list[StoredTensor] = []
        self.inputs: list[dict[str, Any]] = []
        self.outputs: list[dict[str, Any]] = []
        self.folded_from: dict[str, tuple[str, ...]] = {}

    def read_graph(self, start: int, end: int, site: str = "", depth: int = 0) -> None:
        """Add what a GraphProto holds. `site` is empty for the main graph."""
        wire = self._wire
        if depth > MAX_DEPTH:
            raise nested_too_deep(wire.source, "graphs")
        for number, kind, first, last in wire.fields(start, end):
            if kind != DELIMITED:
                continue
            if number == GraphProto.NODE:
                self._read_node(first, last, site, depth)
            elif number == GraphProto.INITIALIZER:
                tensor = self.tensor_reader.dense(first, last)
                self.stored.append(StoredTensor(tensor, site or "initializer"))
                if len(self.stored) == _MANY_TENSORS:
                    self._refuse_too_many(last, end)
            elif number == GraphProto.SPARSE_INITIALIZER:
                tensor = self.tensor_reader.sparse(first, last)
                self.stored.append(StoredTensor(tensor, site or "sparse"))
            elif number == GraphProto.VALUE_INFO:
                self._read_folded_from(first, last)
            elif number == GraphProto.INPUT and not site:
                self.inputs.append(_read_port(wire, first, last))
            elif number == GraphProto.OUTPUT and not site:
                self.outputs.append(_read_port(wire, first, last))
            if len(self.nodes) + len(self.stored) > _MOST_NODES_AND_TENSORS:
                raise over_limit(wire.source, f"over {_MOST_NODES_AND_TENSORS:,} nodes and tensors")

    def read_function(self, start: int, end: int) -> None:
        """Add what a FunctionProto holds."""
        for number, kind, first, last in self._wire.fields(start, end):
            if number == FunctionProto.NODE and kind == DELIMITED:
                self._read_node(first, last, "function", depth=1)

    def _refuse_too_many(self, start: int, end: int) -> None:
        """Raise DamageError if the initializers in the rest of a graph will pass the limit."""
        count = len(self.stored)
        with suppress(DamageError):  # reading on will say what is wrong
            for number, _, _, _ in self._wire.fields(start, end):
                if number == GraphProto.INITIALIZER:
                    count += 1
                if count > MAX_TENSORS:
                    break
        if count > MAX_TENSORS:
            self.stored.clear()
            raise too_many_tensors(self._wire.source)

    def _read_node(self, start: int, end: int, site: str, depth: int) -> None:
        wire = self._wire
        node = Node()
        skipped_attributes = []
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
                    skipped_attributes.append((first, last))
            elif number == NodeProto.DOMAIN:
                node.domain = wire.text(first, last)
            elif number == NodeProto.METADATA_PROPS and kind == DELIMITED:
                key, value = wire.pair(first, last)
                if key == _SCOPES_KEY:
                    node.scopes = _quoted_items(value)
                elif key == _CLASSES_KEY:
                    node.classes = _quoted_items(value)
        # Another domain's operator may hold anything, and the domain comes after the attributes.
        if node.domain not in STANDARD_DOMAINS:
            for first, last in skipped_attributes:
                self._read_attribute(first, last, node, site, depth)
        if node.op or node.outputs:
            self.nodes.append(node)

    def _read_attribute(self, start: int, end: int, node: Node, site: str, depth: int) -> None:
        """Read the graphs, the tensors or the setting that a node's attribute holds."""
        name = ""
        values: list[Field] = []  # plain numbers and strings
        is_constant = node.op == "Constant"
        output = node.outputs[0] if node.outputs else node.name
        for field in self._wire.fields(start, end):
            number, kind, first, last = field
            if number == AttributeProto.NAME:
                name = self._wire.text(first, last)
            elif number in _PLAIN_VALUES:
                values.append(field)
            elif number in _GRAPH_ATTRIBUTES and kind == DELIMITED:
                self.read_graph(first, last, site or "subgraph", depth + 1)
            elif number in _TENSOR_ATTRIBUTES and kind == DELIMITED:
                label = output if is_constant else f"{output}.{name}"
                tensor = _TENSOR_ATTRIBUTES[number](self.tensor_reader, first, last, label)
                self.stored.append(StoredTensor(tensor, site or "constant"))
        if not values:
            return

        number, _, _, _ = values[0]
        if is_constant:
            tensor = self._plain_tensor(output, values)
            self.stored.append(StoredTensor(tensor, site or "constant"))
        elif name in _LEARNED_ATTRIBUTES and number == AttributeProto.FLOATS:
            tensor = self._plain_tensor(f"{node.name or output}.{name}", values)
            self.stored.append(StoredTensor(tensor, site or "attribute"))
        elif end - start <= _MOST_SETTING_BYTES:
            setting = self._setting(values)
            if setting is not None:
                node.attributes[name] = setting

    def _setting(self, values: list[Field]) -> Attribute | None:
        """Return an attribute's value, if it is a number, a string or a list of integers."""
        number, kind, first, last = values[0]
        if number == AttributeProto.I and kind == VARINT:
            return signed(first)
        if number == AttributeProto.INTS:
            return tuple(self._integers(values))
        if number == AttributeProto.S:
            return self._wire.text(first, last)
        if number == AttributeProto.F and last - first == _FLOAT.size:
            (value,) = _FLOAT.unpack(self._wire.data(first, last))
            return float(f"{value:.7g}")  # 1e-05 as it was written, and not 9.99999974e-06
        return None

    def _plain_tensor(self, name: str, values: list[Field]) -> Tensor:
        """Return an attribute's plain numbers or strings as a tensor."""
        number, _, _, _ = values[0]
        dtype, encoding, is_list = _PLAIN_VALUES[number]
        if encoding is Encoding.VARINTS:
            count = len(self._integers(values))
        elif encoding is Encoding.RAW:
            count = sum(max(0, last - first) for _, _, first, last in values) // _FLOAT.size
        else:
            count = len(values)
        shape = (count,) if is_list else ()
        return self.tensor_reader.from_fields(name, DTYPES[dtype], shape, values, encoding)

    def _integers(self, fields: list[Field]) -> list[int]:
        integers = []
        for _, kind, first, last in fields:
            integers += self._wire.integers(kind, first, last)
        return integers

    def _read_folded_from(self, start: int, end: int) -> None:
        """Note what the exporter computed a value from, if its declaration says."""
        wire = self._wire
        # Few declarations have the note, and a search is much faster than parsing them all.
        if end - start < len(_FOLDED_FROM_KEY):
            return
        if _FOLDED_FROM_KEY.encode() not in wire.data(start, end):
            return
        name = ""
        for number, kind, first, last in wire.fields(start, end):
            if number == ValueInfoProto.NAME:
                name = wire.text(first, last)
            elif number == ValueInfoProto.METADATA_PROPS and kind == DELIMITED:
                key, value = wire.pair(first, last)
                if key == _FOLDED_FROM_KEY:
                    self.folded_from[name] = _quoted_items(value)


def _quoted_items(text: str) -> tuple[str, ...]:
    """Return the strings in the `repr` of a Python list."""
    return tuple(re.findall(r"'([^']*)'", text))


def _read_port(wire: Wire, start: int, end: int) -> dict[str, Any]:
    """Return an input's or an output's name, with its dtype and shape if it is a tensor."""
    port: dict[str, Any] = {"name": "", "dtype": None, "shape": None}
    for _, _, first, last in _fields_at(wire, start, end, ValueInfoProto.NAME):
        port["name"] = wire.text(first, last)
    for _, _, element_type, _ in _fields_at(wire, start, end, *_DTYPE_PATH):
        port["dtype"] = dtype_of(element_type)
    for _, _, first, last in _fields_at(wire, start, end, *_SHAPE_PATH):
        dimensions = _fields_at(wire, first, last, TensorShapeProto.DIM)
        port["shape"] = [_read_size(wire, dimension) for dimension in dimensions]
    return port


def _read_size(wire: Wire, dimension: Field) -> int | str | None:
    """Return a declared size: a number, a name such as `batch`, or None if it is unknown."""
    _, kind, start, end = dimension
    if kind == VARINT:
        return None
    for number, kind, first, last in wire.fields(start, end):
        if number not in _SIZE_FIELDS:
            continue
        if kind == VARINT:
            return signed(first)
        return wire.text(first, last)
    return None


def _fields_at(wire: Wire, start: int, end: int, number: int, *deeper: int) -> list[Field]:
    """Return the fields at the end of a path of field numbers."""
    fields = [field for field in wire.fields(start, end) if field[0] == number]
    if not deeper:
        return fields
    found = []
    for _, kind, first, last in fields:
        if kind == DELIMITED:
            found += _fields_at(wire, first, last, *deeper)
    return found
