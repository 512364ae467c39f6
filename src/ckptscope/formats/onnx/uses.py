"""Who uses each tensor of a graph, and so what it is for."""

import re
from collections import defaultdict
from typing import NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.core.tensors import NodeUse, QuantizedInput, Role, Tensor
from ckptscope.formats.onnx.graph import Graph, Held, Node

_PLUMBING_ELEMENTS = 16
_MOST_STEPS = 4096  # followed from one tensor

_ANONYMOUS = re.compile(
    r"onnx::|^/|_output_\d|^\d+(_\w+)?$|^val_\d|^_v_\d|^(const|scalar_tensor|ortshared)(_|$)"
    r"|(^|[/_])Constant|^$"
)
QUANTIZED_SUFFIX = re.compile(r"(_quantized|_scales?|_zero_points?|_Q\d|_Bnb4|_absmax)$")
RECURRENT = ("LSTM", "GRU", "RNN", "DynamicQuantizeLSTM")

# Operators that hand their first input on, still the same weight.
_CARRIERS = frozenset(
    {"Identity", "Cast", "CastLike", "DequantizeLinear", "QuantizeLinear", "Transpose", "Reshape",
     "Unsqueeze", "Squeeze"}
)  # fmt: skip
_WEIGHT_INPUTS = {
    "MatMul": (0, 1), "FusedMatMul": (0, 1), "MatMulInteger": (0, 1), "Einsum": (0, 1),
    "Gemm": (0, 1, 2), "FusedGemm": (0, 1, 2), "QGemm": (3, 6), "QLinearMatMul": (3,),
    "MatMulIntegerToFloat": (1, 6), "DynamicQuantizeMatMul": (1, 4),
    "MatMulNBits": (1, 5), "MatMulBnb4": (1,), "Attention": (1, 2), "QAttention": (1, 2),
    "Conv": (1, 2), "FusedConv": (1, 2), "ConvTranspose": (1, 2), "ConvInteger": (1,),
    "QLinearConv": (3, 8), "DeformConv": (1, 3), "PRelu": (1,),
    "LayerNormalization": (1, 2), "GroupNormalization": (1, 2), "InstanceNormalization": (1, 2),
    "RMSNormalization": (1,), "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3, 4), "BatchNormalization": (1, 2, 3, 4),
    **dict.fromkeys(RECURRENT, (1, 2, 3, 7)),
}  # fmt: skip
_QUANTIZATION_INPUTS = {
    "DequantizeLinear": (1, 2), "QuantizeLinear": (1, 2), "MatMulInteger": (2, 3),
    "ConvInteger": (2, 3), "QLinearMatMul": (1, 2, 4, 5, 6, 7), "QLinearConv": (1, 2, 4, 5, 6, 7),
    "QGemm": (1, 2, 4, 5, 7, 8), "MatMulIntegerToFloat": (2, 3, 4, 5),
    "DynamicQuantizeMatMul": (2, 3), "MatMulNBits": (2, 3, 4), "MatMulBnb4": (2,),
    "GatherBlockQuantized": (2, 3), "DynamicQuantizeLSTM": (8, 9, 10, 11),
}  # fmt: skip
# For an operator and the input that takes quantized integers, those of the scale and zero point.
_SCALE_AND_ZERO_POINT = {
    ("DequantizeLinear", 0): (1, 2), ("MatMulInteger", 1): (None, 3), ("ConvInteger", 1): (None, 3),
    ("QLinearMatMul", 3): (4, 5), ("QLinearConv", 3): (4, 5), ("QGemm", 3): (4, 5),
    ("MatMulIntegerToFloat", 1): (3, 5), ("DynamicQuantizeMatMul", 1): (2, 3),
    ("MatMulNBits", 1): (2, 3), ("MatMulBnb4", 1): (2, None), ("GatherBlockQuantized", 0): (2, 3),
}  # fmt: skip
_MOST_DESCRIBED = 8
# Backwards from a group norm's Add. With one channel in each group, the last Reshape may be gone.
_GROUP_NORMS = (
    ("Mul", "Reshape", "InstanceNormalization"),
    ("Mul", "InstanceNormalization", "Reshape"),
)
_STATE_INPUTS = (5, 6)  # of a recurrent layer


class Use(NamedTuple):
    node: Node
    input: int
    value: str  # the name under which the node takes it
    rearranged: bool  # on the way there


class Uses:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.consumers: dict[str, list[tuple[Node, int]]] = defaultdict(list)
        self.producers = {output: node for node in graph.nodes for output in node.outputs}
        for node in graph.nodes:
            for position, name in enumerate(node.inputs):
                self.consumers[name].append((node, position))
        self.consumers.pop("", None)
        self.stored = {held.tensor.name: held.tensor for held in graph.held}
        self._has_initializers = any(held.site == "initializer" for held in graph.held)
        self._followed: dict[str, list[Use]] = {}
        self._steps = 64 * _MOST_STEPS + 8 * sum(len(node.inputs) for node in graph.nodes)

    def of(self, name: str) -> list[Use]:
        """The nodes that take a value, directly or through carriers."""
        if name in self._followed:
            return self._followed[name]
        uses = self._followed[name] = []
        queue, seen = [(name, False)], {name}
        for value, rearranged in queue:
            for node, position in self.consumers.get(value, ())[:_MOST_STEPS]:
                self._steps -= 1
                if self._steps < 0:
                    return uses
                uses.append(Use(node, position, value, rearranged))
                if position == 0 and node.op in _CARRIERS and node.outputs[:1]:
                    moves = node.op in ("Transpose", "Reshape", "Unsqueeze", "Squeeze")
                    if node.outputs[0] not in seen:
                        seen.add(node.outputs[0])
                        queue.append((node.outputs[0], rearranged or moves))
        return uses

    def is_anonymous(self, name: str) -> bool:
        return name in self.graph.folded_from or _ANONYMOUS.search(name) is not None

    def classify(self, held: Held) -> tuple[Role, bool]:
        """A tensor's role, and whether its name says nothing."""
        tensor = held.tensor
        whole_numbers = not tensor.dtype.holds_reals
        producer = self.producers.get(tensor.name)
        anonymous = self.is_anonymous(tensor.name) or (whole_numbers and producer is not None)
        uses = self.of(tensor.name)
        if self._is_bookkeeping(tensor, uses):
            return Role.QUANTIZATION, anonymous
        if self.is_statistic(tensor):
            return Role.BUFFER, anonymous
        if held.site == "attribute":
            return Role.WEIGHT, False
        if any(self._is_weight_input(tensor, use) for use in uses):
            return Role.WEIGHT, anonymous
        if anonymous and tensor.elements <= _PLUMBING_ELEMENTS:
            return Role.PLUMBING, True
        is_state = any(use.node.op in RECURRENT and use.input in _STATE_INPUTS for use in uses)
        if is_state or tensor.dtype in ("int64", "bool") or tensor.dtype.kind is Kind.STRING:
            return Role.BUFFER, anonymous
        if any(source.endswith("inv_freq") for source in self.sources_of(tensor.name)):
            return Role.BUFFER, anonymous  # a rotary table
        if anonymous and held.site == "constant" and self._has_initializers:
            return Role.BUFFER, True  # a tracer's own value, such as a detector's anchors
        return Role.CONSTANT if anonymous else Role.WEIGHT, anonymous

    def _is_bookkeeping(self, tensor: Tensor, uses: list[Use]) -> bool:
        stem, _, suffix = tensor.name.rpartition("_")
        if suffix == "scale" and f"{stem}_quantized" in self.stored:
            return True
        return any(use.input in _QUANTIZATION_INPUTS.get(use.node.op, ()) for use in uses)

    def _is_weight_input(self, tensor: Tensor, use: Use) -> bool:
        node = use.node
        if self.group_norm_parameter(node):
            return True
        if node.op == "InstanceNormalization" and self._made_by(node.inputs[0], "Reshape"):
            return not self.is_anonymous(tensor.name)  # a group norm's stand-in ones and zeros
        if use.input in _WEIGHT_INPUTS.get(node.op, ()):
            return True
        if node.op in ("Gather", "GatherBlockQuantized"):  # an embedding
            return use.input == 0 and len(tensor.shape) == 2 and tensor.dtype != "int64"
        if node.op == "Exp":  # a learned log-scale
            return tensor.elements > 1
        if node.op == "Add" and len(tensor.shape) == 1 and tensor.dtype.holds_reals:  # a bias
            return any(self._made_by(name, "MatMul") for name in node.inputs[:2])
        return False

    def group_norm_parameter(self, node: Node) -> str | None:
        """The parameter that a node applies, if it is a group norm's Mul or its Add."""
        if node.op not in ("Mul", "Add"):
            return None
        chains = (chain[node.op == "Mul" :] for chain in _GROUP_NORMS)
        is_last = any(self._follows(node, chain) for chain in chains)
        return {"Mul": "weight", "Add": "bias"}[node.op] if is_last else None

    def followers(self, node: Node, *chain: str) -> list[Node]:
        """The nodes that its output reaches through these operators, in turn."""
        nodes = [node]
        for op in chain:
            outputs = (output for step in nodes for output in step.outputs[:1])
            takers = (use[0] for output in outputs for use in self.consumers.get(output, ())[:8])
            nodes = [taker for taker in takers if taker.op == op][:8]
        return nodes

    def before_reshape(self, value: str) -> str:
        maker = self._made_by(value, "Reshape")
        return maker.inputs[0] if maker and maker.inputs else value

    def _follows(self, node: Node, chain: tuple[str, ...]) -> bool:
        step: Node | None = node
        for op in chain:
            step = self._made_by(step.inputs[0], op) if step and step.inputs else None
        return step is not None

    def sources_of(self, name: str) -> list[str]:
        """What the exporter folded into a value, or into the one that it was quantized from."""
        folded_from = self.graph.folded_from
        unquantized = QUANTIZED_SUFFIX.sub("", name).removesuffix("_DQ")
        return folded_from.get(name) or folded_from.get(unquantized, [])

    def quantization_of(self, tensor: Tensor) -> QuantizedInput | None:
        """Optimisers merge equal scales and zero points, so only its node can tell a weight's."""
        for node, position, value, _ in self.of(tensor.name)[:_MOST_DESCRIBED]:
            places = _SCALE_AND_ZERO_POINT.get((node.op, position))
            if places and value == tensor.name:
                inputs = dict(enumerate(node.inputs))
                scale, zero_point = (inputs.get(at or -1) or None for at in places)
                group_index = inputs.get(4) or None if node.op == "MatMulNBits" else None
                return QuantizedInput(
                    node.op, scale, zero_point, group_index, tuple(node.attributes.items())
                )
        return None

    def is_bias(self, tensor: Tensor) -> bool:
        """A recurrent layer's biases and peepholes have a row for each direction."""
        return any(use.node.op in RECURRENT and use.input in (3, 7) for use in self.of(tensor.name))

    def is_statistic(self, tensor: Tensor) -> bool:
        """Whether it is a batch norm's running mean or variance."""
        uses = self.of(tensor.name)
        return any(use.node.op == "BatchNormalization" and use.input >= 3 for use in uses)

    def normalized_by(self, statistic: Tensor) -> tuple[str, ...]:
        """Return the nodes whose output goes to this statistic's batch norm, and nowhere else."""
        norms = (use.node for use in self.of(statistic.name) if use.node.op == "BatchNormalization")
        inputs = (norm.inputs[0] for norm in norms)
        return tuple(
            self.producers[value].name
            for value in inputs
            if value in self.producers and len(self.consumers[value]) == 1
        )

    def described(self, tensor: Tensor) -> tuple[NodeUse, ...]:
        """The first nodes that compute with a tensor, beyond those that only hand it on."""
        uses = [use for use in self.of(tensor.name) if use.node.op not in _CARRIERS or use.input]
        return tuple(
            NodeUse(node.name, node.op, position, tuple(node.attributes.items()))
            for node, position, _, _ in uses[:_MOST_DESCRIBED]
        )

    def is_copy(self, tensor: Tensor) -> bool:
        """Whether it only rearranges another stored tensor, as a tied head does."""
        sources = self.sources_of(tensor.name)
        original = self.stored.get(sources[0]) if len(sources) == 1 else None
        return (
            original is not None and original is not tensor and original.shape[::-1] == tensor.shape
        )

    def _made_by(self, value: str, op: str) -> Node | None:
        maker = self.producers.get(value)
        return maker if maker and maker.op == op else None
