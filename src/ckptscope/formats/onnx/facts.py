"""The lines that `inspect` gives about a graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.onnx.parameters import MATMULS

_SITES = {
    "initializer": "initializers",
    "constant": "Constant nodes",
    "subgraph": "subgraphs",
    "attribute": "operators' attributes",
    "function": "functions",
    "sparse": "sparse initializers",
}


def graph_facts(manifest: Manifest) -> Iterator[tuple[str, str]]:
    details = manifest.details
    if "operators" not in details:
        return
    opsets = (f"{domain} {version}" for domain, version in details["opsets"].items())
    opset = ", ".join(text.removeprefix("ai.onnx ") for text in opsets) or "not stated"
    ir_version = manifest.metadata.get("ir_version")
    origin = [
        ir_version and f"IR version {ir_version}",
        details["producer"] and f"produced by {details['producer']}",
    ]
    yield "Opset", " · ".join([opset, *filter(None, origin)])
    for ports in ("inputs", "outputs"):
        yield ports.title(), some_of(list(map(_port_text, details[ports])), 5) or "none"
    nodes = plural(sum(details["operators"].values()), "node")
    operators = [f"{name} {count:,}" for name, count in details["operators"].items()]
    yield "Operators", f"{nodes}: {some_of(operators, 6)}"
    sites = Counter(
        t.graph.site for t in manifest.tensors if t.graph and t.role is not Role.PLUMBING
    )
    if set(sites) - {"initializer"}:
        places = (f"{_SITES[site]} ({count:,})" for site, count in sites.most_common())
        yield "Weights in", ", ".join(places)
    if head := _possible_tied_head(manifest):
        question = f"not known: {clip(head.label)} has the embedding's shape, transposed"
        yield "Tied head", f"{question}. If it is a copy, {head.elements:,} parameters count twice"


def _possible_tied_head(manifest: Manifest) -> Tensor | None:
    """Return a weight that may be the copy that the legacy exporter makes of a tied embedding.

    That exporter keeps no record of a copy, and listing reads no values to compare.
    """
    weights = [tensor for tensor in manifest.tensors if tensor.role is Role.WEIGHT]
    head = next((tensor for tensor in reversed(weights) if _feeds(tensor, *MATMULS)), None)
    if head is None or head.graph is None or len(head.shape) != 2:
        return None
    if not head.graph.anonymous or head.graph.folded_from:
        return None
    of_that_shape = (tensor for tensor in weights if tensor.shape == head.shape[::-1])
    return head if any(_feeds(tensor, "Gather") for tensor in of_that_shape) else None


def _feeds(tensor: Tensor, *operators: str) -> bool:
    return tensor.graph is not None and any(use.op in operators for use in tensor.graph.uses)


def _port_text(port: Mapping[str, Any]) -> str:
    sizes = ("?" if size is None else str(size) for size in port["shape"] or ())
    shape = "" if port["shape"] is None else f"[{','.join(sizes)}]"
    return f"{port['name']} {port['dtype'] or ''}{shape}".strip()
