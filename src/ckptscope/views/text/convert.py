"""The view of `convert`."""

from pathlib import PurePath

from ckptscope.commands.convert.conversion import Conversion
from ckptscope.commands.convert.outgoing import Change
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import plural, shape_text, size_text, some_of
from ckptscope.views.text.common import print_message
from ckptscope.views.text.screen import Screen, bold, dim


def print_conversion(screen: Screen, conversion: Conversion, aside: Screen | None = None) -> None:
    """Warnings go `aside`, if there is such a screen."""
    if conversion.dry_run:
        _print_plan(screen, conversion)
    summary, files = conversion.summary, conversion.files
    where = files[0] if len(files) == 1 else f"{plural(len(files) - 1, 'shard')} and {files[-1]}"
    verb = "Would write" if conversion.dry_run else "Wrote"
    what = f"{plural(summary['tensors'], 'tensor')} ({size_text(summary['bytes'])})"
    screen.text(bold(f"{verb} {what} to {where}"))

    counts = [
        f"{summary[kind]:,} {kind}{_dtypes_of(conversion, kind)}"
        for kind in Change
        if summary[kind] or kind in (Change.RENAMED, Change.TRANSPOSED, Change.CAST)
    ]
    reasons = {item.reason for item in conversion.left_out if not item.is_weight}
    counts.append(
        f"{summary['left_out']:,} left out" + (f" ({some_of(sorted(reasons))})" if reasons else "")
    )
    screen.text(" · ".join(counts))
    if conversion.companions:
        screen.text("With " + some_of([PurePath(path).name for path in conversion.companions], 12))
    for note in conversion.notes:
        print_message(screen, Severity.NOTE, note)
    for warning in conversion.warnings:
        print_message(aside or screen, Severity.WARNING, warning)


def _dtypes_of(conversion: Conversion, kind: Change) -> str:
    details = (
        conversion.details_of(kind)
        if kind in (Change.DEQUANTIZED, Change.CAST, Change.FOLDED)
        else []
    )
    return f" ({some_of(details, 4).replace(', from ', ', ')})" if details else ""


def _print_plan(screen: Screen, conversion: Conversion) -> None:
    for entry in conversion.tensors:
        screen.line(entry.name, dim(f"  {entry.dtype}  {shape_text(entry.shape)}"))
        for kind, detail in entry.changes.items():
            text = f"from {entry.source}: {detail}" if kind is Change.RENAMED else detail
            screen.paragraph(dim(f"  {kind} "), dim(text), 4)
    for item in conversion.left_out:
        screen.text(dim(f"left out {item.name}: {item.reason}"))
    screen.line()
