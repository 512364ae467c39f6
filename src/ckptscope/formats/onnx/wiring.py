"""Orders a graph's nodes, and finds the faulty connections that ONNX Runtime refuses."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TYPE_CHECKING

from ckptscope.core.formatting import clip

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto


class RefusalError(Exception):
    """A reason for which ONNX Runtime is known to refuse a graph."""


def node_label(node: "NodeProto") -> str:
    """Return the words that identify a node in a message."""
    operator = clip(str(node.op_type), 60)
    if node.name:
        return f"{operator} node {quoted(node.name)}"
    if node.output:
        return f"the {operator} node that makes {quoted(node.output[0])}"
    return f"a nameless {operator} node"


def quoted(name: str) -> str:
    """Return a name from the file, clipped. protobuf gives bytes for one that is not UTF-8."""
    return f"`{clip(str(name), 100)}`"


def is_constant(node: "NodeProto") -> bool:
    """Return whether ONNX Runtime makes the node an initializer, before it checks any node."""
    return node.op_type == "Constant"


def subgraphs(node: "NodeProto") -> list["GraphProto"]:
    """Return a node's branches or its body."""
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def initializer_names(graph: "GraphProto") -> set[str]:
    """Return the names of a graph's dense and sparse initializers."""
    dense = {tensor.name for tensor in graph.initializer}
    return dense | {tensor.values.name for tensor in graph.sparse_initializer}


def check_wiring(graph: "GraphProto", outer: Container[str]) -> None:
    """Raise RefusalError unless each value has one source and each node a name of its own.

    `outer` has the values of the enclosing graphs. Constants may repeat a name: the last one wins.
    """
    nodes = [node for node in graph.node if not is_constant(node)]
    for name, count in Counter(node.name for node in nodes if node.name).items():
        if count > 1:
            raise RefusalError(f"{count:,} nodes are named {quoted(name)}")

    defined = initializer_names(graph) | {value.name for value in graph.input}
    defined |= _outputs_of(filter(is_constant, graph.node))
    for node in nodes:
        for name in filter(None, node.output):
            if name in defined:
                raise RefusalError(f"{node_label(node)} defines {quoted(name)} a second time")
            defined.add(name)

    for node in nodes:
        for name in filter(None, node.input):
            if name not in defined and name not in outer:
                raise RefusalError(f"{node_label(node)} takes {quoted(name)}, which nothing makes")
    for value in graph.output:
        if value.name not in defined:
            raise RefusalError(f"no node of its own graph makes the output {quoted(value.name)}")


def running_order(nodes: Sequence["NodeProto"]) -> list["NodeProto"]:
    """Return the nodes, each after those that it depends on. Raise RefusalError for a cycle."""
    maker = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    needs = {
        at: {maker[name] for name in _values_taken(node) if name in maker}
        for at, node in enumerate(nodes)
    }
    if all(needed < at for at, all_needed in needs.items() for needed in all_needed):
        return list(nodes)
    try:
        return [nodes[at] for at in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        in_cycle = nodes[error.args[1][0]]
        raise RefusalError(f"{node_label(in_cycle)} depends on its own output") from None


def _values_taken(node: "NodeProto") -> set[str]:
    """Return a node's inputs, and the values that its subgraphs take from outside themselves."""
    taken = set(node.input)
    for graph in subgraphs(node):
        own = initializer_names(graph) | _outputs_of(graph.node)
        own |= {value.name for value in graph.input}
        taken |= {name for inner in graph.node for name in _values_taken(inner)} - own
    return taken


def _outputs_of(nodes: Iterable["NodeProto"]) -> set[str]:
    return {name for node in nodes for name in node.output}
