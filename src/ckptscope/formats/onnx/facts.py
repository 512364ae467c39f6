"""The lines that `inspect` gives about a graph."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.model.manifest import Manifest
from ckptscope.model.tensors import Role
from ckptscope.model.words import plural, some_of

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


def _port_text(port: Mapping[str, Any]) -> str:
    sizes = ("?" if size is None else str(size) for size in port["shape"] or ())
    shape = "" if port["shape"] is None else f"[{','.join(sizes)}]"
    return f"{port['name']} {port['dtype'] or ''}{shape}".strip()
