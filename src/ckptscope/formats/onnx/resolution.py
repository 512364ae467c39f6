"""Follows types and shapes through a graph, as ONNX Runtime does when it loads one.

What is known here of a value is never more than ONNX Runtime knows, so a fault that shows here
shows there too. A value of unknown type is None, and the node that takes it is checked in part.
"""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ckptscope.formats.onnx import control_flow, wiring
from ckptscope.formats.onnx.schema import STANDARD_DOMAINS
from ckptscope.formats.onnx.values import Value, declared_value, declared_values
from ckptscope.formats.onnx.wiring import RefusalError, node_label, quoted

if TYPE_CHECKING:
    from onnx import (
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        TensorProto,
    )

Scope = ChainMap[str, Value | None]

_FIRST_IR_WITH_DEFAULTS = 4  # from here on, an initializer that is an input can be overridden
# Functions may call each other without end. Calls past these limits are reported as not checked.
_DEEPEST_NESTING = 64
_MOST_NESTED_NODES = 100_000


class Operators(ABC):
    """What resolving a graph needs to know of its operators and constants."""

    @abstractmethod
    def has_opsets(self, opsets: Iterable["OperatorSetIdProto"]) -> bool:
        """Return whether the model imports these opsets too, at the same versions."""

    @abstractmethod
    def knows(self, node: "NodeProto") -> bool:
        """Return whether onnx's definition of the operator is the one that ONNX Runtime uses."""

    @abstractmethod
    def check_signature(self, node: "NodeProto") -> None:
        """Raise RefusalError unless the opset has the operator, with such inputs and attributes."""

    @abstractmethod
    def check_input_types(self, node: "NodeProto", inputs: Sequence[Value | None]) -> None:
        """Raise RefusalError for a type that the operator doesn't take, or for mixed types."""

    @abstractmethod
    def inferred_outputs(
        self, node: "NodeProto", inputs: Sequence[Value | None]
    ) -> dict[str, Value]:
        """Return the outputs' types and shapes, where all that they depend on is known."""

    @abstractmethod
    def stored_value(self, tensor: "TensorProto") -> Value:
        """Return an initializer's type and shape, with its data where the skeleton kept that."""

    @abstractmethod
    def constant_value(self, node: "NodeProto") -> Value | None:
        """Return what a Constant node holds, unless that is sparse, text or a caller's choice."""


class Resolution:
    """One pass over a model. `run` raises RefusalError at the first fault."""

    def __init__(self, model: "ModelProto", operators: Operators) -> None:
        self._model = model
        self._operators = operators
        self._functions = {(item.domain, item.name): item for item in model.functions}
        self._depth = 0  # of the calls and subgraphs under way
        self._nested_nodes = 0
        self.unknown_operators: dict[str, None] = {}  # a set that keeps its order
        self.stale_shapes: list[str] = []  # the values that are declared with a wrong one

    def run(self) -> None:
        """Resolve the main graph, with its subgraphs and the functions that it calls."""
        if not self._model.opset_import:
            raise RefusalError("it states no opset")
        if not self._model.HasField("ir_version"):
            raise RefusalError("it states no IR version")
        self._resolve_graph(self._model.graph, ChainMap())

    def _resolve_graph(self, graph: "GraphProto", outer: Scope) -> list[Value | None]:
        """Return what is known of the graph's outputs."""
        wiring.check_wiring(graph, outer)
        scope = outer.new_child(self._given_values(graph))
        # An output's declaration comes last, since it outranks one among the inner values.
        declared = declared_values([*graph.value_info, *graph.output])
        self._resolve_nodes(graph.node, scope, declared)
        return [scope[output.name] for output in graph.output]

    def _resolve_call(
        self, function: "FunctionProto", inputs: list[Value | None]
    ) -> list[Value | None]:
        """Return what is known of a function's outputs, given these inputs."""
        scope: Scope = ChainMap(dict.fromkeys(function.input))
        for name, value in zip(function.input, inputs, strict=False):
            scope[name] = Value(value.type) if value else None  # without a constant's data
        self._depth += 1
        self._resolve_nodes(function.node, scope, {})
        self._depth -= 1
        return [scope.get(name) for name in function.output]

    def _can_enter(self, function: "FunctionProto") -> bool:
        """Return whether a call is within the limits, and its function has the model's opsets."""
        is_in_bounds = self._depth < _DEEPEST_NESTING and self._nested_nodes < _MOST_NESTED_NODES
        return is_in_bounds and self._operators.has_opsets(function.opset_import)

    def _given_values(self, graph: "GraphProto") -> dict[str, Value | None]:
        """Return the graph's inputs and initializers."""
        values: dict[str, Value | None] = dict.fromkeys(wiring.initializer_names(graph))
        for tensor in graph.initializer:
            values[tensor.name] = self._operators.stored_value(tensor)
        is_main = graph is self._model.graph
        for port in graph.input:
            declared = declared_value(port)
            stored = values.get(port.name)
            if stored and declared:
                _check_default(port.name, stored, declared)
            if stored and self._model.ir_version < _FIRST_IR_WITH_DEFAULTS:
                continue
            if is_main and declared is None and port.name not in values:
                raise RefusalError(f"the input {quoted(port.name)} has no type")
            if declared and not is_main:  # the node that runs a subgraph has a say in its shapes
                declared = declared.without_shape()
            values[port.name] = declared
        return values

    def _resolve_nodes(
        self, nodes: Sequence["NodeProto"], scope: Scope, declared: Mapping[str, Value]
    ) -> None:
        """Check these nodes in their running order, and add their outputs to the scope."""
        if self._depth:
            self._nested_nodes += len(nodes)
        others = []
        for node in nodes:
            if wiring.is_constant(node):
                scope.update(dict.fromkeys(node.output, self._operators.constant_value(node)))
            elif node.input or node.output:  # ONNX Runtime drops a node with neither
                others.append(node)
        for node in wiring.running_order(others):
            inferred = self._outputs(node, scope)
            for name in filter(None, node.output):
                scope[name] = self._merged(node, name, inferred.get(name), declared.get(name))

    def _outputs(self, node: "NodeProto", scope: Scope) -> Mapping[str, Value | None]:
        """Check a node, and return what follows for its outputs."""
        inputs = [scope.get(name) for name in node.input]
        if self._operators.knows(node):
            self._operators.check_signature(node)
            self._operators.check_input_types(node, inputs)
            if wiring.subgraphs(node):
                return self._control_flow_outputs(node, scope)
            return self._operators.inferred_outputs(node, inputs)
        function = self._functions.get((node.domain, node.op_type))
        if function and self._can_enter(function):
            results = self._resolve_call(function, inputs)
            return dict(zip(node.output, results, strict=False))
        self.unknown_operators[_full_name(node.domain, node.op_type)] = None
        return {}

    def _control_flow_outputs(self, node: "NodeProto", scope: Scope) -> dict[str, Value | None]:
        results = []
        for graph in wiring.subgraphs(node):
            control_flow.check_inputs(node, graph, [scope.get(name) for name in node.input])
            self._depth += 1
            results.append(self._resolve_graph(graph, scope))
            self._depth -= 1
        return control_flow.outputs_of(node, results)

    def _merged(
        self, node: "NodeProto", name: str, inferred: Value | None, declared: Value | None
    ) -> Value | None:
        """Return what holds for an output. A stale type is refused, and a stale shape forgotten."""
        if declared is None:
            return inferred
        if inferred is None:
            return declared.without_shape()
        if inferred.differs_in_type(declared):
            message = f"{node_label(node)} gives {inferred}, but {quoted(name)} is declared"
            raise RefusalError(f"{message} as {declared}")
        if inferred.differs_in_shape(declared):
            self.stale_shapes.append(str(name))
            return inferred.without_shape()
        return inferred


def _check_default(name: str, stored: Value, declared: Value) -> None:
    """Raise RefusalError unless an initializer fits the input that it is the default of."""
    if stored.differs_in_type(declared):
        raise RefusalError(f"the input {quoted(name)} is {declared}, but its initializer {stored}")
    if stored.differs_in_shape(declared):
        raise RefusalError(f"the input {quoted(name)} and its initializer differ in shape")


def _full_name(domain: str, operator: str) -> str:
    if domain in STANDARD_DOMAINS:
        return str(operator)
    return f"{domain!s}.{operator!s}"
