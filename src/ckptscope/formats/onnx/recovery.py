"""Recovers the names and layouts that torch's exporters took from a model's parameters."""

import re
from collections import Counter
from collections.abc import Iterator

from ckptscope.formats.onnx import scopes
from ckptscope.formats.onnx.graph import Node
from ckptscope.formats.onnx.recurrent import recurrent_weight
from ckptscope.formats.onnx.uses import QUANTIZED_SUFFIX, RECURRENT, Use, Uses
from ckptscope.model.layout import LayoutChange, Rearrangement, excerpt, transposition
from ckptscope.model.tensors import Parameter, Recovered, Tensor

_WEIGHT_THEN_BIAS = {1: "weight", 2: "bias"}
_MATMULS = {
    "MatMul": 1, "FusedMatMul": 1, "MatMulInteger": 1, "MatMulIntegerToFloat": 1,
    "DynamicQuantizeMatMul": 1, "QLinearMatMul": 3, "MatMulNBits": 1, "MatMulBnb4": 1,
}  # fmt: skip
_PACKED_MATMULS = ("MatMulNBits", "MatMulBnb4")  # their weights are already [out, in]

# For an operator, the parameter at each input, and a pattern for the module classes that emit it.
_PARAMETERS: dict[str, tuple[dict[int, str], str]] = {
    **{op: ({position: "weight"}, "Linear") for op, position in _MATMULS.items()},
    "Gemm": (_WEIGHT_THEN_BIAS, "Linear"),
    "Add": ({0: "bias", 1: "bias"}, "Linear"),
    "Gather": ({0: "weight"}, r"\w*(Word|Scaled)Embedding|Embedding"),
    "Conv": (_WEIGHT_THEN_BIAS, r"Conv\dd"),
    "ConvTranspose": (_WEIGHT_THEN_BIAS, r"ConvTranspose\dd"),
    "ConvInteger": ({1: "weight"}, r"Conv\dd"),
    "QLinearConv": ({3: "weight", 8: "bias"}, r"Conv\dd"),
    "PRelu": ({1: "weight"}, "PReLU"),
    "LayerNormalization": (_WEIGHT_THEN_BIAS, "LayerNorm"),
    "BatchNormalization": (
        _WEIGHT_THEN_BIAS | {3: "running_mean", 4: "running_var"},
        r"BatchNorm\dd",
    ),
}
_ATTENTION_PARAMETERS = {("Add", 1): "in_proj_bias", ("Gemm", 2): "out_proj.bias"}
# Without its class, only these operators prove that their module has such a parameter.
_TELLING = (*_MATMULS, "Gemm", "Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "PRelu")
_CAST = r" (_to_copy|to|type_as)(_\d+)?$"
_TRANSPOSING = r"^(linear|rnn|lstm|gru)| (t|numpy_t|permute|transpose)(_\d+)?$"
_TURNED_GEMM = re.compile(r"_Transposed(?=_quantized$)")  # the quantizer makes a Gemm a MatMul
_MOST_NAMES = 200  # for one tensor
_PARAMETER_NAME = re.compile(r"\w\.\w|^(weight|bias)")


def recover(uses: Uses, tensors: list[Tensor]) -> dict[str, tuple[Recovered, ...]]:
    """For each tensor's stored name, the names that it had. Contested names go to nobody."""
    finder = _NameFinder(uses)
    found = {tensor.name: finder.names_of(tensor) for tensor in tensors}
    vacated = _yield_to_copies(uses, found)
    claims = Counter(item.name for items in found.values() for item in items)
    recovered = {}
    for name, items in found.items():
        kept = [
            item
            for item in items
            if item.name == name
            or (claims[item.name] == 1 and (item.name not in uses.stored or item.name in vacated))
        ]
        if any(item.name != name for item in kept):
            recovered[name] = tuple(kept)
    return recovered | dict(_companions(uses, recovered))


def _yield_to_copies(uses: Uses, found: dict[str, list[Recovered]]) -> set[str]:
    """A tied embedding is stored under its head's name, beside the head's transposed copy.

    The copy takes that name, where the embedding has one of its own to fall back on.
    """
    vacated = set()
    for copy, sources in uses.graph.folded_from.items():
        owner = sources[0] if len(sources) == 1 else ""
        claimed = [item.name for item in found.get(copy, ())]
        if claimed == [owner] and len(found.get(owner, ())) > 1 and owner not in vacated:
            found[owner] = [item for item in found[owner] if item.name != owner]
            vacated.add(owner)
    return vacated


def _companions(
    uses: Uses, recovered: dict[str, tuple[Recovered, ...]]
) -> Iterator[tuple[str, tuple[Recovered, ...]]]:
    """Scales and zero points take the name of their weight; those of blocks turn with it."""
    weights = {QUANTIZED_SUFFIX.sub("", name): name for name in recovered}
    for name in uses.stored:
        suffix = QUANTIZED_SUFFIX.search(name)
        if suffix and name not in recovered and (weight := weights.get(name[: suffix.start()])):
            names = [QUANTIZED_SUFFIX.sub("", item.name) + suffix[0] for item in recovered[weight]]
            if not any(new in uses.stored for new in names):
                shape = uses.stored[name].shape
                turns = len(shape) == 2 and recovered[weight][0].parameters[0].rearrangement
                turned = (
                    transposition(shape)
                    if turns and turns.label is LayoutChange.TRANSPOSE
                    else None
                )
                yield name, tuple(_whole(new, f"belongs to {weight}", turned) for new in names)


def _whole(name: str, evidence: str, rearrangement: Rearrangement | None = None) -> Recovered:
    return Recovered(name, evidence, (Parameter(name, rearrangement),))


def _is_known(name: str, names: list[Recovered], anonymous: bool) -> bool:
    return any(
        name == known.name or (anonymous and scopes.is_repeated_call(name, known.name))
        for known in names
    )


class _NameFinder:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        nodes = uses.graph.nodes
        one_of_each_scope = {node.name.rpartition("/")[0]: node for node in nodes}.values()
        self._parents = scopes.parents_among(scopes.module_of(n) or "" for n in one_of_each_scope)
        self._products = Counter(scopes.module_of(node) for node in nodes if node.op in _MATMULS)
        self._paths = scopes.WholePaths(
            (module, name.rpartition(".")[0])
            for node in nodes
            if node.op in _PARAMETERS and not node.facts
            for name in node.inputs[1:]
            if name in uses.stored
            and name.endswith(("weight", "bias"))
            and (module := scopes.module_of(node))
        )
        self._layers: dict[Node, int] = {}
        counts: Counter[str | None] = Counter()
        for node in nodes:
            if node.op in RECURRENT:
                self._layers[node] = counts[scopes.module_of(node)]
                counts[scopes.module_of(node)] += 1

    def names_of(self, tensor: Tensor) -> list[Recovered]:
        anonymous = self._uses.is_anonymous(tensor.name)
        if _TURNED_GEMM.search(tensor.name) and len(tensor.shape) == 2 and not anonymous:
            name = _TURNED_GEMM.sub("", tensor.name)
            return [_whole(name, "ONNX Runtime's mark on it", transposition(tensor.shape))]
        names = [] if anonymous else [_whole(tensor.name, "its stored name")]
        for use in self._uses.of(tensor.name):
            for found in self._from_use(tensor, use, anonymous):
                if len(names) < _MOST_NAMES and not _is_known(found.name, names, anonymous):
                    names.append(found)
        return names

    def _from_use(self, tensor: Tensor, use: Use, anonymous: bool) -> Iterator[Recovered]:
        node = use.node
        if use.rearranged:
            return
        if node.op == "Identity" and node.outputs:
            # The legacy exporter merges equal parameters, and an Identity gives the lost name.
            lost = node.outputs[0]
            if not (anonymous or self._uses.is_anonymous(lost)) and _PARAMETER_NAME.search(lost):
                yield _whole(lost, f"an Identity node repeats {tensor.name}")
        elif parameter := self._uses.group_norm_parameter(node):
            if anonymous and (module := scopes.module_of(node)) is not None:
                flat = excerpt(LayoutChange.FLATTEN, (tensor.elements,))
                yield _whole(
                    _within(self._paths.of(module), parameter), f"the scope of {node.name}", flat
                )
        elif node.op in RECURRENT:
            if anonymous and (found := self._recurrent(tensor, use)):
                yield found
        elif node.op in _PARAMETERS:
            suffix = QUANTIZED_SUFFIX.search(tensor.name)
            rearrangement = _undoing(tensor, use) if anonymous else None
            if rearrangement and node.op in _MATMULS and node.facts.get("scopes"):
                # The dynamo exporter says which of torch's operators it folded.
                made_by = f"{node.facts['scopes'][-1]} {tensor.name}"
                if re.search(_CAST, made_by):
                    rearrangement = None
                elif not re.search(_TRANSPOSING, made_by):
                    return
            for name, evidence in self._evidence(tensor, use, anonymous):
                yield _whole(name + (suffix[0] if suffix else ""), evidence, rearrangement)

    def _evidence(self, tensor: Tensor, use: Use, anonymous: bool) -> Iterator[tuple[str, str]]:
        node = use.node
        by_input, classes = _PARAMETERS[node.op]
        parameter = by_input.get(use.input)
        if parameter is None:
            return
        module, module_class = scopes.module_of(node), scopes.class_of(node)
        folded = self._folded_parameters(tensor) if node.op in _TELLING else []
        if len(folded) == 1:
            yield folded[0], "the exporter's folded_from record"
        if module is not None and module_class:
            if module_class == "MultiheadAttention" and not anonymous:
                if inner := _ATTENTION_PARAMETERS.get((node.op, use.input)):
                    yield _within(module, inner), f"the module scope of {node.name}"
            elif re.fullmatch(classes, module_class) and (folded or not anonymous):
                yield _within(module, parameter), f"the module scope of {node.name}"
        elif anonymous and not folded and node.op in _TELLING:
            yield from self._from_neighbours(node, module, parameter)

    def _from_neighbours(
        self, node: Node, module: str | None, parameter: str
    ) -> Iterator[tuple[str, str]]:
        bias = self._bias_of(node) if parameter == "weight" else None
        if bias and (module is None or scopes.is_abridgement(module, bias.rpartition(".")[0])):
            if module is not None or len(self._uses.consumers[bias]) == 1:
                yield bias.removesuffix("bias") + "weight", f"its bias is {bias}"
        elif module is not None:
            # A product among a module's children, or among other products, is no Linear layer.
            is_layer = module not in self._parents and self._products[module] == 1
            if is_layer or node.op not in _MATMULS:
                yield _within(self._paths.of(module), parameter), f"the scope of {node.name}"

    def _bias_of(self, node: Node) -> str | None:
        uses = self._uses
        if node.op in ("MatMulInteger", "ConvInteger"):
            # The product is scaled first, or else the bias is quantized to meet it.
            added = uses.followers(node, "Cast", "Mul", "Add") or uses.followers(node, "Add")
            addends = (uses.before_reshape(name) for add in added for name in add.inputs[:2])
            candidates = [name.removesuffix("_quantized") for name in addends]
        elif node.op in _MATMULS:
            candidates = [name for add in uses.followers(node, "Add") for name in add.inputs[:2]]
        else:
            candidates = node.inputs[2:3]
        named = (name for name in candidates if not uses.is_anonymous(name))
        return next((name for name in named if name.endswith("bias")), None)

    def _folded_parameters(self, tensor: Tensor) -> list[str]:
        sources = self._uses.sources_of(tensor.name)
        if len(sources) == 1 and not self._uses.is_anonymous(sources[0]):
            return sources
        return [name for name in sources if _PARAMETER_NAME.search(name)]

    def _recurrent(self, tensor: Tensor, use: Use) -> Recovered | None:
        module, layer = scopes.module_of(use.node), self._layers[use.node]
        module = module and self._paths.of(module)
        evidence = f"the scope of {use.node.name}"
        for name in self._folded_parameters(tensor)[:1]:
            if stated := re.fullmatch(r"(?:(.*)\.)?\w+_l(\d{1,6})(_reverse)?", name):
                module, layer = stated[1] or "", int(stated[2])
                evidence = "the exporter's folded_from record"
        if module is None:
            return None
        return recurrent_weight(tensor, use, _within(module, ""), layer, evidence)


def _within(module: str, name: str) -> str:
    return f"{module}.{name}" if module else name


def _undoing(tensor: Tensor, use: Use) -> Rearrangement | None:
    """What gives an anonymous weight its shape in torch again."""
    op = use.node.op
    if op == "PRelu" and len(tensor.shape) > 1 and tensor.elements in tensor.shape:
        return excerpt(LayoutChange.FLATTEN, (tensor.elements,))
    takes_in_by_out = (op in _MATMULS and op not in _PACKED_MATMULS) or (
        op == "Gemm" and use.input == 1 and not use.node.attributes.get("transB")
    )
    return transposition(tensor.shape) if takes_in_by_out and len(tensor.shape) == 2 else None
