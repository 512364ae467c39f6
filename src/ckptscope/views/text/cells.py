"""Formats what several views' tables share: headings, names, numbers, bars and legends."""

from collections.abc import Iterable, Iterator, Sequence
from math import sqrt
from operator import attrgetter

from ckptscope.core.formatting import plural, size_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Attributes, Role, Tensor
from ckptscope.formats.registry import declared
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim

_INFERRED_MARK = "*"
_UNCERTAIN_MARK = "?"
_PARTIAL_BLOCKS = ("", *"▏▎▍▌▋▊▉")  # by their eighths
RISING_BLOCKS = " ▁▂▃▄▅▆▇█"


def print_heading(screen: Screen, manifest: Manifest) -> None:
    """Print a checkpoint's path, format and size on one line."""
    details = manifest.details
    format_name = manifest.format
    if details.get("container") not in (None, "zip"):
        format_name = f"{format_name} ({details['container']})"
    facts = [details.get("layout", format_name), details.get("architecture")]
    if "ranks" in details:
        facts.append(plural(details["ranks"], "rank"))
    if "shards" in details:
        facts.append(plural(details["shards"], "shard"))
    if manifest.files and declared(manifest.format).has_values:
        facts.append(files_size_text(manifest))
    after_path = "".join(f" · {fact}" for fact in facts if fact)
    room = (screen.width or 0) - len(after_path)
    screen.line(bold(screen.fit(manifest.path, room)), after_path)


def files_size_text(manifest: Manifest) -> str:
    """Return the size of all of a checkpoint's files."""
    return size_text(sum(file.bytes for file in manifest.files))


def totals_text(manifest: Manifest) -> str:
    """Return a checkpoint's totals, such as `80 parameters in 5 tensors`."""
    totals = manifest.totals
    text = f"{plural(totals.parameters, 'parameter')} in {plural(totals.tensors, 'tensor')}"
    if totals.partial:
        return f"partial: {text} that could be listed and counted"
    return text


def tensor_name(tensor: Tensor) -> Span:
    """Return a tensor's name, marked if it was inferred from a graph."""
    return _marked(tensor.label, tensor.label != tensor.name, bool(tensor.name_doubt))


def shared_name(label: str, tensors: Iterable[Tensor]) -> Span:
    """Return a label that stands for these tensors, marked as the least sure of their names is."""
    in_graph = filter(attrgetter("graph"), tensors)  # which spares other tensors a call each
    inferred = [tensor for tensor in in_graph if tensor.recovered_name]
    return _marked(label, bool(inferred), any(tensor.name_doubt for tensor in inferred))


def _marked(label: str, is_inferred: bool, is_uncertain: bool) -> Span:
    if is_uncertain:
        return Styled(f"{label} {_UNCERTAIN_MARK}", "italic")
    if is_inferred:
        return Styled(f"{label} {_INFERRED_MARK}", "italic")
    return label


def remark(tensor: Tensor, manifest: Manifest) -> Span:
    """Return what sets a tensor apart from an ordinary weight, if anything does."""
    if not tensor.complete:
        return Styled("incomplete", "red")
    if tensor.alias_of is not None:
        return dim(f"same tensor as {tensor.alias_of}")
    recount = manifest.recounts.get(tensor.name)
    if recount:
        return dim(recount.kind)
    if not tensor.storages:
        return dim("no data")
    return ""


def listed_tensors(manifest: Manifest, show_plumbing: bool) -> Iterable[Tensor]:
    """Return the tensors that get a row: all, or all but a graph's small constants."""
    if show_plumbing:
        return manifest.tensors
    return (tensor for tensor in manifest.tensors if tensor.role is not Role.PLUMBING)


def print_graph_legend(screen: Screen, tensors: Iterable[Tensor], plumbing_hidden: bool) -> None:
    """Explain the marks on these tensors' names, and count the graph constants left out."""
    in_graph = [tensor for tensor in tensors if tensor.graph]
    inferred = [tensor for tensor in in_graph if tensor.recovered_name]
    if any(not tensor.name_doubt for tensor in inferred):
        screen.text(dim(f"{_INFERRED_MARK} name inferred from the graph; shapes are as stored"))
    if any(tensor.name_doubt for tensor in inferred):
        legend = "uncertain name, which the graph doesn't prove; shapes are as stored"
        screen.text(dim(f"{_UNCERTAIN_MARK} {legend}"))
    constants = [tensor for tensor in in_graph if tensor.role is Role.PLUMBING]
    if plumbing_hidden and constants:
        count = plural(len(constants), "small graph constant")
        screen.text(dim(f"{count} not shown; --all shows them"))


def attribute_words(attributes: Attributes) -> Iterator[str]:
    """Yield a graph node's attributes as `name=value`."""
    for name, value in attributes:
        if name == "kernel_shape":  # the weight's shape gives it
            continue
        if isinstance(value, tuple):
            yield f"{name}={','.join(map(str, value))}"
        elif isinstance(value, float):
            yield f"{name}={figure(value)}"
        else:
            yield f"{name}={value}"


def dotted(phrases: Iterable[str | None]) -> str:
    """Join phrases with ` · `, leaving out the empty ones."""
    return " · ".join(filter(None, phrases))


def times(count: int) -> str:
    """Return a count as `×12`, or nothing for one."""
    if count > 1:
        return f"×{count:,}"
    return ""


def figure(value: float | None) -> str:
    """Return a whole number in full, another to four digits, and a dash for none."""
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}"


def percent(share: float) -> str:
    """Return a share of 1 as a percentage, which is `0%` only for nothing."""
    if 0 < share < 0.005:
        return "<1%"
    return f"{share:.0%}"


def bar(share: float, width: int) -> str:
    """Return a horizontal bar that fills a share of `width` cells."""
    whole, eighths = divmod(round(8 * width * share), 8)
    return ("█" * whole + _PARTIAL_BLOCKS[eighths]).ljust(width)


def bar_heights(counts: Sequence[int], tallest: int) -> list[int]:
    """Return the heights of a histogram's bars. Square roots keep the tails visible."""
    peak = max(counts, default=0)
    heights = []
    for count in counts:
        if count:
            heights.append(max(1, round(tallest * sqrt(count / peak))))
        else:
            heights.append(0)
    return heights
