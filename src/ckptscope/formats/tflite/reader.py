"""Lists the constants of a TFLite model, with the scales and zero points of the quantized ones."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import TypeVar

from ckptscope.core.dtypes import DTYPES, FLOAT32, DType
from ckptscope.core.errors import malformed
from ckptscope.core.formatting import clip
from ckptscope.core.tensors import GraphFacts, NodeUse, QuantizedInput, Role, Storage, Tensor
from ckptscope.formats.contents import Contents, checked_shape, raw_range
from ckptscope.formats.tflite import schema
from ckptscope.formats.tflite.flatbuffer import FlatBuffer, Table, Vector
from ckptscope.formats.tflite.names import (
    WEIGHT_INPUTS,
    Node,
    recovered_name,
    with_scales_named,
    without_contested_names,
)
from ckptscope.formats.unread import is_unread, unknown_array, unread_data
from ckptscope.sources.base import Source

_DECODERS = ("DEQUANTIZE", "DENSIFY")  # which stand between a stored weight and its operator
_NO_INPUT = -1
_LARGEST_SETTING = 16  # elements of a constant that no layer takes as a weight
_VERSION_KEY = "min_runtime_version"
_LONGEST_VERSION = 64
_CONSTANT = GraphFacts(site="initializer", anonymous=True)

_Item = TypeVar("_Item")
Use = tuple[Node, int]  # and the position of the input


def read_model(source: Source, contents: Contents) -> None:
    """List each graph's constants, and report a file that ends before their data does."""
    _Reader(source, contents).read()


class _Reader:
    """The reader of one model."""

    def __init__(self, source: Source, contents: Contents) -> None:
        self._source = source
        self._contents = contents
        self._model = FlatBuffer(source).root
        self._buffers = list(map(self._storage_of, self._model.tables(schema.Model.BUFFERS)))
        self._operators = list(map(_operator_name, self._model.tables(schema.Model.OPERATOR_CODES)))
        self._end = max((own.offset + own.size for own in self._buffers), default=0)

    def read(self) -> None:
        contents = self._contents
        self._read_metadata()
        graphs = list(self._model.tables(schema.Model.SUBGRAPHS))
        if not graphs:
            raise malformed(self._source, "it has no graph")
        for graph in graphs:
            self._read_graph(graph)
        contents.tensors = with_scales_named(without_contested_names(contents.tensors))
        if self._end > self._source.size:
            contents.report_cut(self._source, self._end)

    def _read_metadata(self) -> None:
        metadata = self._contents.metadata
        if description := self._model.text(schema.Model.DESCRIPTION):
            metadata["description"] = description
        for entry in self._model.tables(schema.Model.METADATA):
            key = entry.text(schema.Metadata.NAME)
            storage = self._item(self._buffers, entry.number(schema.Metadata.BUFFER, "I"))
            metadata[key] = f"<{storage.size:,} bytes>"
            if key == _VERSION_KEY:
                data = self._source.read_some(storage.offset, min(storage.size, _LONGEST_VERSION))
                metadata[key] = data.rstrip(b"\0").decode(errors="backslashreplace")

    def _read_graph(self, graph: Table) -> None:
        tables = list(graph.tables(schema.SubGraph.TENSORS))
        names = [table.text(schema.Tensor.NAME) for table in tables]
        uses = self._uses_in(graph, names)
        for index, table in enumerate(tables):
            name = names[index] or f"tensor_{index}"
            tensor = self._constant(table, name)
            if tensor and is_unread(tensor):
                self._contents.add_unread(name, tensor)
            elif tensor:
                self._add(tensor, table.table(schema.Tensor.QUANTIZATION), uses[index])

    def _uses_in(self, graph: Table, names: Sequence[str]) -> dict[int, list[Use]]:
        """Return the operators that take each tensor, once it is decoded."""
        uses: dict[int, list[Use]] = defaultdict(list)
        stored_as: dict[int, int] = {}
        for operator in graph.tables(schema.SubGraph.OPERATORS):
            op = self._item(self._operators, operator.number(schema.Operator.CODE_INDEX, "I"))
            inputs = [stored_as.get(own, own) for own in operator.integers(schema.Operator.INPUTS)]
            output, *_ = (*operator.integers(schema.Operator.OUTPUTS), _NO_INPUT)
            if op in _DECODERS and inputs:
                stored_as[output] = inputs[0]
                continue
            *input_names, output_name = [
                "" if index == _NO_INPUT else self._item(names, index)
                for index in (*inputs, output)
            ]
            node = Node(op, input_names, output_name)
            for position, index in enumerate(inputs):
                uses[index].append((node, position))
        return uses

    def _constant(self, table: Table, name: str) -> Tensor | None:
        """Return a tensor that has data of its own, or None for any other."""
        storage = self._item(self._buffers, table.number(schema.Tensor.BUFFER, "I"))
        is_external = table.number(schema.Tensor.EXTERNAL_BUFFER, "I")
        if not (storage.size or is_external):
            return None
        shape = checked_shape(table.integers(schema.Tensor.SHAPE), self._source)
        type_code = table.number(schema.Tensor.TYPE, "b")
        if type_code == schema.STRING_TYPE:
            self._contents.metadata[name] = "<an array of text>"
            return None
        if is_external:
            return unread_data("data in another file", shape=shape)
        if table.table(schema.Tensor.SPARSITY):
            return unread_data("a sparse tensor", storage, shape)
        if type_code not in schema.DTYPES:
            return unknown_array(f"TFLite's {type_code}", storage, shape)
        dtype = DTYPES[schema.DTYPES[type_code]]
        size = dtype.bytes_for(prod(shape))
        if storage.size < size:
            raise malformed(self._source, f"{clip(name)} has less data than its shape needs")
        return Tensor(name, dtype, shape, raw_range(self._source, storage.offset, size))

    def _add(self, tensor: Tensor, quantization: Table | None, uses: Sequence[Use]) -> None:
        """List a constant with what its graph tells of it, and after it any scales."""
        position = len(self._contents.tensors)
        tensor = self._contents.add(tensor)  # which may number its name
        quantized = None
        if quantization and not tensor.dtype.holds_reals:
            quantized = self._add_scales(tensor, quantization)

        role = Role.BUFFER
        recovered = []
        if tensor.dtype.holds_reals or quantized:
            recovered = sorted({name for use in uses if (name := recovered_name(*use))})
            if recovered or any((node.op, at) in WEIGHT_INPUTS for node, at in uses):
                role = Role.WEIGHT
            elif tensor.elements > _LARGEST_SETTING:
                role = Role.CONSTANT
        graph = _CONSTANT._replace(
            recovered=tuple(recovered),
            used=bool(uses),
            quantization=quantized,
            uses=tuple(NodeUse(node.output, node.op, at, ()) for node, at in uses),
        )
        self._contents.tensors[position] = tensor._replace(role=role, graph=graph)

    def _add_scales(self, codes: Tensor, table: Table) -> QuantizedInput | None:
        """List a tensor's scales and zero points, and return how they apply."""
        if table.number(schema.Quantization.DETAILS_TYPE, "B"):
            return QuantizedInput("", None, None, None, ())
        scale = self._add_part(codes, "scale", FLOAT32, table.vector(schema.Quantization.SCALE))
        if scale is None:
            return None
        zero_points = table.vector(schema.Quantization.ZERO_POINT)
        zero_point = self._add_part(codes, "zero_point", DTYPES["int64"], zero_points)
        axis = table.number(schema.Quantization.DIMENSION, "i")
        return QuantizedInput("", scale, zero_point, None, (("axis", axis),))

    def _add_part(self, codes: Tensor, kind: str, dtype: DType, vector: Vector) -> str | None:
        if not vector.length:
            return None
        storage = raw_range(self._source, vector.start, dtype.bytes_for(vector.length))
        self._end = max(self._end, storage.offset + storage.size)
        name, shape = f"{codes.name}/{kind}", (vector.length,)
        part = Tensor(name, dtype, shape, storage, role=Role.QUANTIZATION, graph=_CONSTANT)
        return self._contents.add(part).name

    def _storage_of(self, buffer: Table) -> Storage:
        offset = buffer.number(schema.Buffer.OFFSET, "Q")
        if offset > 1:  # 1 is a placeholder
            return raw_range(self._source, offset, buffer.number(schema.Buffer.SIZE, "Q"))
        start, size = buffer.vector(schema.Buffer.DATA)
        return raw_range(self._source, start, size)

    def _item(self, items: Sequence[_Item], index: int) -> _Item:
        if not 0 <= index < len(items):
            raise malformed(self._source, "it refers to a tensor, buffer or operator that it lacks")
        return items[index]


def _operator_name(code: Table) -> str:
    old, new = schema.OperatorCode.OLD_BUILTIN, schema.OperatorCode.BUILTIN
    number = max(code.number(old, "b"), code.number(new, "i"))
    custom = code.text(schema.OperatorCode.CUSTOM)
    return custom or schema.OPERATORS.get(number, f"operator {number}")
