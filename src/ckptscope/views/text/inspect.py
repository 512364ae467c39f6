"""The view of `inspect`."""

from typing import TYPE_CHECKING

from ckptscope.commands.inspect import Inspection, Overview
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import count_text, plural, size_text, some_of
from ckptscope.views.text import common
from ckptscope.views.text.inspect_facts import (
    adapter_facts,
    memory_facts,
    model_facts,
    quantization_facts,
    training_facts,
)
from ckptscope.views.text.inspect_table import print_shares
from ckptscope.views.text.inspect_voice import print_voice
from ckptscope.views.text.screen import Facts, Screen, Span, Styled, bold, dim
from ckptscope.views.text.table import Column, Row, number, print_table

if TYPE_CHECKING:
    from ckptscope.model.memory.estimate import MemoryEstimate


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
            print_shares(screen, overview.largest_groups, manifest)
        if show_voice or overview.voice.relevant:
            screen.line()
            print_voice(screen, overview.voice)
        if manifest.findings:
            screen.line()
    common.print_findings(screen, manifest.findings)


def _print_choices(screen: Screen, inspection: Inspection, show_voice: bool) -> None:
    def row(overview: Overview) -> Row:
        manifest = overview.manifest
        return [
            overview.name or manifest.path,
            manifest.format or "-",
            f"{manifest.totals.tensors:,}",
            count_text(manifest.totals.parameters),
            size_text(sum(file.bytes for file in manifest.files)),
            overview.voice.verdict if show_voice else "",
            _needed(overview.memory) if overview.memory else "",
            some_of(overview.bytes_by_dtype, 2),
        ]

    columns = [
        Column("Checkpoint", has_layers=False),
        Column("Format", optional=1),
        number("Tensors"),
        number("Params"),
        number("Size"),
        Column("Voice"),
        number("Memory"),
        Column("Dtypes", optional=2),
    ]
    print_table(screen, columns, map(row, inspection.checkpoints), cut=True)
    total = (
        f"{plural(len(inspection.checkpoints), 'checkpoint')} · {size_text(inspection.total_bytes)}"
    )
    screen.text(bold(f"Total: {total}"))
    if (model := inspection.checkpoints[0].model).components is not None:
        screen.facts(list(model_facts(model))[:1])
    screen.text(dim("Name one of them to see more."))
    for overview in inspection.checkpoints:
        common.print_findings(
            screen,
            (item for item in overview.manifest.findings if item.severity is not Severity.NOTE),
        )


def _print_summary(screen: Screen, overview: Overview) -> None:
    manifest, by_dtype = overview.manifest, overview.bytes_by_dtype
    common.print_heading(screen, manifest._replace(path=overview.name or manifest.path))
    headline = [common.totals_text(manifest)]
    if len(by_dtype) == 1:
        headline += by_dtype
    if overview.bits_per_weight:
        headline.append(f"{overview.bits_per_weight:.3g} bits per weight")
    screen.text(" · ".join(headline))

    print_facts(screen, overview)


def print_facts(screen: Screen, overview: Overview) -> None:
    manifest, by_dtype = overview.manifest, overview.bytes_by_dtype
    facts: Facts = []
    facts += (
        adapter_facts(screen, overview.adapter) if overview.adapter else model_facts(overview.model)
    )
    if len(by_dtype) > 1:
        whole = sum(by_dtype.values()) or 1
        shares = (
            f"{name} {size_text(size)} ({common.percent(size / whole)})"
            for name, size in by_dtype.items()
        )
        facts.append(("Dtypes", " · ".join(shares)))
    facts += quantization_facts(overview.quantization)
    if manifest.totals.adjustments:
        facts.append(("Elements", f"{manifest.totals.elements:,}"))
    for step in manifest.totals.adjustments:
        basis = plural(step.tensors, "tensor") + (", inferred" if step.inferred else "")
        change = f"{step.elements:+,}".replace("-", "−")
        facts.append(("", f"{change} {step.description} ({basis})"))
    if overview.training:
        facts += training_facts(overview.training)
    facts += overview.format_facts
    if overview.memory:
        facts += memory_facts(overview.memory)
    if facts:
        screen.line()
        screen.facts(facts)


def _needed(memory: "MemoryEstimate") -> Span:
    if memory.weights_bytes is None or memory.cache_bytes is None:
        return dim("unknown")
    size = size_text(memory.weights_bytes + memory.cache_bytes)
    return Styled(f"{size}, too much", "red") if memory.fits is False else size
