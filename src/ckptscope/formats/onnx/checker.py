"""Finds out whether ONNX Runtime would refuse a graph, by onnx's definitions of the operators.

A refusal is only a fault that ONNX Runtime is known to refuse. Whatever else breaks the standard is
a departure. Only this module imports onnx into our own process.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from google.protobuf.message import DecodeError

from ckptscope.core.formatting import clip, some_of
from ckptscope.formats.onnx.resolution import Operators, Resolution
from ckptscope.formats.onnx.schema import FIRST_IR_WITH_OPSETS, STANDARD_DOMAINS
from ckptscope.formats.onnx.skeleton import IN_ANOTHER_FILE, skeleton
from ckptscope.formats.onnx.values import Value
from ckptscope.formats.onnx.wiring import RefusalError, node_label, quoted
from ckptscope.sources.base import Source

# ONNX Runtime had these under the standard's domain before the standard did.
_EARLY_IN_ONNX_RUNTIME = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")
# onnx has withdrawn these at these opsets, and ONNX Runtime has not.
_KEPT_BY_ONNX_RUNTIME = {"GroupNormalization": range(18, 21)}
_HIGHEST_OPSET = 2**31 - 1  # that onnx's functions take
_BROKEN_RULES = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_OBJECTIONS = (*_BROKEN_RULES, ValueError, RuntimeError)
# As an operator's definition spells the types that it takes.
_TYPE_NAMES = {
    number: f"tensor({name.lower()})"
    for name, number in onnx.TensorProto.DataType.items()
    if number
}

# The operators whose rules for shapes and attributes ONNX Runtime enforces when it loads a graph.
# It runs its own copy of onnx's shape inference, which is older and patched, so it lets some broken
# rules pass. The tests prove each entry here with a graph that ONNX Runtime refuses.
_ENFORCED_NAMES = """
    Add AffineGrid And ArgMax ArgMin Attention AveragePool BatchNormalization Bernoulli BitCast
    BitShift BitwiseAnd BitwiseOr BitwiseXor Cast CausalConvWithState CenterCropPad Col2Im Compress
    Concat ConstantOfShape Conv ConvInteger ConvTranspose DFT DeformConv Det Div Dropout Einsum
    Equal Expand EyeLike Flatten GRU Gather Gemm Greater GreaterOrEqual GridSample Hardmax LSTM
    LabelEncoder LayerNormalization Less LessOrEqual LinearAttention LogSoftmax LpPool MatMul
    MatMulInteger Max MaxPool MaxUnpool Mean Min Mod Mul NegativeLogLikelihoodLoss OneHot Or Pad Pow
    QLinearConv QLinearMatMul RMSNormalization RNN ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Reshape
    Resize ReverseSequence RoiAlign RotaryEmbedding Slice Softmax Split SplitToSequence Squeeze
    StringConcat StringNormalizer Sub Sum SwiGLU TensorScatter TfIdfVectorizer Tile Transpose
    TreeEnsemble Trilu Unique Unsqueeze Upsample Where Xor
"""
ENFORCED = frozenset(_ENFORCED_NAMES.split())

# Operators with only some rules enforced. onnx tells its rules apart by nothing but their words.
ENFORCED_IN_PART = {
    "DepthToSpace": ("must be 4-dimensional", "Blocksize must be positive"),
    "SpaceToDepth": ("must be 4-dimensional", "Blocksize must be positive"),
    "GatherND": ("Last dimension of `indices`", "need to have rank larger than 0"),
    "TopK": ("attribute axis", "less than the requested k", "one-dimensional tensor of size 1"),
}
_NEEDS_EXTERNAL_DATA = "Cannot parse data from external tensors"


@dataclass(frozen=True)
class GraphReport:
    """What is wrong with a model's graph. Any of the first four faults ends the examination.

    Attributes:
        onnx_version: The release of onnx whose definitions were used.
        parse_error: Why onnx can't parse the model.
        lacks_opset: Whether it states no opset, though its IR version asks for one.
        is_too_new: Whether its IR version or its opset is newer than that release.
        refusal: The first reason for which ONNX Runtime will refuse it.
        unknown_operators: Those that onnx has no definition of, and that were not checked.
        departures: How it breaks the standard, in ways that ONNX Runtime is not known to refuse.
    """

    onnx_version: str
    parse_error: str = ""
    lacks_opset: bool = False
    is_too_new: bool = False
    refusal: str = ""
    unknown_operators: Sequence[str] = ()
    departures: Sequence[str] = ()


def examine_graph(source: Source) -> GraphReport:
    """Return what is wrong with the graph of the model in a file. No weight is read."""
    version = onnx.__version__
    try:
        model = onnx.ModelProto.FromString(skeleton(source))
    except DecodeError as error:
        return GraphReport(version, parse_error=str(error))
    if not model.opset_import and model.ir_version >= FIRST_IR_WITH_OPSETS:
        return GraphReport(version, lacks_opset=True)
    opset = _versions(model.opset_import).get("", 0)
    if model.ir_version > onnx.IR_VERSION or opset > onnx.defs.onnx_opset_version():
        return GraphReport(version, is_too_new=True)

    operators = OnnxOperators(model)
    resolution = Resolution(model, operators)
    try:
        resolution.run()
    except RefusalError as refusal:
        return GraphReport(version, refusal=str(refusal))
    return GraphReport(
        version,
        unknown_operators=tuple(resolution.unknown_operators),
        departures=_departures(model, operators, resolution),
    )


def _departures(
    model: onnx.ModelProto, operators: "OnnxOperators", resolution: Resolution
) -> tuple[str, ...]:
    """Return how a model that was resolved without a refusal still breaks the standard."""
    departures = operators.objections[:1]
    if resolution.stale_shapes:
        departures.append(f"the declared shape is wrong for {some_of(resolution.stale_shapes)}")
    if not resolution.unknown_operators:  # onnx's checker stops at the first of them
        try:
            onnx.checker.check_model(model)
        except _OBJECTIONS as error:
            departures.append(f"onnx's checker objects: {_reason(error)}")
    return tuple(departures)


class OnnxOperators(Operators):
    """The operators as the onnx package defines them, at a model's opsets."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._defined = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
        self._domains = {domain for domain, _ in self._defined}
        self._versions = self._known_versions(model.opset_import)
        self._context = onnx.checker.C.CheckerContext()
        self._context.opset_imports = self._versions
        # ONNX Runtime takes any dtype at any IR version, but asks less of the oldest attributes.
        self._context.ir_version = onnx.IR_VERSION
        if model.ir_version < FIRST_IR_WITH_OPSETS:
            self._context.ir_version = model.ir_version
        self.objections: list[str] = []  # onnx's, which ONNX Runtime is not known to share

    def has_opsets(self, opsets: Iterable[onnx.OperatorSetIdProto]) -> bool:
        """Return whether the model imports those of these opsets that onnx defines."""
        return self._known_versions(opsets).items() <= self._versions.items()

    def knows(self, node: onnx.NodeProto) -> bool:
        """Return whether onnx defines the operator as ONNX Runtime does."""
        domain = _domain(node.domain)
        # For a domain that the model doesn't import, ONNX Runtime takes its own newest opset.
        if domain not in self._versions or (domain, node.op_type) not in self._defined:
            return False
        if node.op_type in _EARLY_IN_ONNX_RUNTIME:
            return onnx.defs.has(node.op_type, self._versions[domain], domain)
        if node.op_type in _KEPT_BY_ONNX_RUNTIME:
            return self._versions[domain] not in _KEPT_BY_ONNX_RUNTIME[node.op_type]
        return True

    def check_signature(self, node: onnx.NodeProto) -> None:
        """Raise RefusalError for a node that onnx's checker objects to."""
        try:
            onnx.checker.check_node(_isolated(node), self._context)
        except _OBJECTIONS as error:
            raise RefusalError(f"{node_label(node)} is ill-formed: {_reason(error)}") from None

    def check_input_types(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> None:
        """Raise RefusalError for input types that the operator's schema rules out."""
        formals = self._schema(node).inputs
        bound: dict[str, Value] = {}
        for position, value in enumerate(inputs):
            if value is None or value.element_type not in _TYPE_NAMES:
                continue
            formal = formals[min(position, len(formals) - 1)]  # the last may be variadic
            if _TYPE_NAMES[value.element_type] not in formal.types:
                name = quoted(node.input[position])
                raise RefusalError(f"{node_label(node)} can't take {name}, which is {value}")
            first = bound.setdefault(formal.type_str, value)
            if formal.is_homogeneous and first.differs_in_type(value):
                raise RefusalError(f"{node_label(node)} mixes {first} with {value}")

    def inferred_outputs(
        self, node: onnx.NodeProto, inputs: Sequence[Value | None]
    ) -> dict[str, Value]:
        """Run onnx's shape inference on one node, if all its inputs are known."""
        if any(attribute.ref_attr_name for attribute in node.attribute):
            return {}  # in a function, whose caller sets the attribute
        isolated = _isolated(node)
        given = {name: value for name, value in zip(isolated.input, inputs, strict=True) if value}
        if any(name not in given for name in filter(None, isolated.input)):
            return {}
        try:
            types = onnx.shape_inference.infer_node_outputs(
                self._schema(node),
                isolated,
                {name: value.type for name, value in given.items()},
                {name: value.data for name, value in given.items() if value.data},
            )
        except _OBJECTIONS as error:
            objection = f"{node_label(node)} doesn't fit its inputs: {_reason(error)}"
            is_broken_rule = isinstance(error, _BROKEN_RULES)
            if is_broken_rule and _is_enforced(node.op_type, str(error)):
                raise RefusalError(objection) from None
            self.objections.append(objection)
            return {}
        return {
            name: Value(types[stand_in])
            for name, stand_in in zip(node.output, isolated.output, strict=True)
            if stand_in in types and _is_complete(types[stand_in])
        }

    def stored_value(self, tensor: onnx.TensorProto) -> Value:
        """Return an initializer's type, with its data where inference may read that."""
        stated = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            # ONNX Runtime doesn't open external data for inference, which fails if it needs that.
            is_outside = any(entry.value == IN_ANOTHER_FILE for entry in tensor.external_data)
            if is_outside:
                return Value(stated, tensor)
            return Value(stated)
        try:
            onnx.checker.check_tensor(tensor)
        except _OBJECTIONS:  # inference must not read it; the reader has said what is wrong
            return Value(stated)
        return Value(stated, tensor)

    def constant_value(self, node: onnx.NodeProto) -> Value | None:
        """Return a Constant's tensor or numbers; None for any other kind of value."""
        if not node.attribute:
            raise RefusalError(f"{node_label(node)} has no value")
        attribute = node.attribute[0]
        kinds = onnx.AttributeProto
        if attribute.ref_attr_name:
            return None
        if attribute.type == kinds.TENSOR:
            return self.stored_value(attribute.t)
        plain = {
            kinds.FLOAT: (onnx.TensorProto.FLOAT, [], [attribute.f]),
            kinds.FLOATS: (onnx.TensorProto.FLOAT, [len(attribute.floats)], attribute.floats),
            kinds.INT: (onnx.TensorProto.INT64, [], [attribute.i]),
            kinds.INTS: (onnx.TensorProto.INT64, [len(attribute.ints)], attribute.ints),
        }
        if attribute.type not in plain:
            return None
        element_type, shape, numbers = plain[attribute.type]
        return self.stored_value(onnx.helper.make_tensor("", element_type, shape, numbers))

    def _known_versions(self, opsets: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
        """Return the version of each opset that onnx has definitions for."""
        return {
            domain: version
            for domain, version in _versions(opsets).items()
            if domain in self._domains and 0 < version <= _HIGHEST_OPSET
        }

    def _schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema:
        domain = _domain(node.domain)
        return onnx.defs.get_schema(node.op_type, self._versions[domain], domain)


def _is_enforced(operator: str, objection: str) -> bool:
    """Return whether ONNX Runtime is known to share an objection of onnx's to a node."""
    if operator in ENFORCED or _NEEDS_EXTERNAL_DATA in objection:
        return True
    return any(words in objection for words in ENFORCED_IN_PART.get(operator, ()))


def _domain(name: str) -> str:
    """Return a domain as onnx's functions spell it. The standard's is empty."""
    if name in STANDARD_DOMAINS:
        return ""
    return name


def _versions(opsets: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for opset in opsets}


def _isolated(node: onnx.NodeProto) -> onnx.NodeProto:
    """Return a copy without subgraphs, which are checked in their turn, or names from the file."""
    copy = onnx.NodeProto(op_type=node.op_type, domain=_domain(node.domain))
    copy.input.extend(_numbered("input", node.input))
    copy.output.extend(_numbered("output", node.output))
    copy.attribute.extend(node.attribute)
    for attribute in copy.attribute:
        if attribute.HasField("g"):
            attribute.g.CopyFrom(onnx.GraphProto(name="subgraph"))
    return copy


def _numbered(word: str, names: Iterable[str]) -> list[str]:
    """Return a stand-in for each name. One that is left out, and so empty, stays empty."""
    return [f"{word}{at}" if name else "" for at, name in enumerate(names)]


def _is_complete(found: onnx.TypeProto) -> bool:
    """Return whether inference gave a type, and for a tensor its element type."""
    if found.HasField("tensor_type"):
        return bool(found.tensor_type.elem_type)
    return found.WhichOneof("value") is not None


def _reason(error: Exception) -> str:
    return clip(" ".join(str(error).split()), 300)
