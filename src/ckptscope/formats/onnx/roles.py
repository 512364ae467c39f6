"""Works out what each of a graph's tensors is for, from the nodes that use it.

A graph stores weights in the same way as it stores shapes, masks and scales, so only their uses
tell them apart.
"""

from collections.abc import Sequence

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import GraphFacts, NodeUse, QuantizedInput, Role, Tensor
from ckptscope.formats.onnx import operators
from ckptscope.formats.onnx.uses import Use, Uses

_PLUMBING_ELEMENTS = 16
_MOST_USES = 8  # that are recorded, for one tensor


class RoleFinder:
    """Tells the role of each tensor in one graph, and the other facts that its uses show."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._has_initializers = any(site == "initializer" for _, site in uses.graph.stored)

    def examine(self, tensor: Tensor, site: str) -> tuple[Role, GraphFacts]:
        """Return a tensor's role, and all the facts about it but its recovered names."""
        uses = self._uses.of(tensor.name)
        statistic_uses = list(filter(_takes_statistic, uses))
        sources = self._uses.sources_of(tensor.name)
        facts = GraphFacts(
            site=site,
            anonymous=self._is_anonymous(tensor),
            used=bool(uses),
            is_copy=self._is_copy(tensor, sources),
            is_bias=any(map(_takes_recurrent_bias, uses)),
            is_statistic=bool(statistic_uses),
            folded_from=sources,
            quantization=_quantization(tensor, uses),
            uses=_computing_uses(uses),
            normalized=self._normalized_nodes(statistic_uses),
        )
        role = self._role(tensor, facts, uses)
        if site == "attribute" and role is Role.WEIGHT:  # the attribute's name says what it is
            facts = facts._replace(anonymous=False)
        return role, facts

    def _role(self, tensor: Tensor, facts: GraphFacts, uses: Sequence[Use]) -> Role:
        """Return the first role that there is evidence for, the strongest evidence first."""
        if self._is_scale_or_zero_point(tensor, uses):
            return Role.QUANTIZATION
        if facts.is_statistic:
            return Role.BUFFER
        if facts.site == "attribute":
            return Role.WEIGHT
        for use in uses:
            if self._takes_weight(use, tensor):
                return Role.WEIGHT
        if facts.anonymous and tensor.elements <= _PLUMBING_ELEMENTS:
            return Role.PLUMBING
        if self._is_buffer(tensor, facts, uses):
            return Role.BUFFER
        if facts.anonymous:
            return Role.CONSTANT
        return Role.WEIGHT

    def _is_anonymous(self, tensor: Tensor) -> bool:
        """Return whether a tensor's name was made up, or is only that of a node's integers."""
        if self._uses.is_anonymous(tensor.name):
            return True
        return not tensor.dtype.holds_reals and tensor.name in self._uses.producers

    def _is_scale_or_zero_point(self, tensor: Tensor, uses: Sequence[Use]) -> bool:
        stem, _, suffix = tensor.name.rpartition("_")
        if suffix == "scale" and f"{stem}_quantized" in self._uses.stored:
            return True
        return any(use.input in operators.QUANTIZATION_INPUTS.get(use.node.op, ()) for use in uses)

    def _takes_weight(self, use: Use, tensor: Tensor) -> bool:
        """Return whether a node uses a tensor as only a weight is used."""
        node = use.node
        if self._uses.group_norm_parameter(node):
            return True
        if node.op == "InstanceNormalization" and self._uses.made_by(node.inputs[0], "Reshape"):
            return not self._uses.is_anonymous(tensor.name)  # a group norm's own ones and zeros
        if use.input in operators.WEIGHT_INPUTS.get(node.op, ()):
            return True
        if node.op in ("Gather", "GatherBlockQuantized"):  # an embedding
            return use.input == 0 and len(tensor.shape) == 2 and tensor.dtype != "int64"
        if node.op == "Exp":  # a learned log-scale
            return tensor.elements > 1
        if node.op == "Add" and len(tensor.shape) == 1 and tensor.dtype.holds_reals:  # a bias
            return any(self._uses.made_by(name, "MatMul") for name in node.inputs[:2])
        return False

    def _is_buffer(self, tensor: Tensor, facts: GraphFacts, uses: Sequence[Use]) -> bool:
        """Return whether a tensor that no node takes as a weight is known not to be learned."""
        if any(map(_takes_recurrent_state, uses)):
            return True
        if tensor.dtype in ("int64", "bool") or tensor.dtype.kind is Kind.STRING:
            return True
        if any(source.endswith("inv_freq") for source in facts.folded_from):  # a rotary table
            return True
        # Where parameters are initializers, a Constant is a tracer's own, as a detector's anchors.
        return facts.anonymous and facts.site == "constant" and self._has_initializers

    def _is_copy(self, tensor: Tensor, sources: Sequence[str]) -> bool:
        """Return whether it is the transpose of another stored tensor, as a tied head is."""
        if len(sources) != 1:
            return False
        original = self._uses.stored.get(sources[0])
        if original is None or original is tensor:
            return False
        return original.shape[::-1] == tensor.shape

    def _normalized_nodes(self, statistic_uses: Sequence[Use]) -> tuple[str, ...]:
        """Return the nodes whose output goes to one of these batch norms, and nowhere else."""
        names = []
        for use in statistic_uses:
            value = use.node.inputs[0]
            producer = self._uses.producers.get(value)
            if producer and len(self._uses.consumers[value]) == 1:
                names.append(producer.name)
        return tuple(names)


def _takes_statistic(use: Use) -> bool:
    return use.node.op == "BatchNormalization" and use.input >= operators.FIRST_STATISTIC_INPUT


def _takes_recurrent_bias(use: Use) -> bool:
    return use.node.op in operators.RECURRENT and use.input in operators.RECURRENT_BIAS_INPUTS


def _takes_recurrent_state(use: Use) -> bool:
    return use.node.op in operators.RECURRENT and use.input in operators.RECURRENT_STATE_INPUTS


def _quantization(tensor: Tensor, uses: Sequence[Use]) -> QuantizedInput | None:
    """Return how a node decodes a tensor of quantized integers; None for any other tensor.

    Optimizers merge equal scales and zero points, so their names don't tell whose they are.
    """
    for node, position, value, _ in uses[:_MOST_USES]:
        positions = operators.SCALE_AND_ZERO_POINT_INPUTS.get((node.op, position))
        if positions is None or value != tensor.name:
            continue
        scale_position, zero_point_position = positions
        return QuantizedInput(
            op=node.op,
            scale=node.input_at(scale_position),
            zero_point=node.input_at(zero_point_position),
            group_index=node.input_at(operators.GROUP_INDEX_INPUTS.get(node.op)),
            attributes=tuple(node.attributes.items()),
        )
    return None


def _computing_uses(uses: Sequence[Use]) -> tuple[NodeUse, ...]:
    """Return the first few nodes that compute with a tensor, and don't only pass it on."""
    found = []
    for node, position, _, _ in uses:
        if position == 0 and node.op in operators.PASS_THROUGH:
            continue
        found.append(NodeUse(node.name, node.op, position, tuple(node.attributes.items())))
        if len(found) == _MOST_USES:
            break
    return tuple(found)
