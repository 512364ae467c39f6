"""Prints the result of `manifest` as CSV: a row for each tensor, or each collapsed name."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any

from ckptscope.commands.manifest import Listing
from ckptscope.core.documents import location_json
from ckptscope.core.manifest import Manifest
from ckptscope.model.groups import Group
from ckptscope.views.text.screen import Screen, text_of

_GROUP_COLUMNS = ("path", "pattern", "names", "count", "dtype", "shape")
_TENSOR_COLUMNS = (
    "path", "name", "dtype", "shape", "elements", "bytes", "alias_of", "file", "member", "offset",
    "recovered_name", "name_doubt",
)  # fmt: skip
_STARTS_OF_A_FORMULA = ("=", "+", "-", "@")


def print_csv(screen: Screen, listing: Listing, collapsed: bool) -> None:
    """Print one table for all the checkpoints: of their groups if `collapsed`, else of tensors."""
    writer = csv.writer(screen.stream, lineterminator="\n")
    writer.writerow(_GROUP_COLUMNS if collapsed else _TENSOR_COLUMNS)
    for listed in listing.checkpoints:
        if listed.groups is None:
            rows = _tensor_rows(listed.manifest)
        else:
            rows = _group_rows(listed.manifest, listed.groups)
        for row in rows:
            writer.writerow(map(_inert, row))


def _group_rows(manifest: Manifest, groups: Sequence[Group]) -> Iterator[tuple[Any, ...]]:
    for group in groups:
        for (dtype, shape), count in group.variants.items():
            yield manifest.path, group.pattern, group.label, count, dtype, list(shape)


def _tensor_rows(manifest: Manifest) -> Iterator[tuple[Any, ...]]:
    for tensor in manifest.tensors:
        location = location_json(tensor) or {}
        yield (
            manifest.path,
            tensor.name,
            tensor.dtype,
            list(tensor.shape),
            tensor.elements,
            tensor.bytes,
            tensor.alias_of,
            location.get("file"),
            location.get("member"),
            location.get("offset"),
            tensor.recovered_name,
            tensor.name_doubt,
        )


def _inert(cell: object) -> object:
    """Return a cell that neither a terminal nor a spreadsheet will interpret."""
    if not isinstance(cell, str):
        return cell
    if cell.lstrip().startswith(_STARTS_OF_A_FORMULA):
        return "'" + text_of(cell)
    return text_of(cell)
