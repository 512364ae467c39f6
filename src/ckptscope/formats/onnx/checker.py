"""An ONNX graph's validity, by onnx's own checker."""

import re
from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter

import onnx
from google.protobuf.message import DecodeError

from ckptscope.formats.onnx.skeleton import skeleton
from ckptscope.model.findings import Finding, Outcome, finding
from ckptscope.model.words import clip, some_of
from ckptscope.sources.base import Source

_UNKNOWN_DOMAIN = "unknown.to.onnx"  # the checker passes over operators of other domains


_STANDARD = ("", "ai.onnx")
# ONNX Runtime had these under the standard's domain before the standard did.
_EARLY_IN_ONNX_RUNTIME = ("LayerNormalization", "MeanVarianceNormalization", "ThresholdedRelu")
_LAXER_IN_ONNX_RUNTIME = ("STFT",)  # torch exports its signal without the last axis
_REFUSALS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    ValueError,
    RuntimeError,
)


def check_graph(source: Source) -> Outcome:
    try:
        model = onnx.ModelProto.FromString(skeleton(source))
    except DecodeError as error:
        return Outcome(
            [], [finding("malformed", f"{source} is malformed: onnx can't parse it ({error})")]
        )
    if not model.opset_import and model.ir_version >= 3:
        return Outcome([], [finding("not-checked", f"{source}: its graph, which has no opset")])
    opsets = {opset.domain: opset.version for opset in model.opset_import}
    if model.ir_version > onnx.IR_VERSION or opsets.get("", 0) > onnx.defs.onnx_opset_version():
        message = f"{source}: its graph is newer than onnx {onnx.__version__}, and was not checked"
        return Outcome([], [finding("not-checked", message, "upgrade onnx")])

    findings = []
    if unknown := _set_aside_unknown_operators(model):
        message = (
            f"{source}: operators that onnx doesn't know were not checked: {some_of(unknown, 8)}"
        )
        findings.append(finding("not-checked", message))
    if _sort_nodes(model.graph):
        message = f"{source}: its nodes are not in the order that they run in"
        findings.append(finding("nonstandard-graph", message))
    try:
        onnx.checker.check_model(model)
        onnx.shape_inference.infer_shapes(model, check_type=True)
    except _REFUSALS as error:
        message = f"{source}: onnx's checker refuses it: {_reason(error)}"
        findings.append(finding("invalid-graph", message))
    else:
        findings += _shape_findings(model, source) if not unknown else []
    return Outcome(
        [f"the graph and its types, by the checker of onnx {onnx.__version__}"], findings
    )


def _shape_findings(model: onnx.ModelProto, source: Source) -> list[Finding]:
    """Exporters often declare stale shapes, which runtimes pass over. Stale types they refuse."""
    declared = _inference_error(model)
    if declared is None:
        return []
    for graph in _graphs(model.graph):
        for value in (*graph.value_info, *graph.output):
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    if inherent := _inference_error(model):
        if re.findall(r"op_type:(\w+)", inherent)[:1] in ([op] for op in _LAXER_IN_ONNX_RUNTIME):
            return [
                finding("nonstandard-graph", f"{source}: a shape breaks the standard: {inherent}")
            ]
        return [finding("invalid-graph", f"{source}: onnx's full check refuses it: {inherent}")]
    return [finding("nonstandard-graph", f"{source}: a declared shape is wrong: {declared}")]


def _inference_error(model: onnx.ModelProto) -> str | None:
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except _REFUSALS as error:
        return _reason(error)
    return None


def _reason(error: Exception) -> str:
    return clip(" ".join(str(error).split()), 300)


def _sort_nodes(graph: onnx.GraphProto) -> bool:
    """Puts each node after those that it depends on; true if they weren't. A cycle is left."""
    maker = {output: at for at, node in enumerate(graph.node) for output in node.output if output}
    needs = {
        at: {maker[name] for inner in _nodes([node]) for name in inner.input if name in maker}
        for at, node in enumerate(graph.node)
    }
    if all(needed < at for at, all_needed in needs.items() for needed in all_needed):
        return False
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:
        return False
    nodes = [onnx.NodeProto.FromString(graph.node[at].SerializeToString()) for at in order]
    del graph.node[:]
    graph.node.extend(nodes)
    return True


def _set_aside_unknown_operators(model: onnx.ModelProto) -> list[str]:
    local = {(function.domain, function.name) for function in model.functions}
    known = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas_with_history()}
    opset = max(
        (item.version for item in model.opset_import if item.domain in _STANDARD), default=0
    )
    known -= {("", op) for op in _EARLY_IN_ONNX_RUNTIME if not onnx.defs.has(op, opset)}
    unknown: dict[str, None] = {}
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    for owner in owners:
        owner.opset_import.add(domain=_UNKNOWN_DOMAIN, version=1)
        for node in _nodes(owner.graph.node if isinstance(owner, onnx.ModelProto) else owner.node):
            domain = "" if node.domain in _STANDARD else node.domain
            if (domain, node.op_type) not in known and (domain, node.op_type) not in local:
                unknown[f"{domain!s}.{node.op_type!s}".lstrip(".")] = None
                node.domain = _UNKNOWN_DOMAIN
    return list(unknown)


def _graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    attributes = [attribute for node in _nodes(graph.node) for attribute in node.attribute]
    return [
        graph,
        *(inner for attribute in attributes for inner in (attribute.g, *attribute.graphs)),
    ]


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _nodes(graph.node)
