"""`manifest` as CSV."""

import csv
from collections.abc import Iterable, Iterator
from typing import Any

from ckptscope.commands.manifest import Listed, Listing
from ckptscope.core.documents import location_json
from ckptscope.views.text.screen import Screen, text_of

_GROUP_COLUMNS = ("path", "pattern", "names", "count", "dtype", "shape")
_TENSOR_COLUMNS = (
    "path", "name", "dtype", "shape", "elements", "bytes", "alias_of", "file", "member", "offset",
    "recovered_name", "name_doubt",
)  # fmt: skip


def print_csv(screen: Screen, listing: Listing, collapsed: bool) -> None:
    writer = csv.writer(screen.stream, lineterminator="\n")
    writer.writerow(_GROUP_COLUMNS if collapsed else _TENSOR_COLUMNS)
    for listed in listing.checkpoints:
        for row in _rows(listed):
            writer.writerow([_inert(cell) if isinstance(cell, str) else cell for cell in row])


def _rows(listed: Listed) -> Iterator[Iterable[Any]]:
    path = listed.manifest.path
    for group in listed.groups or ():
        for (dtype, shape), count in group.variants.items():
            yield path, group.pattern, group.label, count, dtype, list(shape)
    for t in listed.manifest.tensors if listed.groups is None else ():
        location = location_json(t)
        place = location.values() if location else (None, None, None)
        yield (
            path,
            t.name,
            t.dtype,
            list(t.shape),
            t.elements,
            t.bytes,
            t.alias_of,
            *place,
            t.recovered_name,
            t.name_doubt,
        )


def _inert(text: str) -> str:
    """A spreadsheet would take these first characters for the start of a formula."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + text_of(text)
