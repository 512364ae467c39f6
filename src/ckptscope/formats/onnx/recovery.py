"""Recovers the names and layouts that torch's exporters took from a model's parameters."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from ckptscope.core.steps import Step, StepKind, reshape_step, transpose_step
from ckptscope.core.tensors import Parameter, Recovered, Tensor
from ckptscope.formats.onnx import scopes
from ckptscope.formats.onnx.graph import Node
from ckptscope.formats.onnx.neighbours import OWN_CLASS, Clue, Neighbours
from ckptscope.formats.onnx.parameters import MATMULS, PACKED_MATMULS, PARAMETERS
from ckptscope.formats.onnx.recurrent import recurrent_weight
from ckptscope.formats.onnx.uses import QUANTIZED_SUFFIX, RECURRENT, Use, Uses

_ATTENTION_PARAMETERS = {("Add", 1): "in_proj_bias", ("Gemm", 2): "out_proj.bias"}
# Without its class, only these operators prove that their module has such a parameter.
_TELLING = (*MATMULS, "Gemm", "Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "PRelu")
_CAST = r" (_to_copy|to|type_as)(_\d+)?$"
_TRANSPOSING = r"^(linear|rnn|lstm|gru)| (t|numpy_t|permute|transpose)(_\d+)?$"
_TURNED_GEMM = re.compile(r"_Transposed(?=_quantized$)")  # the quantizer makes a Gemm a MatMul
_FOLDED_FROM = "the exporter's folded_from record"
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
                clues = [
                    Clue(new, f"belongs to {weight}", item.doubt)
                    for new, item in zip(names, recovered[weight], strict=True)
                ]
                shape = uses.stored[name].shape
                step = recovered[weight][0].parameters[0].step
                is_transposed = step is not None and step.kind is StepKind.TRANSPOSE
                turned = transpose_step(shape) if is_transposed and len(shape) == 2 else None
                yield name, tuple(_whole(clue, turned) for clue in clues)


def _whole(clue: Clue, step: Step | None = None) -> Recovered:
    """Return the record of a tensor that holds one parameter."""
    return Recovered(clue.name, clue.evidence, (Parameter(clue.name, step),), clue.doubt)


def _is_known(name: str, names: list[Recovered], anonymous: bool) -> bool:
    return any(
        name == known.name or (anonymous and scopes.is_repeated_call(name, known.name))
        for known in names
    )


class _NameFinder:
    def __init__(self, uses: Uses) -> None:
        self._uses = uses
        self._neighbours = Neighbours(uses)
        # A recurrent module has a node for each layer. A second call takes the same weights.
        self._layers: dict[Node, int] = {}
        layers_by_module: dict[str | None, dict[tuple[str, ...], int]] = defaultdict(dict)
        for node in uses.graph.nodes:
            if node.op in RECURRENT:
                layers = layers_by_module[scopes.module_of(node)]
                self._layers[node] = layers.setdefault(tuple(node.inputs[1:4]), len(layers))

    def names_of(self, tensor: Tensor) -> list[Recovered]:
        anonymous = self._uses.is_anonymous(tensor.name)
        if _TURNED_GEMM.search(tensor.name) and len(tensor.shape) == 2 and not anonymous:
            name = _TURNED_GEMM.sub("", tensor.name)
            return [_whole(Clue(name, "ONNX Runtime's mark on it"), transpose_step(tensor.shape))]
        names = [] if anonymous else [_whole(Clue(tensor.name, "its stored name"))]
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
                yield _whole(Clue(lost, f"an Identity node repeats {tensor.name}"))
        elif parameter := self._uses.group_norm_parameter(node):
            if anonymous and (clue := self._group_norm(tensor, node, parameter)):
                yield _whole(clue, reshape_step(StepKind.FLATTEN, (tensor.elements,)))
        elif node.op in RECURRENT:
            if anonymous and (found := self._recurrent(tensor, use)):
                yield found
        elif node.op in PARAMETERS:
            suffix = QUANTIZED_SUFFIX.search(tensor.name)
            step = _undoing(tensor, use) if anonymous else None
            if step and node.op in MATMULS and node.facts.get("scopes"):
                # The dynamo exporter says which of torch's operators it folded.
                made_by = f"{node.facts['scopes'][-1]} {tensor.name}"
                if re.search(_CAST, made_by):
                    step = None
                elif not re.search(_TRANSPOSING, made_by):
                    return
            for clue in self._clues(tensor, use, anonymous):
                name = clue.name + (suffix[0] if suffix else "")
                yield _whole(clue._replace(name=name), step)

    def _clues(self, tensor: Tensor, use: Use, anonymous: bool) -> Iterator[Clue]:
        node = use.node
        by_input, classes = PARAMETERS[node.op]
        parameter = by_input.get(use.input)
        if parameter is None:
            return
        module, module_class = scopes.module_of(node), scopes.class_of(node)
        folded = self._folded_parameters(tensor) if node.op in _TELLING else []
        if len(folded) == 1:
            yield Clue(folded[0], _FOLDED_FROM)
        if module is not None and module_class:
            doubt = "" if scopes.is_library_layer(node) else OWN_CLASS
            if doubt and any(name.rpartition(".")[0] == module for name in [*folded, tensor.name]):
                return  # the module's own name for it is known
            scope = Clue(module, f"the module scope of {node.name}", doubt)
            if module_class == "MultiheadAttention" and not anonymous:
                if inner := _ATTENTION_PARAMETERS.get((node.op, use.input)):
                    yield scope.child(inner)
            elif re.fullmatch(classes, module_class) and (folded or not anonymous):
                yield scope.child(parameter)
        elif anonymous and not folded and node.op in _TELLING:
            yield from filter(None, [self._neighbours.name_of(node, parameter)])

    def _group_norm(self, tensor: Tensor, node: Node, parameter: str) -> Clue | None:
        folded = self._folded_parameters(tensor)
        module = self._neighbours.module_of(node, "GroupNorm")
        if len(folded) == 1 and (module is None or module.doubt):
            return Clue(folded[0], _FOLDED_FROM)
        return module.child(parameter) if module else None

    def _folded_parameters(self, tensor: Tensor) -> list[str]:
        sources = self._uses.sources_of(tensor.name)
        if len(sources) == 1 and not self._uses.is_anonymous(sources[0]):
            return sources
        return [name for name in sources if _PARAMETER_NAME.search(name)]

    def _recurrent(self, tensor: Tensor, use: Use) -> Recovered | None:
        module = self._neighbours.module_of(use.node, "LSTM|GRU|RNN")
        layer = self._layers[use.node]
        for name in self._folded_parameters(tensor)[:1]:
            if stated := re.fullmatch(r"(?:(.*)\.)?\w+_l(\d{1,6})(_reverse)?", name):
                module, layer = Clue(stated[1] or "", _FOLDED_FROM), int(stated[2])
        if module is None:
            return None
        found = recurrent_weight(tensor, use, module.child("").name, layer, module.evidence)
        return found._replace(doubt=module.doubt) if found else None


def _undoing(tensor: Tensor, use: Use) -> Step | None:
    """What gives an anonymous weight its shape in torch again."""
    op = use.node.op
    if op == "PRelu" and len(tensor.shape) > 1 and tensor.elements in tensor.shape:
        return reshape_step(StepKind.FLATTEN, (tensor.elements,))
    takes_in_by_out = (op in MATMULS and op not in PACKED_MATMULS) or (
        op == "Gemm" and use.input == 1 and not use.node.attributes.get("transB")
    )
    return transpose_step(tensor.shape) if takes_in_by_out and len(tensor.shape) == 2 else None
