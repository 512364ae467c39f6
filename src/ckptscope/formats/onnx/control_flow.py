"""Checks the values that If, Loop and Scan nodes pass to their subgraphs, and take from them."""

from typing import TYPE_CHECKING

from ckptscope.formats.onnx.values import Value, declared_value, shapes_differ
from ckptscope.formats.onnx.wiring import RefusalError, initializer_names, node_label, quoted

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

# The first of a body's outputs that its node passes on. A loop's condition comes before them.
_OUTPUTS_FROM = {"Loop": 1, "Scan": 0}
_LOOP_CONDITION = 1  # among the inputs


def check_inputs(node: "NodeProto", graph: "GraphProto", inputs: list[Value | None]) -> None:
    """Raise RefusalError unless a subgraph declares the inputs that its node gives it."""
    count = {"If": 0, "Loop": len(inputs)}.get(node.op_type)
    defaults = initializer_names(graph)
    required = sum(port.name not in defaults for port in graph.input)
    if count is not None and count not in (required, len(graph.input)):
        message = f"{node_label(node)} passes {count:,} values to a subgraph that takes"
        raise RefusalError(f"{message} {required:,}")
    if node.op_type not in _OUTPUTS_FROM or len(inputs) != len(graph.input):
        return
    for position, (given, port) in enumerate(zip(inputs, graph.input, strict=True)):
        declared = declared_value(port)
        if given is None or declared is None:
            continue
        if given.differs_in_type(declared):
            message = f"{node_label(node)} passes {given} to {quoted(port.name)}"
            raise RefusalError(f"{message}, which is declared as {declared}")
        if shapes_differ(_shape_in_body(node, position, given), declared.shape):
            message = f"{node_label(node)} passes another shape to {quoted(port.name)}"
            raise RefusalError(f"{message} than is declared")


def outputs_of(node: "NodeProto", results: list[list[Value | None]]) -> dict[str, Value | None]:
    """Return what is known of a node's outputs, given those of each of its subgraphs."""
    if node.op_type == "If":
        return _either_branch(node, results[0], results[-1])
    if node.op_type not in _OUTPUTS_FROM:
        return {}
    passed_on = results[0][_OUTPUTS_FROM[node.op_type] :]
    pairs = zip(node.output, passed_on, strict=False)
    return {name: value.without_shape() for name, value in pairs if value}


def _shape_in_body(node: "NodeProto", position: int, given: Value) -> list[int | None] | None:
    """Return the shape with which an input reaches a body, where that is the same in each round."""
    shape = given.shape
    if node.op_type == "Loop":
        return shape if position == _LOOP_CONDITION else None
    attributes = {attribute.name: attribute for attribute in node.attribute}
    states = len(node.input) - attributes["num_scan_inputs"].i
    if position < states:
        return shape
    if not shape or "scan_input_axes" in attributes:
        return None
    return shape[1:]  # a scanned input comes a row at a time


def _either_branch(
    node: "NodeProto", first: list[Value | None], second: list[Value | None]
) -> dict[str, Value | None]:
    """Return what holds for an If node's outputs, whichever of its branches runs."""
    if not len(first) == len(second) == len(node.output):
        raise RefusalError(f"{node_label(node)} and its branches differ in their outputs")
    outputs = {}
    for name, one, other in zip(node.output, first, second, strict=True):
        if one is None or other is None:
            continue
        if one.differs_in_type(other):
            raise RefusalError(f"the branches of {node_label(node)} give {one} and {other}")
        outputs[name] = one.shared_with(other)
    return outputs
