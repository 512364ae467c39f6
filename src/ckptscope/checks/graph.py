"""An ONNX graph's validity, by onnx's own checker."""

from collections.abc import Iterable, Iterator

import onnx
from google.protobuf.message import DecodeError

from ckptscope.checks.outcome import Outcome
from ckptscope.formats.onnx.skeleton import skeleton
from ckptscope.model.findings import finding
from ckptscope.model.words import clip, some_of
from ckptscope.sources.base import Source

_UNKNOWN_DOMAIN = "unknown.to.onnx"  # the checker passes over operators of other domains


def check_graph(source: Source) -> Outcome:
    try:
        model = onnx.ModelProto.FromString(skeleton(source))
    except DecodeError as error:
        return Outcome(
            [], [finding("malformed", f"{source} is malformed: onnx can't parse it ({error})")]
        )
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
    try:
        onnx.checker.check_model(model)
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        reason = clip(" ".join(str(error).split()), 300)
        findings.append(finding("invalid-graph", f"{source}: onnx's checker refuses it: {reason}"))
    return Outcome([f"the graph, by the checker of onnx {onnx.__version__}"], findings)


def _set_aside_unknown_operators(model: onnx.ModelProto) -> list[str]:
    local = {(function.domain, function.name) for function in model.functions}
    known = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas_with_history()}
    unknown: dict[str, None] = {}
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    for owner in owners:
        owner.opset_import.add(domain=_UNKNOWN_DOMAIN, version=1)
        for node in _nodes(owner.graph.node if isinstance(owner, onnx.ModelProto) else owner.node):
            domain = "" if node.domain == "ai.onnx" else node.domain
            if (domain, node.op_type) not in known and (domain, node.op_type) not in local:
                unknown[f"{domain!s}.{node.op_type!s}".lstrip(".")] = None
                node.domain = _UNKNOWN_DOMAIN
    return list(unknown)


def _nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _nodes(graph.node)
