"""Recovers the names and layouts that a graph's weights had in the torch model it came from.

torch's exporters transpose, stack and merge parameters, and store the results under names such as
`onnx::MatMul_42`. The dynamo exporter leaves notes of what it did; the legacy one leaves only the
names of nodes. `neighbours` infers what it can from those.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from math import prod

from ckptscope.core.shapes import Rearrangement, Shape, Window
from ckptscope.core.steps import Step, StepKind, reshape_step, transpose_step
from ckptscope.core.tensors import Parameter, Recovered, Tensor
from ckptscope.formats.onnx import scopes
from ckptscope.formats.onnx.graph import Node
from ckptscope.formats.onnx.neighbours import OWN_CLASS, Clue, Neighbours
from ckptscope.formats.onnx.operators import MATMULS, PACKED_MATMULS, RECURRENT, TORCH_PARAMETERS
from ckptscope.formats.onnx.uses import QUANTIZED_SUFFIX, Use, Uses

_MOST_NAMES = 200  # for one tensor
_FOLDED_FROM = "the exporter's folded_from record"
_PARAMETER_NAME = re.compile(r"\w\.\w|^(weight|bias)")

# Where a module's class is not known, only these operators prove that it has such a parameter.
_CONVOLUTIONS = ("Conv", "ConvTranspose", "ConvInteger", "QLinearConv")
_LAYER_OPERATORS = (*MATMULS, *_CONVOLUTIONS, "Gemm", "PRelu")
_ATTENTION_PARAMETERS = {("Add", 1): "in_proj_bias", ("Gemm", 2): "out_proj.bias"}

# The dynamo exporter names nodes and values after torch's operations.
_CAST_VALUE = r"(_to_copy|to|type_as)(_\d+)?"
_TRANSPOSED_VALUE = r"(t|numpy_t|permute|transpose)(_\d+)?"
_TRANSPOSING_OPERATIONS = ("linear", "rnn", "lstm", "gru")
# ONNX Runtime's quantizer makes a Gemm a MatMul, and marks the weight that it transposes for that.
_TRANSPOSED_MARK = re.compile(r"_Transposed(?=_quantized$)")

# For each of torch's gates in turn, its place in ONNX: iofc to ifgo, and zrh to rzn.
_GATE_ORDER = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
# For each input of a recurrent operator: a name for it, its rank, and the parameters in it.
_RECURRENT_INPUTS = {
    1: ("weight_ih", 3, ("weight_ih",)),
    2: ("weight_hh", 3, ("weight_hh",)),
    3: ("bias", 2, ("bias_ih", "bias_hh")),
}
_RECURRENT_PARAMETER = r"(?:(?P<module>.*)\.)?\w+_l(?P<layer>\d{1,6})(_reverse)?"


def recover(uses: Uses, tensors: Sequence[Tensor]) -> dict[str, tuple[Recovered, ...]]:
    """Return the names that these weights had, by stored name, where those are different.

    A name that two tensors claim goes to neither. Scales and zero points follow their weights.
    """
    finder = _NameFinder(uses)
    claims = {tensor.name: finder.names_of(tensor) for tensor in tensors}
    taken = uses.stored.keys() - _give_names_to_copies(uses, claims)
    claim_counts = Counter(claim.name for own in claims.values() for claim in own)
    uncontested = {name for name, count in claim_counts.items() if count == 1} - taken

    recovered = {}
    for name, own in claims.items():
        granted = [claim for claim in own if claim.name == name or claim.name in uncontested]
        if any(claim.name != name for claim in granted):
            recovered[name] = tuple(granted)
    return recovered | _names_of_companions(uses, recovered)


def _give_names_to_copies(uses: Uses, claims: dict[str, list[Recovered]]) -> set[str]:
    """Withdraw each tied embedding's claim to its head's name, and return the names so freed.

    The dynamo exporter stores such an embedding under the head's name, beside the head's transposed
    copy. The copy gets that name, if the embedding has one of its own to fall back on.
    """
    freed = set()
    for copy, sources in uses.graph.folded_from.items():
        if len(sources) != 1 or sources[0] in freed:
            continue
        original = sources[0]
        claimed_by_copy = [claim.name for claim in claims.get(copy, ())]
        if claimed_by_copy == [original] and len(claims.get(original, ())) > 1:
            claims[original] = [claim for claim in claims[original] if claim.name != original]
            freed.add(original)
    return freed


def _names_of_companions(
    uses: Uses, recovered: dict[str, tuple[Recovered, ...]]
) -> dict[str, tuple[Recovered, ...]]:
    """Return names for the scales and zero points of the weights whose names were recovered."""
    weights_by_stem = {QUANTIZED_SUFFIX.sub("", name): name for name in recovered}
    companions = {}
    for name, tensor in uses.stored.items():
        suffix = QUANTIZED_SUFFIX.search(name)
        if suffix is None or name in recovered:
            continue
        weight = weights_by_stem.get(name[: suffix.start()])
        if not weight:
            continue
        clues = []
        for weight_name in recovered[weight]:
            stem = QUANTIZED_SUFFIX.sub("", weight_name.name)
            clues.append(Clue(stem + suffix[0], f"belongs to {weight}", weight_name.doubt))
        if not any(clue.name in uses.stored for clue in clues):
            step = _companion_step(tensor, recovered[weight][0])
            companions[name] = tuple(_one_parameter(clue, step) for clue in clues)
    return companions


def _companion_step(companion: Tensor, weight: Recovered) -> Step | None:
    """Return the transposition of a matrix of block scales, if its weight is transposed."""
    step = weight.parameters[0].step
    if step is not None and step.kind is StepKind.TRANSPOSE and len(companion.shape) == 2:
        return transpose_step(companion.shape)
    return None


class _NameFinder:
    """Finds the names that a tensor has a claim to, whatever other tensors claim."""

    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._neighbours = Neighbours(uses)
        self._recurrent_layers = _number_recurrent_layers(uses.graph.nodes)

    def names_of(self, tensor: Tensor) -> list[Recovered]:
        """Return a tensor's names. It has several if the exporter merged equal parameters."""
        anonymous = self._uses.is_anonymous(tensor.name)
        if not anonymous and len(tensor.shape) == 2 and _TRANSPOSED_MARK.search(tensor.name):
            clue = Clue(_TRANSPOSED_MARK.sub("", tensor.name), "ONNX Runtime's mark on it")
            return [_one_parameter(clue, transpose_step(tensor.shape))]

        names = []
        if not anonymous:
            names.append(_one_parameter(Clue(tensor.name, "its stored name")))
        for use in self._uses.of(tensor.name):
            for found in self._from_use(tensor, use, anonymous):
                if len(names) < _MOST_NAMES and not _is_among(found.name, names, anonymous):
                    names.append(found)
        return names

    def _from_use(self, tensor: Tensor, use: Use, anonymous: bool) -> Iterator[Recovered]:
        """Yield the names that one node shows for a tensor that it takes."""
        node = use.node
        if use.rearranged:
            return
        if node.op == "Identity":
            if not anonymous:
                yield from self._from_identity(tensor, node)
        elif parameter := self._uses.group_norm_parameter(node):
            if anonymous:
                yield from self._from_group_norm(tensor, node, parameter)
        elif node.op in RECURRENT:
            if anonymous:
                yield from self._from_recurrent_layer(tensor, use)
        elif node.op in TORCH_PARAMETERS:
            yield from self._from_layer(tensor, use, anonymous)

    def _from_identity(self, tensor: Tensor, node: Node) -> Iterator[Recovered]:
        """Yield the name of an equal parameter, which the legacy exporter merged with this one."""
        if not node.outputs:
            return
        name = node.outputs[0]
        if not self._uses.is_anonymous(name) and _PARAMETER_NAME.search(name):
            yield _one_parameter(Clue(name, f"an Identity node repeats {tensor.name}"))

    def _from_group_norm(self, tensor: Tensor, node: Node, parameter: str) -> Iterator[Recovered]:
        folded = self._folded_parameters(tensor)
        module = self._neighbours.module_of(node, "GroupNorm")
        if len(folded) == 1 and (module is None or module.doubt):
            yield _one_parameter(Clue(folded[0], _FOLDED_FROM), _flattening(tensor))
        elif module:
            yield _one_parameter(module.child(parameter), _flattening(tensor))

    def _from_recurrent_layer(self, tensor: Tensor, use: Use) -> Iterator[Recovered]:
        module = self._neighbours.module_of(use.node, "LSTM|GRU|RNN")
        layer = self._recurrent_layers[use.node]
        folded = self._folded_parameters(tensor)
        if folded and (stated := re.fullmatch(_RECURRENT_PARAMETER, folded[0])):
            module = Clue(stated["module"] or "", _FOLDED_FROM)
            layer = int(stated["layer"])
        if module and (found := _recurrent_weight(tensor, use, module, layer)):
            yield found

    def _from_layer(self, tensor: Tensor, use: Use, anonymous: bool) -> Iterator[Recovered]:
        """Yield the names of a parameter of a Linear layer, a convolution, a norm or the like."""
        node = use.node
        step = None
        if anonymous:
            step = _step_to_torch_layout(tensor, use)
        if step and node.op in MATMULS and node.scopes:  # the dynamo exporter says what it did
            if re.fullmatch(_CAST_VALUE, tensor.name):
                step = None
            elif not _was_transposed(tensor, node):
                return
        suffix = _quantized_suffix(tensor.name)
        for clue in self._layer_clues(tensor, use, anonymous):
            yield _one_parameter(Clue(clue.name + suffix, clue.evidence, clue.doubt), step)

    def _layer_clues(self, tensor: Tensor, use: Use, anonymous: bool) -> Iterator[Clue]:
        """Yield names from the exporter's notes, or else from the nodes around the layer."""
        node = use.node
        parameters, _ = TORCH_PARAMETERS[node.op]
        if use.input not in parameters:
            return
        folded: Sequence[str] = ()
        if node.op in _LAYER_OPERATORS:
            folded = self._folded_parameters(tensor)
        if len(folded) == 1:
            yield Clue(folded[0], _FOLDED_FROM)

        clue = None
        module = scopes.module_of(node)
        if module is not None and scopes.class_of(node):
            clue = _clue_from_class(tensor, use, module, folded, anonymous)
        elif anonymous and not folded and node.op in _LAYER_OPERATORS:
            clue = self._neighbours.name_of(node, parameters[use.input])
        if clue:
            yield clue

    def _folded_parameters(self, tensor: Tensor) -> Sequence[str]:
        """Return the parameters that the exporter says it computed a tensor from."""
        sources = self._uses.sources_of(tensor.name)
        if len(sources) == 1 and not self._uses.is_anonymous(sources[0]):
            return sources
        return [name for name in sources if _PARAMETER_NAME.search(name)]


def _clue_from_class(
    tensor: Tensor, use: Use, module: str, folded: Sequence[str], anonymous: bool
) -> Clue | None:
    """Return the name that a parameter has in a module whose class the exporter noted."""
    node = use.node
    doubt = ""
    if not scopes.is_library_layer(node):
        if any(scopes.parent_of(name) == module for name in (*folded, tensor.name)):
            return None  # the module's own name for it is known
        doubt = OWN_CLASS
    scope = Clue(module, f"the module scope of {node.name}", doubt)

    module_class = scopes.class_of(node)
    if module_class == "MultiheadAttention":
        if anonymous or (node.op, use.input) not in _ATTENTION_PARAMETERS:
            return None
        return scope.child(_ATTENTION_PARAMETERS[node.op, use.input])
    parameters, classes = TORCH_PARAMETERS[node.op]
    is_from_parameter = bool(folded) or not anonymous
    if is_from_parameter and re.fullmatch(classes, module_class):
        return scope.child(parameters[use.input])
    return None


def _one_parameter(clue: Clue, step: Step | None = None) -> Recovered:
    """Return the record of a tensor that holds one parameter."""
    return Recovered(clue.name, clue.evidence, (Parameter(clue.name, step),), clue.doubt)


def _is_among(name: str, names: Sequence[Recovered], anonymous: bool) -> bool:
    """Return whether a name was found before, perhaps for an earlier call of its module."""
    if anonymous:
        return any(scopes.is_repeated_call(name, known.name) for known in names)
    return any(name == known.name for known in names)


def _quantized_suffix(name: str) -> str:
    if suffix := QUANTIZED_SUFFIX.search(name):
        return suffix[0]
    return ""


def _step_to_torch_layout(tensor: Tensor, use: Use) -> Step | None:
    """Return what gives an anonymous weight its shape in torch again."""
    rank = len(tensor.shape)
    if use.node.op == "PRelu" and rank > 1 and tensor.elements in tensor.shape:
        return _flattening(tensor)
    if rank == 2 and _takes_in_by_out(use):
        return transpose_step(tensor.shape)
    return None


def _takes_in_by_out(use: Use) -> bool:
    """Return whether a node takes a matrix as [in, out], where torch has [out, in]."""
    node = use.node
    if node.op == "Gemm":
        return use.input == 1 and not node.attributes.get("transB")
    return node.op in MATMULS and node.op not in PACKED_MATMULS


def _was_transposed(tensor: Tensor, node: Node) -> bool:
    """Return whether the dynamo exporter's names show that it transposed a product's weight."""
    if node.scopes[-1].startswith(_TRANSPOSING_OPERATIONS):
        return True
    return re.fullmatch(_TRANSPOSED_VALUE, tensor.name) is not None


def _flattening(tensor: Tensor) -> Step:
    return reshape_step(StepKind.FLATTEN, (tensor.elements,))


def _number_recurrent_layers(nodes: Sequence[Node]) -> dict[Node, int]:
    """Return which layer of its module each recurrent node is.

    A module has a node for each layer and call. A second call's nodes take the same weights.
    """
    layers_by_module: dict[str | None, dict[tuple[str, ...], int]] = defaultdict(dict)
    numbers = {}
    for node in nodes:
        if node.op in RECURRENT:
            layers = layers_by_module[scopes.module_of(node)]
            weights = tuple(node.inputs[1:4])
            numbers[node] = layers.setdefault(weights, len(layers))
    return numbers


def _recurrent_weight(tensor: Tensor, use: Use, module: Clue, layer: int) -> Recovered | None:
    """Return torch's parameters in a recurrent layer's tensor; None if its shape doesn't fit.

    ONNX stacks the layer's directions, joins its two biases and has its gates in another order.
    """
    if use.input not in _RECURRENT_INPUTS:
        return None
    label, rank, names = _RECURRENT_INPUTS[use.input]
    if len(tensor.shape) != rank:
        return None
    if suffix := _quantized_suffix(tensor.name):  # the quantizer's layout stays with its scales
        return _one_parameter(module.child(f"{label}_l{layer}{suffix}"))

    gates = _GATE_ORDER[use.node.op.removeprefix("DynamicQuantize")]
    directions, rows, *columns = tensor.shape
    if directions not in (1, 2) or rows % (len(names) * len(gates)):
        return None
    shape = (rows // len(names), *columns)
    parameters: list[Parameter] = []
    for direction in ("", "_reverse")[:directions]:
        for name in names:
            path = scopes.within(module.name, f"{name}_l{layer}{direction}")
            start = len(parameters) * prod(shape)
            parameters.append(Parameter(path, _unstacking(shape, start, gates)))
    stacked_name = scopes.within(module.name, f"{label}_l{layer}")
    return Recovered(stacked_name, module.evidence, tuple(parameters), module.doubt)


def _unstacking(shape: Shape, start: int, gates: Sequence[int]) -> Step:
    """Return the step that takes one parameter from `start` on, with its gates in torch's order."""
    gate_size = prod(shape) // len(gates)
    windows = tuple(Window((gate_size,), (1,), start + gate * gate_size) for gate in gates)
    return Step(StepKind.UNSTACK_GATES, rearrangement=Rearrangement(shape, windows))
