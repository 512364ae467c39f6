"""Prints the result of `inspect`: one checkpoint's summary, or a table of several."""

from typing import TYPE_CHECKING

from ckptscope.commands.inspect import Inspection, Overview
from ckptscope.core.formatting import count_text, plural, shape_text, size_text, some_of
from ckptscope.core.manifest import Manifest, RecountKind
from ckptscope.model.groups import Group
from ckptscope.model.nemo_voice import Voice
from ckptscope.views.text import cells
from ckptscope.views.text.findings import print_findings, without_notes
from ckptscope.views.text.inspect_facts import component_facts, overview_facts, voice_facts
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim
from ckptscope.views.text.table import Column, Row, number, print_table

if TYPE_CHECKING:
    from ckptscope.model.memory.estimate import MemoryEstimate

_MOST_GROUPS = 20
_BAR_WIDTH = 5
_SHORT_KINDS = {RecountKind.QUANTIZATION: "scales"}
_GROUP_COLUMNS = [
    Column("Tensor"),
    number("Count"),
    Column("Shape", optional=1),
    Column("Dtype", optional=2),
    number("Params"),
    Column("Share"),
]
_CHECKPOINT_COLUMNS = [
    Column("Checkpoint", has_layers=False),
    Column("Format", optional=1),
    Column("Family"),
    number("Tensors"),
    number("Params"),
    number("Size"),
    Column("Voice"),
    number("Memory"),
    Column("Dtypes", optional=2),
]


def print_inspection(screen: Screen, inspection: Inspection, show_voice: bool) -> None:
    """Print a summary of one checkpoint, or a row for each of several.

    With `show_voice`, the voice diagnosis is printed even where it finds nothing.
    """
    if len(inspection.checkpoints) > 1:
        _print_several(screen, inspection, show_voice)
        return
    overview = inspection.checkpoints[0]
    manifest = overview.manifest
    if not manifest.unreadable:
        _print_headline(screen, overview)
        _print_facts(screen, overview)
        if overview.groups:
            screen.line()
            _print_largest_groups(screen, overview.largest_groups, manifest)
        if show_voice or overview.voice.relevant:
            screen.line()
            _print_voice(screen, overview.voice)
        if manifest.findings:
            screen.line()
    print_findings(screen, manifest.findings)


def _print_facts(screen: Screen, overview: Overview) -> None:
    """Print the labelled lines of a checkpoint's summary."""
    facts = overview_facts(screen, overview)
    if facts:
        screen.line()
        screen.facts(facts)


def _print_headline(screen: Screen, overview: Overview) -> None:
    manifest = overview.manifest
    cells.print_heading(screen, manifest._replace(path=overview.name or manifest.path))
    phrases = [cells.totals_text(manifest)]
    dtypes = list(overview.bytes_by_dtype)
    if "weights" in manifest.details:
        phrases.append(manifest.details["weights"])
    elif len(dtypes) == 1:
        phrases.append(dtypes[0])
    if overview.bits_per_weight:
        phrases.append(f"{overview.bits_per_weight:.3g} bits per weight")
    screen.text(cells.dotted(phrases))


def _print_voice(screen: Screen, voice: Voice) -> None:
    screen.line(bold(f"Voice: {voice.verdict}"))
    screen.paragraph("  ", voice.meaning)
    screen.facts(list(voice_facts(voice)), "  ")


def _print_largest_groups(screen: Screen, ranked: list[Group], manifest: Manifest) -> None:
    """Print the first of these groups with their shares of the parameters, and sum up the rest."""
    shown = ranked[:_MOST_GROUPS]
    rest = ranked[_MOST_GROUPS:]
    rest_parameters = sum(group.parameters for group in rest)
    longest_bar = max(1, rest_parameters, *(group.parameters for group in shown))
    all_dtypes = set()
    for group in ranked:
        all_dtypes.update(_dtypes(group))

    def share_cells(parameters: int) -> list[Span]:
        bar = cells.bar(parameters / longest_bar, _BAR_WIDTH)
        percent = cells.percent(parameters / (manifest.totals.parameters or 1))
        return [count_text(parameters), Styled(f"{bar}{percent:>4}", "blue")]

    rows: list[Row] = []
    tensors = []
    for group in shown:
        row = _group_cells(group, with_dtypes=len(all_dtypes) > 1)
        recount = manifest.recounts.get(group.members[0].name)
        if recount and not group.parameters:
            row += [dim(_SHORT_KINDS.get(recount.kind, recount.kind)), ""]
        else:
            row += share_cells(group.parameters)
        rows.append(row)
        tensors += group.members
    if rest:
        count = f"×{sum(len(group.members) for group in rest):,}"
        rows.append([dim(f"{len(rest):,} more"), count, "", "", *share_cells(rest_parameters)])
    print_table(screen, _GROUP_COLUMNS, rows, cut=True)
    cells.print_graph_legend(screen, tensors, plumbing_hidden=False)


def _group_cells(group: Group, with_dtypes: bool) -> list[Span]:
    """Return a group's name, count, shape and dtype."""
    return [
        cells.shared_name(group.label, group.members),
        cells.times(len(group.members)),
        _shapes_text(group),
        _dtypes_text(group) if with_dtypes else "",
    ]


def _dtypes(group: Group) -> list[str]:
    return list(dict.fromkeys(dtype for dtype, _ in group.variants))


def _dtypes_text(group: Group) -> str:
    dtypes = _dtypes(group)
    if len(dtypes) > 2:
        return f"{len(dtypes)} dtypes"
    return "/".join(dtypes)


def _shapes_text(group: Group) -> str:
    shapes = {shape for _, shape in group.variants}
    if len(shapes) > 1:
        return f"{len(shapes)} shapes"
    return shape_text(shapes.pop())


def _print_several(screen: Screen, inspection: Inspection, show_voice: bool) -> None:
    overviews = inspection.checkpoints
    model = overviews[0].model
    size = size_text(inspection.total_bytes)
    parameters = inspection.pipeline_parameters
    if parameters is not None:
        count = f"{parameters:,} parameters"
        if model.absent_components or any(own.manifest.totals.partial for own in overviews):
            count = f"at least {count}"
        screen.text(bold(cells.dotted([model.pipeline_class or "A pipeline", count, size])))
        screen.line()
    rows = [_checkpoint_row(overview, show_voice) for overview in overviews]
    print_table(screen, _CHECKPOINT_COLUMNS, rows, cut=True)
    screen.text(bold(f"Total: {plural(len(overviews), 'checkpoint')} · {size}"))
    screen.facts(list(component_facts(model._replace(pipeline_class=None))))
    screen.text(dim("Name one of them to see more."))
    for overview in overviews:
        print_findings(screen, without_notes(overview.manifest.findings))


def _checkpoint_row(overview: Overview, show_voice: bool) -> Row:
    manifest = overview.manifest
    return [
        overview.name or manifest.path,
        manifest.format or "-",
        overview.model.family or "",
        f"{manifest.totals.tensors:,}",
        count_text(manifest.totals.parameters),
        cells.files_size_text(manifest),
        overview.voice.verdict if show_voice else "",
        _memory_cell(overview.memory),
        some_of(overview.bytes_by_dtype, 2),
    ]


def _memory_cell(memory: "MemoryEstimate | None") -> Span:
    if memory is None:
        return ""
    if memory.weights_bytes is None or memory.cache_bytes is None:
        return dim("unknown")
    size = size_text(memory.weights_bytes + memory.cache_bytes)
    if memory.fits is False:
        return Styled(f"{size}, too much", "red")
    return size
