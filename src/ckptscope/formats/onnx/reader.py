"""ModelProto: the facts about a model, and its tensors with their roles and names."""

from collections import Counter
from typing import Any

from ckptscope.core.errors import DamageError, truncated
from ckptscope.core.tensors import GraphFacts, Role
from ckptscope.formats.contents import Contents
from ckptscope.formats.onnx.graph import Graph
from ckptscope.formats.onnx.recovery import recover
from ckptscope.formats.onnx.schema import (
    MODEL_MESSAGES,
    MODEL_NUMBERS,
    ModelProto,
    OperatorSetIdProto,
)
from ckptscope.formats.onnx.uses import Uses
from ckptscope.formats.onnx.wire import DELIMITED, VARINT, Wire, signed
from ckptscope.sources.base import Source

_TEXT_FIELDS = {
    ModelProto.PRODUCER_NAME: "producer_name",
    ModelProto.PRODUCER_VERSION: "producer_version",
    ModelProto.DOMAIN: "domain",
    ModelProto.DOC_STRING: "doc_string",
}


def read_model(source: Source, contents: Contents) -> None:
    model = _Model(source, contents)
    damage = None
    try:
        model.read()
    except DamageError as error:
        damage = error
    _list_tensors(model.graph, contents)
    contents.details |= model.details()
    model.graph.tensors.external.report()
    if damage is None:
        if model.lacks_opsets:  # they follow the graph, so a file cut just there looks the same
            message = (
                f"{source} states no opset, so runtimes will refuse it; all tensors are complete"
            )
            hint = (
                "add an opset; or, if it was downloaded, its last bytes were lost: fetch it again"
            )
            contents.report("loader-refuses", message, hint)
        return
    if model.is_whole:
        contents.report_trailing(source, source.size - model.end, ", but onnx will refuse the file")
    elif damage.finding.code == "truncated":
        contents.partial = True
        contents.report_cut(source, max(model.declared_end, source.size + 1), exact=False)
    else:
        raise damage


class _Model:
    def __init__(self, source: Source, contents: Contents) -> None:
        self._wire = Wire(source)
        self._metadata = contents.metadata
        self._opsets: dict[str, int] = {}
        self._has_graph = False
        self.graph = Graph(self._wire, contents)
        self.end = 0  # of the last field that was read whole
        self.declared_end = 0

    @property
    def is_whole(self) -> bool:
        """Whether what made no sense lies after a complete model."""
        return self._has_graph and bool(self._opsets) and self.declared_end <= self.end

    def read(self) -> None:
        wire = self._wire
        for number, kind, first, last in wire.fields(0, None):
            if kind == VARINT and number in MODEL_NUMBERS:
                self._metadata[MODEL_NUMBERS[number]] = signed(first)
            elif kind == DELIMITED and number in MODEL_MESSAGES:
                self.declared_end = last
                self._read_message(number, first, last)
                self.end = last
        if not self._has_graph:
            raise truncated(wire.source, wire.source.size + 1, wire.source.size)

    @property
    def lacks_opsets(self) -> bool:
        return not self._opsets and self._metadata.get("ir_version", 0) >= 3

    def _read_message(self, number: int, first: int, last: int) -> None:
        wire = self._wire
        if number == ModelProto.GRAPH:
            self.graph.read_graph(first, last)
            self._has_graph = True
        elif number == ModelProto.FUNCTIONS:
            self.graph.read_function(first, last)
        elif number == ModelProto.OPSET_IMPORT:
            fields = {field[0]: field[2:] for field in wire.fields(first, last)}
            domain = wire.text(*fields.get(OperatorSetIdProto.DOMAIN, (0, 0))) or "ai.onnx"
            self._opsets[domain], _ = fields.get(OperatorSetIdProto.VERSION, (0, 0))
        elif number == ModelProto.METADATA_PROPS:
            self._metadata.update([wire.pair(first, last)])
        elif number in _TEXT_FIELDS and (text := wire.text(first, last)):
            self._metadata[_TEXT_FIELDS[number]] = text

    def details(self) -> dict[str, Any]:
        graph = self.graph
        stored = {held.tensor.name for held in graph.held}
        producer = (self._metadata.get(key) for key in ("producer_name", "producer_version"))
        return {
            "opsets": self._opsets,
            "producer": " ".join(map(str, filter(None, producer))) or None,
            "inputs": [port for port in graph.inputs if port["name"] not in stored],
            "outputs": graph.outputs,
            "operators": dict(Counter(node.op for node in graph.nodes).most_common()),
        }


def _list_tensors(graph: Graph, contents: Contents) -> None:
    uses = Uses(graph)
    roles = [uses.classify(held) for held in graph.held]
    weights = [
        held.tensor
        for held, (role, _) in zip(graph.held, roles, strict=True)
        if role in (Role.WEIGHT, Role.BUFFER) and uses.stored[held.tensor.name] is held.tensor
    ]
    recovered = recover(uses, weights)
    for (tensor, site), (role, anonymous) in zip(graph.held, roles, strict=True):
        names = recovered.get(tensor.name, ()) if uses.stored[tensor.name] is tensor else ()
        is_statistic = uses.is_statistic(tensor)
        facts = GraphFacts(
            site,
            anonymous,
            names,
            used=bool(uses.of(tensor.name)),
            is_copy=uses.is_copy(tensor),
            folded_from=tuple(uses.sources_of(tensor.name)),
            quantization=uses.quantization_of(tensor),
            is_bias=uses.is_bias(tensor),
            is_statistic=is_statistic,
            uses=uses.described(tensor),
            normalized=uses.normalized_by(tensor) if is_statistic else (),
        )
        contents.add(tensor._replace(role=role, graph=facts))
