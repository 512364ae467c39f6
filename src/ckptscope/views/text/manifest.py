"""`manifest` as a table."""

from collections.abc import Iterator, Sequence

from ckptscope.commands.manifest import Listed, Listing
from ckptscope.core.formatting import count_text, plural, shape_text, size_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.collapsing import ranges_text
from ckptscope.model.groups import Group
from ckptscope.views.text import common
from ckptscope.views.text.screen import Screen, bold, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_TENSOR_COLUMNS = [
    Column("Tensor"),
    Column("Dtype"),
    Column("Shape"),
    number("Elements", 2),
    number("Size", 1),
    Column(""),
]
_GROUP_COLUMNS = [
    Column("Tensor"),
    number("Count"),
    Column("Dtype"),
    Column("Shape"),
    number("Elements", 1),
    Column(""),
]


def print_listing(screen: Screen, listing: Listing, show_plumbing: bool) -> None:
    for position, listed in enumerate(listing.checkpoints):
        if position:
            screen.line()
        if not listed.manifest.unreadable:
            _print_checkpoint(screen, listed, show_plumbing)
        common.print_findings(screen, listed.manifest.findings)
    if len(listing.checkpoints) > 1:
        totals = listing.totals
        count = sum(not listed.manifest.unreadable for listed in listing.checkpoints)
        screen.line()
        label = "Total (partial)" if totals["partial"] else "Total"
        counts = (
            f"{plural(totals['parameters'], 'parameter')} in {plural(totals['tensors'], 'tensor')}"
        )
        size = size_text(totals["bytes"])
        screen.text(bold(f"{label}: {counts} · {size} · {plural(count, 'checkpoint')}"))


def _print_checkpoint(screen: Screen, listed: Listed, show_plumbing: bool) -> None:
    manifest = listed.manifest
    common.print_heading(screen, manifest)
    if listed.groups is None:
        shown = (t for t in manifest.tensors if show_plumbing or t.role is not Role.PLUMBING)
        rows = (
            row
            for tensor in shown
            for row in (_tensor_row(tensor, manifest), *_op_rows([tensor] * listed.with_ops))
        )
        print_table(screen, _TENSOR_COLUMNS, rows)
    else:
        print_table(
            screen,
            _GROUP_COLUMNS,
            (
                row
                for group in listed.groups
                for row in (
                    *_group_rows(group, manifest),
                    *_op_rows(group.members * listed.with_ops),
                )
            ),
        )
    common.print_graph_legend(screen, manifest.tensors, listed.groups is None and not show_plumbing)
    totals = manifest.totals
    elements = f" ({totals.elements:,} elements)" if totals.adjustments else ""
    entry = f" · in `{manifest.state_key}`" if manifest.state_key else ""
    screen.text(f"{common.totals_text(manifest)}{elements} · {size_text(totals.bytes)}{entry}")


def _tensor_row(tensor: Tensor, manifest: Manifest) -> Row:
    return (
        common.tensor_name(tensor),
        tensor.dtype,
        shape_text(tensor.shape),
        f"{tensor.elements:,}",
        size_text(tensor.bytes),
        common.remark(tensor, manifest),
    )


def _group_rows(group: Group, manifest: Manifest) -> Iterator[Row]:
    count, variants = len(group.members), group.variants
    name = common.shared_name(group.label, group.members)
    times = common.times(count)
    remarks = (
        {common.remark(tensor, manifest) for tensor in group.members}
        if manifest.recounts or not manifest.ok
        else {""}
    )
    remark = remarks.pop() if len(remarks) == 1 else ""
    if lost := 0 if manifest.ok else sum(not tensor.complete for tensor in group.members):
        remark = f"{lost:,} incomplete"
    elif count < group.combinations:
        remark = dim(f"of {group.combinations:,}")
    if group.members[0].role is Role.PLUMBING:
        yield dim(group.label), times, "", "", count_text(group.elements), ""
    elif len(variants) == 1:
        ((dtype, shape),) = variants
        yield name, times, dtype, shape_text(shape), count_text(group.elements), remark
    else:
        yield name, times, "", "", count_text(group.elements), remark
        for (dtype, shape), indexes in group.indexes_by_variant.items():
            yield (
                dim("    at " + ", ".join(map(ranges_text, indexes))),
                dim(f"×{variants[dtype, shape]:,}"),
                dtype,
                shape_text(shape),
                "",
                "",
            )


def _op_rows(tensors: Sequence[Tensor]) -> Iterator[Row]:
    """A line for each way in which these tensors are used."""
    uses = [use for tensor in tensors for use in tensor.uses]
    for use in {(use.op, use.input, use.attributes): use for use in uses}.values():
        words = [f"{use.op} input {use.input}", " ".join(common.attribute_words(use.attributes))]
        yield [dim("    " + " · ".join(filter(None, (*words, use.node * (len(tensors) == 1)))))]
