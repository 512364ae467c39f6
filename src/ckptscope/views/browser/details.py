"""Fills the browser's side pane with what is known of the chosen tensor or branch."""

from collections.abc import Iterator
from math import inf
from pathlib import PurePath
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Container
from textual.widgets import Static

from ckptscope.commands.browse import Explorer, Profile
from ckptscope.core.documents import location_json
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.formatting import plural, shape_text, size_text, some_of
from ckptscope.core.tensors import Tensor, stored_bytes
from ckptscope.scan.statistics import HISTOGRAM_BINS
from ckptscope.views.browser.changes import Change
from ckptscope.views.browser.names import Item, NameTree
from ckptscope.views.browser.pictures import RED, HeatMap, histogram
from ckptscope.views.text import cells
from ckptscope.views.text.screen import Fact, Facts, Styled, style_of, text_of

if TYPE_CHECKING:
    from ckptscope.commands.diff.pairs import TensorError

_HISTOGRAM_HEIGHT = 3
_MOST_FINDINGS = 2


class Details(Container):
    """The pane of facts, with a histogram and a heat map once a tensor's values have been read."""

    def compose(self) -> ComposeResult:
        """Yield the pane's three parts."""
        yield Static(id="facts")
        yield Static(id="distribution")
        yield HeatMap()

    def describe(
        self, item: Item, tree: NameTree, profile: Profile | CkptscopeError | None = None
    ) -> None:
        """Show a row of the tree, with its values' profile or the error that reading them gave."""
        facts: Facts = list(_verdict_facts(item, tree))  # first, since a narrow pane is short
        self.set_class(item.tensor is None, "branch")
        if item.tensor:
            facts += _tensor_facts(item.tensor, tree.explorer)
        else:
            facts += _branch_facts(item)
        if isinstance(profile, CkptscopeError):
            facts.append(("Values", profile.message))
        self.query_one("#facts", Static).update(_facts_text(item.full_name, facts))

        distribution = self.query_one("#distribution", Static)
        heat_map = self.query_one(HeatMap)
        if isinstance(profile, Profile):
            distribution.update(_distribution(profile, distribution.size.width))
            heat_map.show(profile.tiles)
        else:
            distribution.update(Text())
            heat_map.show(None)


def _facts_text(title: str, facts: Facts) -> Text:
    text = Text()
    text.append(text_of(title), "bold")
    for label, value in facts:
        text.append(f"\n{label:<7} ", "dim")
        text.append(text_of(value), style_of(value))
    return text


def _tensor_facts(tensor: Tensor, explorer: Explorer) -> Iterator[Fact]:
    yield "Shape", shape_text(tensor.shape)
    yield "Dtype", f"{tensor.dtype} · {size_text(tensor.bytes)}"
    decoded = explorer.decoded(tensor)
    if decoded.assembly is not tensor.assembly:
        yield "Decoded", shape_text(decoded.shape)
    location = location_json(tensor)
    if location:
        place = location["member"] or PurePath(location["file"]).name
        if location["offset"] is not None:
            place += f" at {location['offset']:,}"
        yield "Place", place
    remark = cells.remark(tensor, explorer.manifest)
    if text_of(remark):
        yield "Note", remark
    if tensor.uses:
        use = tensor.uses[0]
        yield "Used by", " ".join([use.op, *cells.attribute_words(use.attributes)])


def _branch_facts(item: Item) -> Iterator[Fact]:
    tensors = item.tensors
    dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
    shapes = dict.fromkeys(tensor.shape for tensor in tensors)
    yield "Holds", f"{plural(len(tensors), 'tensor')} · {size_text(stored_bytes(tensors))}"
    yield "Params", f"{item.size:,}"
    yield "Dtypes", some_of(dtypes)
    yield "Shapes", some_of([shape_text(shape) for shape in shapes])


def _verdict_facts(item: Item, tree: NameTree) -> Iterator[Fact]:
    """Yield what the comparison and the check have found of these tensors so far."""
    if tree.errors:
        yield from _change_facts(tree.change_of(item), is_branch=item.tensor is None)
    for finding in tree.findings_of(item)[:_MOST_FINDINGS]:
        yield finding.severity.title(), Styled(finding.brief, RED)


def _change_facts(change: Change | None, is_branch: bool) -> Iterator[Fact]:
    if change is None:
        # The other model may have more under the same name.
        yield "Against", "those that it holds are equal" if is_branch else "equal"
    elif change.is_of_counters:
        yield "Against", "only a count of steps or batches differs"
    elif not is_branch:
        yield "Against", _error_text(change.worst_error)
    elif change.counted == 1:
        yield "Against", f"{change.worst}: {_error_text(change.worst_error)}"
    else:
        overall = f"{change.counted:,} changed"
        if change.rel_l2 < inf:
            overall += f", by rel. L2 {change.rel_l2:.3g} together"
        yield "Against", overall
        yield "Worst", f"{change.worst}: {_error_text(change.worst_error)}"


def _error_text(error: "TensorError") -> str:
    if error.rel_l2 == inf:
        return error.why_unmeasured
    return f"rel. L2 {error.rel_l2:.3g}"


def _distribution(profile: Profile, room: int) -> Text:
    stats = profile.stats
    text = Text()
    if profile.histogram:
        width = HISTOGRAM_BINS
        if room >= 2 * HISTOGRAM_BINS:
            width *= 2
        low = cells.figure(stats.min)
        high = cells.figure(stats.max)
        text.append(histogram(profile.histogram, width, _HISTOGRAM_HEIGHT))
        text.append(f"\n{low}{high.rjust(width - len(low))}\n")
    text.append("mean ", "dim").append(cells.figure(stats.mean))
    text.append("  std ", "dim").append(cells.figure(stats.std))
    text.append("\nzeros ", "dim").append(cells.percent(stats.share_of_zeros))
    style = "dim"
    if stats.nan or stats.inf:
        style = f"bold {RED}"
    return text.append(f"  {stats.nan:,} NaN  {stats.inf:,} Inf", style)
