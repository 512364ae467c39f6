"""The view of `convert`."""

import sys

from ckptscope.commands.convert.command import CHANGES, Conversion
from ckptscope.model.words import plural, shape_text, size_text, some_of
from ckptscope.views.text.common import print_message
from ckptscope.views.text.screen import Screen, bold, dim


def print_conversion(screen: Screen, conversion: Conversion) -> None:
    if conversion.dry_run:
        _print_plan(screen, conversion)
    summary, files = conversion.summary, conversion.files
    where = files[0] if len(files) == 1 else f"{plural(len(files) - 1, 'shard')} and {files[-1]}"
    verb = "Would write" if conversion.dry_run else "Wrote"
    what = f"{plural(summary['tensors'], 'tensor')} ({size_text(summary['bytes'])})"
    screen.text(bold(f"{verb} {what} to {where}"))

    counts = [
        f"{summary[kind]:,} {kind}{_dtypes_of(conversion, kind)}"
        for kind in CHANGES
        if summary[kind] or kind in ("renamed", "transposed", "cast")
    ]
    only_plumbing = conversion.left_out and not any(item.is_weight for item in conversion.left_out)
    counts.append(
        f"{summary['left_out']:,} left out" + (" (graph plumbing)" if only_plumbing else "")
    )
    screen.text(" · ".join(counts))
    for warning in conversion.warnings:
        print_message(Screen(sys.stderr), "warning", warning)


def _dtypes_of(conversion: Conversion, kind: str) -> str:
    details = [entry.changes[kind] for entry in conversion.tensors if kind in entry.changes]
    if not details or kind not in ("dequantized", "cast"):
        return ""
    return f" ({some_of(dict.fromkeys(details), 4).replace(', from ', ', ')})"


def _print_plan(screen: Screen, conversion: Conversion) -> None:
    for entry in conversion.tensors:
        screen.line(entry.name, dim(f"  {entry.dtype}  {shape_text(entry.shape)}"))
        for kind, detail in entry.changes.items():
            text = f"from {entry.source}: {detail}" if kind == "renamed" else detail
            screen.paragraph(dim(f"  {kind} "), dim(text), 4)
    for item in conversion.left_out:
        screen.text(dim(f"left out {item.name}: {item.reason}"))
    screen.line()
