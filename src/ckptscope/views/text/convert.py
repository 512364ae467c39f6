"""Prints what `convert` wrote, or on a dry run its plan for each tensor."""

from collections import defaultdict
from pathlib import PurePath

from ckptscope.commands.convert.conversion import CHANGES, Conversion
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import plural, shape_text, size_text, some_of
from ckptscope.model.name_lists import collapsed_names
from ckptscope.views.text.findings import print_message
from ckptscope.views.text.screen import Screen, bold, dim

_COUNTED_THOUGH_NONE = ("renamed", "transposed", "cast")
_SHOWN_WITH_DETAILS = ("dequantized", "cast", "folded", "averaged")


def print_conversion(screen: Screen, conversion: Conversion, aside: Screen | None = None) -> None:
    """Print a conversion. Its warnings go `aside`, if there is such a screen."""
    if conversion.dry_run:
        _print_plan(screen, conversion)
    screen.text(bold(_headline(conversion)))
    screen.text(" · ".join([*_counts_of_changes(conversion), _count_left_out(conversion)]))
    if conversion.companions:
        screen.text(f"With {some_of(_companion_names(conversion), 12)}")
    for note in conversion.notes:
        print_message(screen, Severity.NOTE, note)
    for warning in conversion.warnings:
        print_message(aside or screen, Severity.WARNING, warning)


def _headline(conversion: Conversion) -> str:
    summary = conversion.summary
    verb = "Would write" if conversion.dry_run else "Wrote"
    what = f"{plural(summary['tensors'], 'tensor')} ({size_text(summary['bytes'])})"
    *shards, where = conversion.files
    if conversion.components:
        where = f"{some_of(conversion.components, 6)} in {_pipeline_folder(conversion)}"
    elif shards:
        where = f"{plural(len(shards), 'shard')} and {where}"
    return f"{verb} {what} to {where}"


def _pipeline_folder(conversion: Conversion) -> PurePath:
    return PurePath(conversion.files[0]).parent.parent


def _companion_names(conversion: Conversion) -> list[str]:
    paths = map(PurePath, conversion.companions)
    if conversion.components:
        return [path.relative_to(_pipeline_folder(conversion)).as_posix() for path in paths]
    return [path.name for path in paths]


def _counts_of_changes(conversion: Conversion) -> list[str]:
    summary = conversion.summary
    counts = []
    for change in CHANGES:
        count = f"{summary[change]:,} {change}"
        if summary[change] and change in _SHOWN_WITH_DETAILS:
            first, *others = conversion.details_of(change)
            details = [first, *(detail.removeprefix("from ") for detail in others)]
            counts.append(f"{count} ({some_of(details, 4)})")
        elif summary[change] or change in _COUNTED_THOUGH_NONE:
            counts.append(count)
    return counts


def _count_left_out(conversion: Conversion) -> str:
    count = f"{len(conversion.left_out):,} left out"
    reasons = {item.reason for item in conversion.left_out if not item.is_weight}
    if not reasons:  # a weight that is left out has a warning
        return count
    return f"{count} ({some_of(sorted(reasons))})"


def _print_plan(screen: Screen, conversion: Conversion) -> None:
    for tensor in conversion.tensors:
        screen.line(tensor.name, dim(f"  {tensor.dtype}  {shape_text(tensor.shape)}"))
        for change, detail in tensor.changes.items():
            if change == "renamed":
                detail = f"from {tensor.source}: {detail}"
            screen.paragraph(dim(f"  {change} "), dim(detail), 4)
    names_by_reason = defaultdict(list)
    for item in conversion.left_out:
        names_by_reason[item.reason].append(item.name)
    for reason, names in names_by_reason.items():
        for label in collapsed_names(names):
            screen.text(dim(f"left out {label}: {reason}"))
    screen.line()
