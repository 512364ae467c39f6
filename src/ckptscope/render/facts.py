"""The lines of `inspect` that are particular to a trainer or to a format."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.diagnostics.training import Training
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import plural, size_text, some_of
from ckptscope.render import common
from ckptscope.render.screen import Facts, Span

_SITES = {
    "initializer": "initializers",
    "constant": "Constant nodes",
    "subgraph": "subgraphs",
    "function": "functions",
    "sparse": "sparse initializers",
}


def format_facts(manifest: Manifest) -> Facts:
    describe = {"onnx": _onnx_facts, "gguf": _gguf_facts}.get(manifest.format or "")
    return describe(manifest) if describe else []


def training_facts(training: Training) -> Iterator[tuple[str, Span]]:
    counters = (("epoch", training.epoch), ("step", training.step))
    progress = [
        training.trainer,
        *(f"{name} {value:,}" for name, value in counters if value is not None),
    ]
    progress.append(training.weights_entry and f"weights in `{training.weights_entry}`")
    yield "Training", " · ".join(filter(None, progress))
    whole = sum(training.bytes.values()) or 1
    yield (
        "Bytes",
        " · ".join(
            f"{part.replace('ema', 'EMA')} {size_text(size)} ({common.percent(size / whole)})"
            for part, size in training.bytes.items()
            if size
        ),
    )
    if training.remark:
        yield "", training.remark


def _onnx_facts(manifest: Manifest) -> Facts:
    def ports(listed: list[Mapping[str, Any]]) -> str:
        def text(port: Mapping[str, Any]) -> str:
            dims = port["shape"]
            shape = (
                "" if dims is None else f"[{','.join('?' if n is None else str(n) for n in dims)}]"
            )
            return f"{port['name']} {port['dtype'] or ''}{shape}".strip()

        return some_of([text(port) for port in listed], 5) or "none"

    details = manifest.details
    if "operators" not in details:
        return []
    opsets = ", ".join(
        f"{domain} {version}".removeprefix("ai.onnx ")
        for domain, version in details["opsets"].items()
    )
    operators = [f"{name} {count:,}" for name, count in details["operators"].items()]
    facts: Facts = [
        (
            "Opset",
            (opsets or "not stated")
            + (f" · produced by {details['producer']}" if details["producer"] else ""),
        ),
        ("Inputs", ports(details["inputs"])),
        ("Outputs", ports(details["outputs"])),
        (
            "Operators",
            f"{plural(sum(details['operators'].values()), 'node')}: {some_of(operators, 6)}",
        ),
    ]
    sites = Counter(t.graph.site for t in manifest.tensors if t.graph and t.role != "plumbing")
    if set(sites) - {"initializer"}:
        facts.append(
            (
                "Weights in",
                ", ".join(f"{_SITES[site]} ({count:,})" for site, count in sites.most_common()),
            )
        )
    return facts


def _gguf_facts(manifest: Manifest) -> Facts:
    details = manifest.details
    stated = [
        f"version {details['version']}" if "version" in details else None,
        "big-endian" if details.get("big_endian") else None,
        f"quantization {details['quantization']}" if "quantization" in details else None,
        f"context length {details['context_length']:,}" if "context_length" in details else None,
        f"vocabulary {details['vocabulary_size']:,}" if "vocabulary_size" in details else None,
    ]
    return [("GGUF", " · ".join(filter(None, stated)))]
