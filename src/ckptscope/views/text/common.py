"""Pieces that several views show."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ckptscope.core.findings import Finding, Severity
from ckptscope.core.formatting import plural, size_text
from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Attributes, Role, Tensor
from ckptscope.formats.registry import declared
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim

_COLOURS = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "cyan"}
_MOST_OF_A_CODE = 10
INFERRED_MARK = "*"
UNCERTAIN_MARK = "?"


def print_message(
    screen: Screen, severity: Severity, message: str, hint: str = "", indent: str = ""
) -> None:
    screen.paragraph(Styled(f"{indent}{severity}: ", _COLOURS[severity]), message, len(indent) + 2)
    if hint:
        screen.paragraph(dim(f"{indent}  hint: "), dim(hint), len(indent) + 4)


def print_findings(
    screen: Screen, findings: Iterable[Finding], indent: str = "", brief: bool = False
) -> None:
    """Print findings. A remedy is given once for a run of them, and a flood of one kind is counted.

    With `brief`, they leave out their checkpoint's path, which a heading has given.
    """
    listed = list(findings)
    totals, seen = Counter(item.code for item in listed), Counter[str]()
    for item, following in zip(listed, [*listed[1:], None], strict=False):
        seen[item.code] += 1
        hint = "" if following and following.hint == item.hint else item.hint
        if seen[item.code] <= _MOST_OF_A_CODE:
            message = item.message
            if brief:
                message = item.brief
            print_message(screen, item.severity, f"{message} [{item.code}]", hint, indent)
        elif seen[item.code] == totals[item.code]:
            more = f"{totals[item.code] - _MOST_OF_A_CODE:,} more like these; --json lists them all"
            print_message(screen, item.severity, more, hint, indent)


def print_heading(screen: Screen, manifest: Manifest) -> None:
    details = manifest.details
    container = details.get("container")
    facts = [
        f"{manifest.format} ({container})" if container not in (None, "zip") else manifest.format,
        details.get("architecture"),
        plural(details["shards"], "shard") if "shards" in details else None,
        size_text(sum(file.bytes for file in manifest.files))
        if manifest.files and declared(manifest.format).has_values
        else None,
    ]
    rest = "".join(f" · {fact}" for fact in facts if fact)
    screen.line(bold(screen.fit(manifest.path, (screen.width or 0) - len(rest))), rest)


def totals_text(manifest: Manifest) -> str:
    totals = manifest.totals
    text = f"{plural(totals.parameters, 'parameter')} in {plural(totals.tensors, 'tensor')}"
    return f"partial: {text} that could be listed and counted" if totals.partial else text


def name_cell(label: str, inferred: bool, uncertain: bool = False) -> Span:
    if uncertain:
        return Styled(f"{label} {UNCERTAIN_MARK}", "italic")
    return Styled(f"{label} {INFERRED_MARK}", "italic") if inferred else label


def tensor_name(tensor: Tensor) -> Span:
    return name_cell(tensor.label, tensor.label != tensor.name, bool(tensor.name_doubt))


def shared_name(label: str, tensors: Iterable[Tensor]) -> Span:
    """Return the cell for a label that stands for these tensors, marked as the least sure is."""
    inferred = [tensor for tensor in tensors if tensor.recovered_name]
    return name_cell(label, bool(inferred), any(tensor.name_doubt for tensor in inferred))


def remark(tensor: Tensor, manifest: Manifest) -> Span:
    """What sets a tensor apart from an ordinary weight."""
    if not tensor.complete:
        return Styled("incomplete", "red")
    if tensor.alias_of is not None:
        return dim(f"same tensor as {tensor.alias_of}")
    recount = manifest.recounts.get(tensor.name)
    if recount is None and not tensor.storages:
        return dim("no data")
    return dim(recount.kind) if recount else ""


def print_graph_legend(screen: Screen, tensors: Iterable[Tensor], plumbing_hidden: bool) -> None:
    in_graph = [tensor for tensor in tensors if tensor.graph]
    inferred = [tensor for tensor in in_graph if tensor.recovered_name]
    if any(not tensor.name_doubt for tensor in inferred):
        screen.text(dim(f"{INFERRED_MARK} name inferred from the graph; shapes are as stored"))
    if any(tensor.name_doubt for tensor in inferred):
        legend = "uncertain name, which the graph doesn't prove; shapes are as stored"
        screen.text(dim(f"{UNCERTAIN_MARK} {legend}"))
    if plumbing_hidden and (count := sum(tensor.role is Role.PLUMBING for tensor in in_graph)):
        screen.text(dim(f"{plural(count, 'small graph constant')} not shown; --all shows them"))


def times(count: int) -> str:
    return f"×{count:,}" if count > 1 else ""


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def bar(share: float, width: int) -> str:
    whole, eighths = divmod(round(8 * width * share), 8)
    return ("█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()).ljust(width)


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def attribute_words(attributes: Attributes) -> Iterator[str]:
    """A node's settings, but for the kernel's size, which the weight's shape gives."""
    for name, value in attributes:
        text = ",".join(map(str, value)) if isinstance(value, tuple) else value
        if name != "kernel_shape":
            yield f"{name}={figure(text) if isinstance(text, float) else text}"
