"""Prints the result of `manifest`: for each checkpoint, a table of its tensors or their groups."""

from collections.abc import Iterator, Sequence

from ckptscope.commands.manifest import Listed, Listing
from ckptscope.core.formatting import count_text, plural, shape_text, size_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.collapsing import ranges_text
from ckptscope.model.groups import Group
from ckptscope.views.text import cells
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import Screen, Span, bold, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_TENSOR_COLUMNS = [
    Column("Tensor"),
    Column("Dtype"),
    Column("Shape"),
    number("Elements", optional=2),
    number("Size", optional=1),
    Column(""),
]
_GROUP_COLUMNS = [
    Column("Tensor"),
    number("Count"),
    Column("Dtype"),
    Column("Shape"),
    number("Elements", optional=1),
    Column(""),
]


def print_listing(screen: Screen, listing: Listing, show_plumbing: bool) -> None:
    """Print each checkpoint's table and findings, and the total of several.

    With `show_plumbing`, a graph's small constants get rows too.
    """
    for position, listed in enumerate(listing.checkpoints):
        if position > 0:
            screen.line()
        if not listed.manifest.unreadable:
            _print_checkpoint(screen, listed, show_plumbing)
        print_findings(screen, listed.manifest.findings)
    if len(listing.checkpoints) > 1:
        screen.line()
        screen.text(bold(_grand_total(listing)))


def _grand_total(listing: Listing) -> str:
    totals = listing.totals
    readable = [listed for listed in listing.checkpoints if not listed.manifest.unreadable]
    label = "Total (partial)" if totals["partial"] else "Total"
    return (
        f"{label}: {plural(totals['parameters'], 'parameter')}"
        f" in {plural(totals['tensors'], 'tensor')}"
        f" · {size_text(totals['bytes'])} · {plural(len(readable), 'checkpoint')}"
    )


def _print_checkpoint(screen: Screen, listed: Listed, show_plumbing: bool) -> None:
    manifest = listed.manifest
    cells.print_heading(screen, manifest)
    if listed.groups is None:
        print_table(screen, _TENSOR_COLUMNS, _rows_by_tensor(listed, show_plumbing))
    else:
        print_table(screen, _GROUP_COLUMNS, _rows_by_group(listed, listed.groups))
    plumbing_hidden = listed.groups is None and not show_plumbing
    cells.print_graph_legend(screen, manifest.tensors, plumbing_hidden)

    total = cells.totals_text(manifest)
    if manifest.totals.adjustments:
        total += f" ({manifest.totals.elements:,} elements)"
    total += f" · {size_text(manifest.totals.bytes)}"
    if manifest.state_key:
        total += f" · in `{manifest.state_key}`"
    screen.text(total)


def _rows_by_tensor(listed: Listed, show_plumbing: bool) -> Iterator[Row]:
    manifest = listed.manifest
    for tensor in cells.listed_tensors(manifest, show_plumbing):
        yield (
            cells.tensor_name(tensor),
            tensor.dtype,
            shape_text(tensor.shape),
            f"{tensor.elements:,}",
            size_text(tensor.bytes),
            cells.remark(tensor, manifest),
        )
        if listed.with_ops:
            yield from _op_rows([tensor])


def _rows_by_group(listed: Listed, groups: Sequence[Group]) -> Iterator[Row]:
    for group in groups:
        yield from _group_rows(group, listed.manifest)
        if listed.with_ops:
            yield from _op_rows(group.members)


def _group_rows(group: Group, manifest: Manifest) -> Iterator[Row]:
    """Yield a group's row, and one for each dtype and shape in it if it has several."""
    count = cells.times(len(group.members))
    elements = count_text(group.elements)
    if group.members[0].role is Role.PLUMBING:
        yield dim(group.label), count, "", "", elements, ""
        return
    name = cells.shared_name(group.label, group.members)
    remark = _group_remark(group, manifest)
    variants = group.variants
    if len(variants) == 1:
        dtype, shape = next(iter(variants))
        yield name, count, dtype, shape_text(shape), elements, remark
        return
    yield name, count, "", "", elements, remark
    for (dtype, shape), indexes in group.indexes_by_variant.items():
        places = ", ".join(map(ranges_text, indexes))
        variant_count = dim(f"×{variants[dtype, shape]:,}")
        yield dim(f"    at {places}"), variant_count, dtype, shape_text(shape), "", ""


def _group_remark(group: Group, manifest: Manifest) -> Span:
    if not manifest.ok:
        incomplete = [tensor for tensor in group.members if not tensor.complete]
        if incomplete:
            return f"{len(incomplete):,} incomplete"
    if len(group.members) < group.combinations:
        return dim(f"of {group.combinations:,}")
    if manifest.ok and not manifest.recounts:  # the usual case, which needs no look at each member
        return ""
    remarks = {cells.remark(tensor, manifest) for tensor in group.members}
    if len(remarks) == 1:
        return remarks.pop()
    return ""


def _op_rows(tensors: Sequence[Tensor]) -> Iterator[Row]:
    """Yield a remark for each way in which a graph's nodes use these tensors."""
    distinct_uses = {}
    for tensor in tensors:
        for use in tensor.uses:
            distinct_uses[use.op, use.input, use.attributes] = use
    for use in distinct_uses.values():
        phrases = [f"{use.op} input {use.input}", " ".join(cells.attribute_words(use.attributes))]
        if len(tensors) == 1:
            phrases.append(use.node)
        yield [dim(f"    {cells.dotted(phrases)}")]
