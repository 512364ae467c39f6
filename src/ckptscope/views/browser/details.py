"""What is known of the chosen tensor or branch."""

from itertools import islice
from math import inf
from pathlib import PurePath

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Static

from ckptscope.commands.browse import Explorer, Profile
from ckptscope.core.documents import location_json
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.formatting import plural, shape_text, size_text, some_of
from ckptscope.core.tensors import Tensor, stored_bytes
from ckptscope.model.heat import EQUAL
from ckptscope.views.browser.names import Item, NameTree
from ckptscope.views.browser.pictures import HeatMap, histogram
from ckptscope.views.text import common
from ckptscope.views.text.screen import Facts, Styled, text_of

_HISTOGRAM_WIDTH = 48


class Details(Container):
    def compose(self) -> ComposeResult:
        yield Static(id="facts")
        yield Static(id="distribution")
        yield HeatMap()

    def describe(
        self, item: Item, tree: NameTree, profile: Profile | CkptscopeError | None = None
    ) -> None:
        facts = _tensor_facts(item.tensor, tree.explorer) if item.tensor else _branch_facts(item)
        facts += _verdict_facts(item, tree)
        if isinstance(profile, CkptscopeError):
            facts.append(("Values", profile.message))
        known = profile if isinstance(profile, Profile) else None
        text = Text(text_of(item.full_name), "bold")
        for label, value in facts:
            text = Text.assemble(
                text,
                (f"\n{label:<7} ", "dim"),
                (text_of(value), value.style if isinstance(value, Styled) else ""),
            )
        self.query_one("#facts", Static).update(text)
        distribution = self.query_one("#distribution", Static)
        distribution.update(_distribution(known, distribution.size.width) if known else Text())
        self.query_one(HeatMap).show(known.tiles if known else None)


def _tensor_facts(tensor: Tensor, explorer: Explorer) -> Facts:
    decoded, place = explorer.decoded(tensor), location_json(tensor)
    facts: Facts = [
        ("Shape", shape_text(tensor.shape)),
        ("Dtype", f"{tensor.dtype} · {size_text(tensor.bytes)}"),
    ]
    if decoded.assembly is not tensor.assembly:
        facts.append(("Decoded", shape_text(decoded.shape)))
    if place:
        offset = "" if place["offset"] is None else f" at {place['offset']:,}"
        facts.append(("Place", f"{place['member'] or PurePath(place['file']).name}{offset}"))
    if text_of(remark := common.remark(tensor, explorer.manifest)):
        facts.append(("Note", remark))
    uses = tensor.uses[:1]
    return facts + [
        ("Used by", " ".join((use.op, *common.attribute_words(use.attributes)))) for use in uses
    ]


def _branch_facts(item: Item) -> Facts:
    shapes = dict.fromkeys(tensor.shape for tensor in item.tensors)
    return [
        (
            "Holds",
            f"{plural(len(item.tensors), 'tensor')} · {size_text(stored_bytes(item.tensors))}",
        ),
        ("Params", f"{item.size:,}"),
        ("Dtypes", some_of(dict.fromkeys(tensor.dtype for tensor in item.tensors))),
        ("Shapes", some_of(list(map(shape_text, shapes)))),
    ]


def _verdict_facts(item: Item, tree: NameTree) -> Facts:
    facts: Facts = []
    if tree.errors:
        error = max(tree.errors.get(tensor.label, EQUAL) for tensor in item.tensors)
        facts.append(
            (
                "Against",
                "equal"
                if error == EQUAL
                else "unpaired, reshaped or not finite"
                if error == inf
                else f"rel. L2 {error:.3g}",
            )
        )
    found = dict.fromkeys(
        finding for tensor in item.tensors for finding in tree.findings.get(tensor.label, ())
    )
    return facts + [
        (item.severity.title(), Styled(item.brief, "#ff757f")) for item in islice(found, 2)
    ]


def _distribution(profile: Profile, width: int) -> Text:
    stats, width = profile.stats, min(_HISTOGRAM_WIDTH, max(width, 24)) // 24 * 24
    text = Text()
    if profile.histogram:
        low, high = common.figure(stats.min), common.figure(stats.max)
        text = Text.assemble(
            histogram(profile.histogram, width, 3), f"\n{low}{high:>{width - len(low)}}\n"
        )
    figures = (
        ("mean ", "dim"),
        common.figure(stats.mean),
        ("  std ", "dim"),
        common.figure(stats.std),
        ("\nzeros ", "dim"),
        common.percent(stats.share_of_zeros),
    )
    faults = f"  {stats.nan:,} NaN  {stats.inf:,} Inf"
    return Text.assemble(
        text, *figures, (faults, "bold #ff757f" if stats.nan or stats.inf else "dim")
    )
