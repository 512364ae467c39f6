"""`inspect`'s table: the largest groups, with their shares of the parameters."""

from ckptscope.core.formatting import count_text, shape_text
from ckptscope.core.manifest import Manifest, RecountKind
from ckptscope.model.groups import Group
from ckptscope.views.text import common
from ckptscope.views.text.screen import Screen, Span, Styled, dim
from ckptscope.views.text.table import Column, Row, number, print_table

_MOST_GROUPS = 20
_BAR_WIDTH = 5
_SHORT_WORDS = {RecountKind.QUANTIZATION: "scales"}
_COLUMNS = [
    Column("Tensor"),
    number("Count"),
    Column("Shape", optional=1),
    Column("Dtype", optional=2),
    number("Params"),
    Column("Share"),
]


def print_shares(screen: Screen, ranked: list[Group], manifest: Manifest) -> None:
    shown, rest = ranked[:_MOST_GROUPS], ranked[_MOST_GROUPS:]
    rest_parameters = sum(group.parameters for group in rest)
    largest = max(1, rest_parameters, *(group.parameters for group in shown))
    mixed = len({dtype for group in ranked for dtype, _ in group.variants}) > 1

    def share(parameters: int) -> list[Span]:
        bar = common.bar(parameters / largest, _BAR_WIDTH)
        percent = common.percent(parameters / (manifest.totals.parameters or 1))
        return [count_text(parameters), Styled(f"{bar}{percent:>4}", "blue")]

    def row(group: Group) -> Row:
        recount = manifest.recounts.get(group.members[0].name)
        if recount and not group.parameters:
            return [
                *_description(group, mixed),
                dim(_SHORT_WORDS.get(recount.kind, recount.kind)),
                "",
            ]
        return [*_description(group, mixed), *share(group.parameters)]

    rows = list(map(row, shown))
    if rest:
        count = f"×{sum(len(group.members) for group in rest):,}"
        rows.append([dim(f"{len(rest):,} more"), count, "", "", *share(rest_parameters)])
    print_table(screen, _COLUMNS, rows, cut=True)
    tensors = (tensor for group in shown for tensor in group.members)
    common.print_graph_legend(screen, tensors, plumbing_hidden=False)


def _description(group: Group, with_dtypes: bool) -> list[Span]:
    dtypes, shapes = map(dict.fromkeys, zip(*group.variants, strict=True))
    dtypes_text = "/".join(dtypes) if len(dtypes) < 3 else f"{len(dtypes)} dtypes"
    return [
        common.shared_name(group.label, group.members),
        common.times(len(group.members)),
        shape_text(*shapes) if len(shapes) == 1 else f"{len(shapes)} shapes",
        dtypes_text if with_dtypes else "",
    ]
