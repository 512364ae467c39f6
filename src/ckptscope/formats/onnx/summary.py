"""Builds the lines that `inspect` shows about a graph: its opset, inputs, outputs and operators."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.onnx.operators import MATMULS

_SITES = {
    "initializer": "initializers",
    "constant": "Constant nodes",
    "subgraph": "subgraphs",
    "attribute": "operators' attributes",
    "function": "functions",
    "sparse": "sparse initializers",
}


def summarise_graph(manifest: Manifest) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for each line."""
    details = manifest.details
    if "operators" not in details:
        return
    yield "Opset", _origin_text(manifest)
    yield "Inputs", _ports_text(details["inputs"])
    yield "Outputs", _ports_text(details["outputs"])
    yield "Operators", _operators_text(details["operators"])
    sites = _count_sites(manifest.tensors)
    if set(sites) - {"initializer"}:
        places = (f"{_SITES[site]} ({count:,})" for site, count in sites.most_common())
        yield "Weights in", ", ".join(places)
    if head := _possible_tied_head(manifest):
        question = f"not known: {clip(head.label)} has the embedding's shape, transposed"
        yield "Tied head", f"{question}. If it is a copy, {head.elements:,} parameters count twice"


def _origin_text(manifest: Manifest) -> str:
    """Return the opsets, the IR version and the producer, as far as they are stated."""
    opsets = []
    for domain, version in manifest.details["opsets"].items():
        opsets.append(f"{domain} {version}".removeprefix("ai.onnx "))
    parts = [", ".join(opsets) or "not stated"]
    if ir_version := manifest.metadata.get("ir_version"):
        parts.append(f"IR version {ir_version}")
    if producer := manifest.details["producer"]:
        parts.append(f"produced by {producer}")
    return " · ".join(parts)


def _ports_text(ports: Sequence[Mapping[str, Any]]) -> str:
    return some_of(list(map(_port_text, ports)), 5) or "none"


def _port_text(port: Mapping[str, Any]) -> str:
    """Return an input or an output as `pixels float32[batch,3,?,?]`."""
    text = f"{port['name']} {port['dtype'] or ''}"
    if port["shape"] is not None:
        sizes = ",".join(map(_size_text, port["shape"]))
        text += f"[{sizes}]"
    return text.strip()


def _size_text(size: int | str | None) -> str:
    if size is None:
        return "?"
    return str(size)


def _operators_text(counts: Mapping[str, int]) -> str:
    nodes = plural(sum(counts.values()), "node")
    operators = [f"{name} {count:,}" for name, count in counts.items()]
    return f"{nodes}: {some_of(operators, 6)}"


def _count_sites(tensors: Sequence[Tensor]) -> Counter[str]:
    """Return how many tensors each part of the model stores, without the plumbing."""
    listed = (tensor for tensor in tensors if tensor.role is not Role.PLUMBING)
    return Counter(tensor.graph.site for tensor in listed if tensor.graph)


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
    for tensor in weights:
        if tensor.shape == head.shape[::-1] and _feeds(tensor, "Gather"):
            return head
    return None


def _feeds(tensor: Tensor, *operators: str) -> bool:
    return any(use.op in operators for use in tensor.uses)
