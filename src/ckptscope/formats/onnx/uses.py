"""Indexes a graph's connections: which node makes each value, and which nodes use it."""

import re
from collections import defaultdict
from typing import NamedTuple

from ckptscope.formats.onnx.graph import Graph, Node
from ckptscope.formats.onnx.operators import PASS_THROUGH, REARRANGING

# What ONNX Runtime's quantizers add to a weight's name, for each of the tensors that replace it.
QUANTIZED_SUFFIX = re.compile(r"(_quantized|_scales?|_zero_points?|_Q\d|_Bnb4|_absmax)$")
# The names that exporters and optimizers make up.
_ANONYMOUS = re.compile(
    r"onnx::|^/|_output_\d|^\d+(_\w+)?$|^val_\d|^_v_\d|^(const|scalar_tensor|ortshared)(_|$)"
    r"|(^|[/_])Constant|^$"
)

# A graph may be made so that every tensor reaches every node. These keep the work linear.
_MOST_CONSUMERS = 4096  # that are followed, of one value
_FREE_STEPS = 64 * _MOST_CONSUMERS
_STEPS_PER_INPUT = 8
_MOST_BRANCHES = 8

# torch exports a group norm as an instance norm, then a Mul by its weight and an Add of its bias.
# These are the operators before each, backwards. With one channel in each group, the Reshape after
# the instance norm may be gone.
_BEFORE_SCALING = (("Reshape", "InstanceNormalization"), ("InstanceNormalization", "Reshape"))
_BEFORE_SHIFTING = tuple(("Mul", *chain) for chain in _BEFORE_SCALING)
_GROUP_NORM_STEPS = {"Mul": ("weight", _BEFORE_SCALING), "Add": ("bias", _BEFORE_SHIFTING)}


class Use(NamedTuple):
    """A node that takes a value, directly or after operators that only pass it on."""

    node: Node
    input: int
    value: str  # the name under which the node takes it
    rearranged: bool  # on the way there


class Uses:
    """The connections between a graph's nodes, its values and its stored tensors.

    Attributes:
        graph: The graph.
        producers: The node that makes each value, by the value's name.
        consumers: The nodes that take each value directly, each with the input's position.
        stored: The stored tensors by name. Of two with one name, it has the later.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.producers = {output: node for node in graph.nodes for output in node.outputs}
        self.consumers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        for node in graph.nodes:
            for position, name in enumerate(node.inputs):
                self.consumers[name].append((node, position))
        self.consumers.pop("", None)  # an input that is left out
        self.stored = {tensor.name: tensor for tensor, _ in graph.stored}
        self._uses_by_name: dict[str, list[Use]] = {}
        input_count = sum(len(node.inputs) for node in graph.nodes)
        self._steps_left = _FREE_STEPS + _STEPS_PER_INPUT * input_count

    def of(self, name: str) -> list[Use]:
        """Return the uses of a value, nearest first."""
        if name not in self._uses_by_name:
            self._uses_by_name[name] = self._find_uses(name)
        return self._uses_by_name[name]

    def _find_uses(self, name: str) -> list[Use]:
        uses: list[Use] = []
        queue = [(name, False)]
        seen = {name}
        for value, rearranged in queue:  # which grows meanwhile
            for node, position in self.consumers.get(value, ())[:_MOST_CONSUMERS]:
                self._steps_left -= 1
                if self._steps_left < 0:
                    return uses
                uses.append(Use(node, position, value, rearranged))
                passes_it_on = position == 0 and node.op in PASS_THROUGH
                if passes_it_on and node.outputs and node.outputs[0] not in seen:
                    seen.add(node.outputs[0])
                    queue.append((node.outputs[0], rearranged or node.op in REARRANGING))
        return uses

    def is_anonymous(self, name: str) -> bool:
        """Return whether an exporter or an optimizer made a value's name up."""
        return name in self.graph.folded_from or _ANONYMOUS.search(name) is not None

    def sources_of(self, name: str) -> tuple[str, ...]:
        """Return what the exporter folded into a value, or into the one it was quantized from."""
        folded_from = self.graph.folded_from
        if not folded_from:
            return ()
        unquantized = QUANTIZED_SUFFIX.sub("", name).removesuffix("_DQ")
        return folded_from.get(name) or folded_from.get(unquantized, ())

    def made_by(self, value: str, op: str) -> Node | None:
        """Return the node that makes a value, if it is of this operator."""
        producer = self.producers.get(value)
        if producer and producer.op == op:
            return producer
        return None

    def before_reshape(self, value: str) -> str:
        """Return the value that was reshaped to make this one; or else this one."""
        reshape = self.made_by(value, "Reshape")
        if reshape and reshape.inputs:
            return reshape.inputs[0]
        return value

    def followers(self, node: Node, *chain: str) -> list[Node]:
        """Return the nodes that a node's output reaches through these operators, in turn."""
        nodes = [node]
        for op in chain:
            following = []
            for earlier in nodes:
                following += [later for later in self._next_nodes(earlier) if later.op == op]
            nodes = following[:_MOST_BRANCHES]
        return nodes

    def _next_nodes(self, node: Node) -> list[Node]:
        """Return the first few nodes that take a node's first output."""
        if not node.outputs:
            return []
        consumers = self.consumers.get(node.outputs[0], [])
        return [consumer for consumer, _ in consumers[:_MOST_BRANCHES]]

    def group_norm_parameter(self, node: Node) -> str | None:
        """Return `weight` for a group norm's Mul, `bias` for its Add, and else None."""
        if node.op not in _GROUP_NORM_STEPS:
            return None
        parameter, chains = _GROUP_NORM_STEPS[node.op]
        for chain in chains:
            if self._comes_after(node, chain):
                return parameter
        return None

    def _comes_after(self, node: Node, chain: tuple[str, ...]) -> bool:
        """Return whether first inputs lead back from a node through these operators."""
        for op in chain:
            if not node.inputs:
                return False
            earlier = self.made_by(node.inputs[0], op)
            if earlier is None:
                return False
            node = earlier
        return True
