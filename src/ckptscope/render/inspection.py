"""The view of `inspect`."""

from ckptscope.analysis.collapse import PLUMBING, Group
from ckptscope.model.manifest import Manifest
from ckptscope.model.words import count_text, plural, shape_text, size_text, some_of
from ckptscope.render import common
from ckptscope.render.facts import format_facts, training_facts
from ckptscope.render.screen import Facts, Screen, Span, Styled, dim
from ckptscope.render.table import Column, Row, number, print_table
from ckptscope.render.voice import print_voice
from ckptscope.reports.inspection import Inspection, Overview

_MOST_GROUPS = 20
_BAR_WIDTH = 5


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
            print_voice(screen, overview.voice)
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
        facts += training_facts(overview.training)
    facts += format_facts(manifest)
    if facts:
        screen.line()
        screen.facts(facts)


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
