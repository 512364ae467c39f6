"""The view of `inspect`."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ckptscope.analysis.collapse import PLUMBING, Group
from ckptscope.diagnostics.training import Training
from ckptscope.diagnostics.voice import Voice
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import count_text, plural, shape_text, size_text, some_of
from ckptscope.render import common
from ckptscope.render.screen import Screen, Span, Styled, bold, dim
from ckptscope.render.table import Column, Row, number, print_table
from ckptscope.reports.inspection import Inspection, Overview

_MOST_GROUPS = 20
_BAR_WIDTH = 5

Facts = list[tuple[str, Span]]


def print_inspection(screen: Screen, inspection: Inspection, show_voice: bool) -> None:
    if len(inspection.checkpoints) > 1:
        _print_choices(screen, inspection, show_voice)
        return
    overview = inspection.checkpoints[0]
    manifest = overview.manifest
    if not manifest.unreadable:
        _print_summary(screen, overview)
        if overview.groups:
            screen.line()
            _print_groups(screen, overview.groups, manifest)
        if show_voice or overview.voice.relevant:
            screen.line()
            _print_voice(screen, overview.voice)
        if manifest.findings:
            screen.line()
    common.print_findings(screen, manifest.findings)


def _print_choices(screen: Screen, inspection: Inspection, show_voice: bool) -> None:
    def row(overview: Overview) -> Row:
        manifest = overview.manifest
        return [
            manifest.path,
            manifest.format or "-",
            f"{manifest.totals.tensors:,}",
            count_text(manifest.totals.parameters),
            size_text(sum(file.bytes for file in manifest.files)),
            overview.voice.verdict if show_voice else "",
            some_of(overview.bytes_by_dtype, 2),
        ]

    columns = [
        Column("Checkpoint"),
        Column("Format", optional=1),
        number("Tensors"),
        number("Params"),
        number("Size"),
        Column("Voice"),
        Column("Dtypes", optional=2),
    ]
    print_table(screen, columns, map(row, inspection.checkpoints), cut=True)
    screen.text(dim("Name one of them to see more."))
    for overview in inspection.checkpoints:
        common.print_findings(
            screen, (item for item in overview.manifest.findings if item.severity != "note")
        )


def _print_summary(screen: Screen, overview: Overview) -> None:
    manifest, by_dtype = overview.manifest, overview.bytes_by_dtype
    common.print_heading(screen, manifest)
    headline = [common.totals_text(manifest)]
    if len(by_dtype) == 1:
        headline += by_dtype
    if overview.bits_per_weight:
        headline.append(f"{overview.bits_per_weight:.3g} bits per weight")
    screen.text(" · ".join(headline))

    facts: Facts = []
    if len(by_dtype) > 1:
        whole = sum(by_dtype.values()) or 1
        shares = (
            f"{name} {size_text(size)} ({common.percent(size / whole)})"
            for name, size in by_dtype.items()
        )
        facts.append(("Dtypes", " · ".join(shares)))
    if manifest.totals.adjustments:
        facts.append(("Elements", f"{manifest.totals.elements:,}"))
    for step in manifest.totals.adjustments:
        basis = plural(step.tensors, "tensor") + (", inferred" if step.inferred else "")
        facts.append(
            (
                "",
                f"{step.elements:+,} {step.description} ({basis})".replace(
                    "-", "−", step.elements < 0
                ),
            )
        )
    if overview.training:
        facts += _training_facts(overview.training)
    facts += _FORMAT_FACTS.get(manifest.format or "", lambda _: [])(manifest)
    if facts:
        screen.line()
        screen.facts(facts)


def _training_facts(training: Training) -> Iterator[tuple[str, Span]]:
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


_FORMAT_FACTS = {"onnx": _onnx_facts, "gguf": _gguf_facts}
_SITES = {
    "initializer": "initializers",
    "constant": "Constant nodes",
    "subgraph": "subgraphs",
    "function": "functions",
    "sparse": "sparse initializers",
}


def _print_groups(screen: Screen, groups: list[Group], manifest: Manifest) -> None:
    weights = [group for group in groups if group.pattern != PLUMBING]
    ranked = sorted(weights, key=lambda group: (-group.parameters, -group.elements))
    shown, rest = ranked[:_MOST_GROUPS], ranked[_MOST_GROUPS:]
    whole = manifest.totals.parameters or 1
    mixed = len({dtype for group in weights for dtype, _ in group.variants}) > 1
    largest = max(
        sum(group.parameters for group in rest), *(group.parameters for group in shown), 1
    )

    def share(parameters: int) -> list[Span]:
        bar, percent = (
            common.bar(parameters / largest, _BAR_WIDTH),
            common.percent(parameters / whole),
        )
        return [count_text(parameters), Styled(f"{bar}{percent:>4}", "blue")]

    def row(group: Group) -> Row:
        variants = group.variants
        shapes, dtypes = (
            {shape: None for _, shape in variants},
            {dtype: None for dtype, _ in variants},
        )
        kind = manifest.recounts.get(group.members[0].name)
        return [
            common.name_cell(group.label, group.inferred),
            f"×{len(group.members):,}" if len(group.members) > 1 else "",
            shape_text(*shapes) if len(shapes) == 1 else f"{len(shapes)} shapes",
            ("/".join(dtypes) if len(dtypes) < 3 else f"{len(dtypes)} dtypes") if mixed else "",
            *(
                share(group.parameters)
                if group.parameters or not kind
                else [dim(kind.kind[:9]), ""]
            ),
        ]

    rows = list(map(row, shown))
    if rest:
        count = f"×{sum(len(group.members) for group in rest):,}"
        rows.append(
            [dim(f"{len(rest):,} more"), count, "", "", *share(sum(g.parameters for g in rest))]
        )
    columns = [
        Column("Tensor"),
        number("Count"),
        Column("Shape", optional=1),
        Column("Dtype", optional=2),
        number("Params"),
        Column("Share"),
    ]
    print_table(screen, columns, rows, cut=True)
    common.print_graph_legend(
        screen, (t for group in shown for t in group.members), plumbing_hidden=False
    )


def _print_voice(screen: Screen, voice: Voice) -> None:
    screen.line(bold(f"Voice: {voice.verdict}"))
    screen.paragraph("  ", voice.meaning)
    encoder, baked = voice.encoder, voice.baked
    facts: Facts = [
        ("State dict", f"wrapped in `{voice.wrapped_in}`" if voice.wrapped_in else "not wrapped")
    ]
    if encoder:
        counts = f"{plural(encoder.tensors, 'tensor')} · {plural(encoder.parameters, 'parameter')}"
        size = f"{counts} · {size_text(encoder.bytes)}"
        facts += [("Context encoder", size), *(("", dim(key)) for key in encoder.first_keys)]
    else:
        facts.append(("Context encoder", "none"))
    if baked:
        names = f" ({some_of(voice.speaker_names, 10)})" if voice.speaker_names else ""
        shape = shape_text(tuple(baked.shape))
        lengths = some_of([str(length) for length in baked.lengths or ()], 16) or "not stored"
        stated = "".join(
            f" · {name} = {n}"
            for name, n in (("T", baked.frames), ("D", baked.width))
            if n is not None
        )
        facts += [
            (
                "Baked embedding",
                f"{shape} · {baked.dtype} · {size_text(baked.bytes)}{stated}",
            ),
            ("Speakers", f"{voice.speakers}{names}"),
            ("Lengths", lengths),
        ]
    else:
        facts.append(("Baked embedding", "none"))
    screen.facts(
        facts + [("Inconsistent", Styled(problem, "yellow")) for problem in voice.problems], "  "
    )
