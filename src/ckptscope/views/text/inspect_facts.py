"""The lines of `inspect` that are particular to a trainer or to a format."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.model.manifest import Manifest
from ckptscope.model.words import plural, size_text, some_of
from ckptscope.semantics.training import Training
from ckptscope.views.text import common
from ckptscope.views.text.screen import Facts, Span

_SITES = {
    "initializer": "initializers",
    "constant": "Constant nodes",
    "subgraph": "subgraphs",
    "function": "functions",
    "sparse": "sparse initializers",
}


def format_facts(manifest: Manifest) -> Facts:
    describe = {"onnx": _onnx_facts, "gguf": _gguf_facts}.get(manifest.format or "")
    return list(describe(manifest)) if describe else []


def training_facts(training: Training) -> Iterator[tuple[str, Span]]:
    counters = (("epoch", training.epoch), ("step", training.step))
    progress = [
        training.trainer,
        *(f"{name} {value:,}" for name, value in counters if value is not None),
    ]
    progress.append(training.weights_entry and f"weights in `{training.weights_entry}`")
    yield "Training", " · ".join(filter(None, progress))
    whole = sum(training.bytes.values())
    shares = [
        f"{part.replace('ema', 'EMA')} {size_text(size)} ({common.percent(size / whole)})"
        for part, size in training.bytes.items()
        if size
    ]
    yield "Bytes", " · ".join(shares)
    if training.remark:
        yield "", training.remark


def _onnx_facts(manifest: Manifest) -> Iterator[tuple[str, Span]]:
    details = manifest.details
    if "operators" not in details:
        return
    opsets = (f"{domain} {version}" for domain, version in details["opsets"].items())
    opset = ", ".join(text.removeprefix("ai.onnx ") for text in opsets) or "not stated"
    yield "Opset", f"{opset} · produced by {details['producer']}" if details["producer"] else opset
    for ports in ("inputs", "outputs"):
        yield ports.title(), some_of(list(map(_port_text, details[ports])), 5) or "none"
    nodes = plural(sum(details["operators"].values()), "node")
    operators = [f"{name} {count:,}" for name, count in details["operators"].items()]
    yield "Operators", f"{nodes}: {some_of(operators, 6)}"
    sites = Counter(t.graph.site for t in manifest.tensors if t.graph and t.role != "plumbing")
    if set(sites) - {"initializer"}:
        places = (f"{_SITES[site]} ({count:,})" for site, count in sites.most_common())
        yield "Weights in", ", ".join(places)


def _port_text(port: Mapping[str, Any]) -> str:
    sizes = ("?" if size is None else str(size) for size in port["shape"] or ())
    shape = "" if port["shape"] is None else f"[{','.join(sizes)}]"
    return f"{port['name']} {port['dtype'] or ''}{shape}".strip()


def _gguf_facts(manifest: Manifest) -> Iterator[tuple[str, Span]]:
    details = manifest.details
    stated = [
        f"version {details['version']}" if "version" in details else None,
        "big-endian" if details.get("big_endian") else None,
        f"quantization {details['quantization']}" if "quantization" in details else None,
        f"context length {details['context_length']:,}" if "context_length" in details else None,
        f"vocabulary {details['vocabulary_size']:,}" if "vocabulary_size" in details else None,
    ]
    yield "GGUF", " · ".join(filter(None, stated))
