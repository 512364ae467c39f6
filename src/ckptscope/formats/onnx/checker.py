"""Whether ONNX Runtime would refuse a graph, going by onnx's definitions of the operators.

A warning is only for a fault that ONNX Runtime is known to refuse. Whatever else breaks the
standard is a note. This is the one module that imports onnx.
"""

from collections.abc import Iterable, Iterator, Sequence

import onnx
from google.protobuf.message import DecodeError

from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import clip, some_of
from ckptscope.formats.onnx import shape_rules
from ckptscope.formats.onnx.resolution import Resolution
from ckptscope.formats.onnx.skeleton import IN_ANOTHER_FILE, skeleton
from ckptscope.formats.onnx.values import Value
from ckptscope.formats.onnx.wiring import STANDARD_DOMAINS, RefusalError, node_label, quoted
from ckptscope.sources.base import Source

# ONNX Runtime had these under the standard's domain before the standard did.
_EARLY_IN_ONNX_RUNTIME = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")
# onnx has withdrawn these at these opsets, and ONNX Runtime has not.
_KEPT_BY_ONNX_RUNTIME = {"GroupNormalization": range(18, 21)}
_FIRST_IR_WITH_OPSETS = 3
_HIGHEST_OPSET = 2**31 - 1  # that onnx's functions take
_BROKEN_RULES = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_OBJECTIONS = (*_BROKEN_RULES, ValueError, RuntimeError)
# As an operator's definition spells the types that it takes.
_TYPE_NAMES = {
    number: f"tensor({name.lower()})"
    for name, number in onnx.TensorProto.DataType.items()
    if number
}


def check_graph(source: Source) -> Outcome:
    """Return what was checked of a model's graph, and what is wrong with it."""
    try:
        model = onnx.ModelProto.FromString(skeleton(source))
    except DecodeError as error:
        return Outcome(
            [], [finding("malformed", f"{source} is malformed: onnx can't parse it ({error})")]
        )
    if not model.opset_import and model.ir_version >= _FIRST_IR_WITH_OPSETS:
        return Outcome([], [finding("not-checked", f"{source}: its graph, which has no opset")])
    opset = _versions(model.opset_import).get("", 0)
    if model.ir_version > onnx.IR_VERSION or opset > onnx.defs.onnx_opset_version():
        message = f"{source}: its graph is newer than onnx {onnx.__version__}, and was not checked"
        return Outcome([], [finding("not-checked", message, "upgrade onnx")])
    checked = f"the graph and its types, by the checker of onnx {onnx.__version__}"
    return Outcome([checked], list(_findings(model, source)))


def _findings(model: onnx.ModelProto, source: Source) -> Iterator[Finding]:
    operators = Operators(model)
    resolution = Resolution(model, operators)
    try:
        if not model.opset_import:
            raise RefusalError("it states no opset")
        if not model.HasField("ir_version"):
            raise RefusalError("it states no IR version")
        resolution.run()
    except RefusalError as refusal:
        message = f"{source}: ONNX Runtime will refuse it: {refusal}"
        yield finding("invalid-graph", message)
        return
    if unknown := resolution.unknown_operators:
        message = f"operators that onnx doesn't know were not checked: {some_of(unknown, 8)}"
        yield finding("not-checked", f"{source}: {message}")

    departures = operators.objections[:1]
    if resolution.stale_shapes:
        departures.append(f"the declared shape is wrong for {some_of(resolution.stale_shapes)}")
    if not unknown:  # onnx's checker stops at the first of them
        try:
            onnx.checker.check_model(model)
        except _OBJECTIONS as error:
            departures.append(f"onnx's checker objects: {_reason(error)}")
    for departure in departures:
        yield finding("nonstandard-graph", f"{source}: {departure}")


class Operators:
    """onnx's definitions of the operators, at a model's opsets."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._defined = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
        self._domains = {domain for domain, _ in self._defined}
        self._versions = self._known_versions(model.opset_import)
        self._context = onnx.checker.C.CheckerContext()
        self._context.opset_imports = self._versions
        # ONNX Runtime takes any dtype at any IR version, but asks less of the oldest attributes.
        is_old = model.ir_version < _FIRST_IR_WITH_OPSETS
        self._context.ir_version = model.ir_version if is_old else onnx.IR_VERSION
        self.objections: list[str] = []  # onnx's, which ONNX Runtime is not known to share

    def has_opsets(self, opsets: Iterable[onnx.OperatorSetIdProto]) -> bool:
        """Return whether the model imports these opsets too, at the same versions."""
        return self._known_versions(opsets).items() <= self._versions.items()

    def knows(self, node: onnx.NodeProto) -> bool:
        """Return whether onnx's definition of the operator is the one that ONNX Runtime uses."""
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
        """Raise RefusalError unless the opset has the operator, with such inputs and attributes."""
        try:
            onnx.checker.check_node(_isolated(node), self._context)
        except _OBJECTIONS as error:
            raise RefusalError(f"{node_label(node)} is ill-formed: {_reason(error)}") from None

    def check_input_types(self, node: onnx.NodeProto, inputs: Sequence[Value | None]) -> None:
        """Raise RefusalError for a type that the operator doesn't take, or for mixed types."""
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
        """Return the outputs' types and shapes, where all that they depend on is known."""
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
            if is_broken_rule and shape_rules.is_enforced(node.op_type, str(error)):
                raise RefusalError(objection) from None
            self.objections.append(objection)
            return {}
        return {
            name: Value(types[stand_in])
            for name, stand_in in zip(node.output, isolated.output, strict=True)
            if stand_in in types and _is_complete(types[stand_in])
        }

    def stored_value(self, tensor: onnx.TensorProto) -> Value:
        """Return an initializer's type and shape, with its data where the skeleton kept that."""
        stated = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            # ONNX Runtime doesn't open external data for inference, which fails if it needs that.
            is_outside = any(entry.value == IN_ANOTHER_FILE for entry in tensor.external_data)
            return Value(stated, tensor if is_outside else None)
        try:
            onnx.checker.check_tensor(tensor)
        except _OBJECTIONS:  # inference must not read it; the reader has said what is wrong
            return Value(stated)
        return Value(stated, tensor)

    def constant_value(self, node: onnx.NodeProto) -> Value | None:
        """Return what a Constant node holds, unless that is sparse, text or a caller's choice."""
        if not node.attribute:
            raise RefusalError(f"{node_label(node)} has no value")
        attribute, kinds = node.attribute[0], onnx.AttributeProto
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
        return self.stored_value(onnx.helper.make_tensor("", *plain[attribute.type]))

    def _known_versions(self, opsets: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
        return {
            domain: version
            for domain, version in _versions(opsets).items()
            if domain in self._domains and 0 < version <= _HIGHEST_OPSET
        }

    def _schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema:
        domain = _domain(node.domain)
        return onnx.defs.get_schema(node.op_type, self._versions[domain], domain)


def _domain(name: str) -> str:
    return "" if name in STANDARD_DOMAINS else name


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
