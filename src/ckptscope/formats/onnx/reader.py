"""Reads an ONNX model: the facts about it, and its tensors with their roles and names."""

from collections import Counter
from typing import Any

from ckptscope.core.errors import DamageError, truncated
from ckptscope.core.tensors import Role
from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.graph import Graph
from ckptscope.formats.onnx.recovery import recover
from ckptscope.formats.onnx.roles import RoleFinder
from ckptscope.formats.onnx.schema import (
    FIRST_IR_WITH_OPSETS,
    MODEL_MESSAGES,
    MODEL_NUMBERS,
    ModelProto,
    OperatorSetIdProto,
)
from ckptscope.formats.onnx.uses import Uses
from ckptscope.formats.protobuf import DELIMITED, VARINT, Wire, signed
from ckptscope.sources.base import Source

_TEXT_FIELDS = {
    ModelProto.PRODUCER_NAME: "producer_name",
    ModelProto.PRODUCER_VERSION: "producer_version",
    ModelProto.DOMAIN: "domain",
    ModelProto.DOC_STRING: "doc_string",
}


def read_model(source: Source, contents: Contents) -> None:
    """Fill `contents` from a model's file. The tensors before any damage are still listed."""
    reader = _ModelReader(source, contents)
    damage = None
    try:
        reader.read()
    except DamageError as error:
        damage = error
    _list_tensors(reader.graph, contents)
    contents.details |= reader.details()
    reader.graph.tensor_reader.external.report()

    if damage is None:
        if reader.lacks_opsets:
            _report_no_opset(source, contents)
    elif reader.has_whole_model:
        trailing = source.size - reader.read_end
        contents.report_trailing(source, trailing, ", but onnx will refuse the file")
    elif damage.finding.code == "truncated":
        contents.partial = True
        contents.report_cut(source, max(reader.declared_end, source.size + 1), exact=False)
    else:
        raise damage


def _report_no_opset(source: Source, contents: Contents) -> None:
    # The opsets follow the graph, so a file that is cut just there looks the same.
    message = f"{source} states no opset, so runtimes will refuse it; all tensors are complete"
    hint = "add an opset; or, if it was downloaded, its last bytes were lost: fetch it again"
    contents.report("loader-refuses", message, hint)


class _ModelReader:
    """Reads a ModelProto, and remembers how far it came.

    Attributes:
        graph: All that has been read of the model's graphs.
        read_end: The end of the last message that was read whole.
        declared_end: The end of the last message that was begun.
    """

    def __init__(self, source: Source, contents: Contents) -> None:
        self._wire = Wire(source)
        self._metadata = contents.metadata
        self._opsets: dict[str, int] = {}
        self._has_graph = False
        self.graph = Graph(self._wire, contents)
        self.read_end = 0
        self.declared_end = 0

    @property
    def has_whole_model(self) -> bool:
        """Whether a graph and its opsets were read, and no message was left unfinished."""
        return self._has_graph and bool(self._opsets) and self.declared_end <= self.read_end

    @property
    def lacks_opsets(self) -> bool:
        """Whether the model states no opset, though its IR version asks for one."""
        return not self._opsets and self._metadata.get("ir_version", 0) >= FIRST_IR_WITH_OPSETS

    def read(self) -> None:
        """Read the file to its end. Raise DamageError if it is malformed or cut."""
        wire = self._wire
        for number, kind, first, last in wire.fields(0, None):
            if kind == VARINT and number in MODEL_NUMBERS:
                self._metadata[MODEL_NUMBERS[number]] = signed(first)
            elif kind == DELIMITED and number in MODEL_MESSAGES:
                self.declared_end = last
                self._read_message(number, first, last)
                self.read_end = last
        if not self._has_graph:
            raise truncated(wire.source, wire.source.size + 1, wire.source.size)

    def _read_message(self, number: int, start: int, end: int) -> None:
        if number == ModelProto.GRAPH:
            self.graph.read_graph(start, end)
            self._has_graph = True
        elif number == ModelProto.FUNCTIONS:
            self.graph.read_function(start, end)
        elif number == ModelProto.OPSET_IMPORT:
            self._read_opset(start, end)
        elif number == ModelProto.METADATA_PROPS:
            key, value = self._wire.pair(start, end)
            self._metadata[key] = value
        elif number in _TEXT_FIELDS and (text := self._wire.text(start, end)):
            self._metadata[_TEXT_FIELDS[number]] = text

    def _read_opset(self, start: int, end: int) -> None:
        domain = ""
        version = 0
        for number, _, first, last in self._wire.fields(start, end):
            if number == OperatorSetIdProto.DOMAIN:
                domain = self._wire.text(first, last)
            elif number == OperatorSetIdProto.VERSION:
                version = first
        self._opsets[domain or "ai.onnx"] = version

    def details(self) -> dict[str, Any]:
        """Return the facts about the file, as `Contents.details` has them."""
        graph = self.graph
        stored_names = {tensor.name for tensor, _ in graph.stored}
        operator_counts = Counter(node.op for node in graph.nodes)
        return {
            "opsets": self._opsets,
            "producer": self._producer(),
            "inputs": [port for port in graph.inputs if port["name"] not in stored_names],
            "outputs": graph.outputs,
            "operators": dict(operator_counts.most_common()),
        }

    def _producer(self) -> str | None:
        name = self._metadata.get("producer_name")
        version = self._metadata.get("producer_version")
        return " ".join(filter(None, [name, version])) or None


def _list_tensors(graph: Graph, contents: Contents) -> None:
    """Add a graph's tensors to `contents`, each with its role and its recovered names."""
    uses = Uses(graph)
    roles = RoleFinder(uses)
    examined = []
    weights = []
    for tensor, site in graph.stored:
        role, facts = roles.examine(tensor, site)
        is_last_of_its_name = uses.stored[tensor.name] is tensor  # subgraphs may repeat a name
        examined.append((tensor, role, facts, is_last_of_its_name))
        if is_last_of_its_name and role in (Role.WEIGHT, Role.BUFFER):
            weights.append(tensor)

    recovered = recover(uses, weights)
    for tensor, role, facts, is_last_of_its_name in examined:
        if is_last_of_its_name and tensor.name in recovered:
            facts = facts._replace(recovered=recovered[tensor.name])
        contents.add(tensor._replace(role=role, graph=facts))
