"""Finds the layer that a constant belongs to, from the operator that takes it.

The converter names a constant after all the TensorFlow operations that it was fused from, as in
`net/bn/batchnorm/mul;net/conv/convolution;net/conv/BiasAdd`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ckptscope.core.tensors import Parameter, Recovered, Tensor

_DOUBT = "the converter names constants after operations, and may fold one layer into another"


class Node(NamedTuple):
    """An operator, with the names of its inputs, and that of its first output."""

    op: str
    inputs: Sequence[str]
    output: str


class _Input(NamedTuple):
    """What an operator calls one of its inputs, and a pattern for the operation of its layer."""

    name: str
    operation: str


_CONVOLUTION = r"convolution|Conv[23]D"
_DEPTHWISE = r"depthwise"
_DENSE = r"(Tensordot/)?MatMul|einsum/Einsum"
_TRANSPOSED = r"conv_transpose|conv2d_transpose"
_LOOKUP = r"(GatherV2|embedding_lookup)(/\w+)?"
# By an operator, and the position of the input.
WEIGHT_INPUTS = {
    ("CONV_2D", 1): _Input("filter", _CONVOLUTION),
    ("CONV_2D", 2): _Input("bias", _CONVOLUTION),
    ("CONV_3D", 1): _Input("filter", _CONVOLUTION),
    ("CONV_3D", 2): _Input("bias", _CONVOLUTION),
    ("DEPTHWISE_CONV_2D", 1): _Input("filter", _DEPTHWISE),
    ("DEPTHWISE_CONV_2D", 2): _Input("bias", _DEPTHWISE),
    ("TRANSPOSE_CONV", 1): _Input("filter", _TRANSPOSED),
    ("TRANSPOSE_CONV", 3): _Input("bias", _TRANSPOSED),
    ("FULLY_CONNECTED", 1): _Input("weights", _DENSE),
    ("FULLY_CONNECTED", 2): _Input("bias", _DENSE),
    ("EMBEDDING_LOOKUP", 1): _Input("embeddings", _LOOKUP),
    ("GATHER", 0): _Input("embeddings", _LOOKUP),
}
# By an operator that takes any value, so that only a name shows a variable.
_VARIABLE_INPUTS = {
    "ADD": _Input("bias", r"(BiasAdd|[Aa]dd(_\d+)?)/ReadVariableOp"),
    "MUL": _Input("scale", r"[Mm]ul(_\d+)?/ReadVariableOp"),
    "PRELU": _Input("alpha", r"(Neg|add)(/\w+)?"),
}


def recovered_name(node: Node, position: int) -> Recovered | None:
    """Return the name of a node's constant input, such as `net/conv/filter`, or else None."""
    own_name = node.inputs[position]
    if role := WEIGHT_INPUTS.get((node.op, position)):
        witnesses = [*node.inputs[1:2], own_name, node.output]  # the first is the layer's weight
    elif role := _VARIABLE_INPUTS.get(node.op):
        witnesses = [own_name]
    else:
        return None
    for witness in witnesses:
        found = (re.fullmatch(rf"(.+?)/({role.operation})\d*", own) for own in witness.split(";"))
        layers = {match[1] for match in found if match}
        if len(layers) == 1:
            return _recovered(f"{layers.pop()}/{role.name}", f"the {node.op} that takes it")
    return None


def without_contested_names(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors, of which none keeps a recovered name that another has too."""
    claims = Counter(name for own in tensors if own.graph for name, *_ in own.graph.recovered)
    settled = []
    for tensor in tensors:
        if tensor.graph and tensor.graph.recovered:
            own = tuple(item for item in tensor.graph.recovered if claims[item.name] == 1)
            tensor = tensor._replace(graph=tensor.graph._replace(recovered=own))
        settled.append(tensor)
    return settled


def with_scales_named(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors, with each scale and zero point named after its weight's new name."""
    names = {}
    for tensor in tensors:
        if tensor.graph and tensor.graph.quantization and tensor.graph.recovered:
            parts = tensor.graph.quantization
            for kind, part in (("scale", parts.scale), ("zero_point", parts.zero_point)):
                names[part] = _recovered(f"{tensor.label}/{kind}", "its weight")
    named = []
    for tensor in tensors:
        if tensor.graph and tensor.name in names:
            tensor = tensor._replace(graph=tensor.graph._replace(recovered=(names[tensor.name],)))
        named.append(tensor)
    return named


def _recovered(name: str, evidence: str) -> Recovered:
    return Recovered(name, evidence, (Parameter(name),), _DOUBT)
