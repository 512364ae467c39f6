"""Reads a sound header quickly with a regular expression, if the safetensors library wrote it.

With many tensors this takes half the time. Any other header is left to the general reader, which
can say what is wrong with it.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate, repeat
from operator import eq
from typing import Any, TypeVar

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import DamageError
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.safetensors.types import NO_WHOLE_BYTES, layout_of
from ckptscope.sources.base import Source

_Record = TypeVar("_Record", Storage, Tensor)

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_METADATA = re.compile(rf'(\{{"__metadata__": ?\{{(?:{_STRING}: ?{_STRING},? ?)*+\}}), ?')
_ENTRY = re.compile(
    r"""
    "([^"]*+)":[ ]?
    \{ ("dtype"[^\]]{0,1100}+\]) ,[ ]?  # the dtype and the shape
    "data_offsets":[ ]?\[([0-9]++),[ ]?([0-9]++)\] \}
    (?: ,[ ]?(?=") | \}[ ]*+\Z )
    """,
    re.VERBOSE,
)
_FIELDS = re.compile(r'"dtype": ?"\w+", ?"shape": ?\[[0-9, ]{0,999}\]', re.ASCII)


def read_compact(header: bytes, source: Source) -> tuple[bytes, list[Tensor]] | None:
    """Return the header's JSON without its tensors, and the tensors; None for any other header."""
    if not header.startswith(b'{"'):
        return None
    text = header.decode("latin-1")  # so that positions in the two agree
    without_tensors = b"{}"
    start = 1
    metadata = _METADATA.match(text)
    if metadata:
        without_tensors = header[: metadata.end(1)] + b"}"
        start = metadata.end()
    if text.find('"__metadata__"', start) >= 0:
        return None
    tensors = _match_tensors(text, start, source)
    if not tensors:
        return None
    return without_tensors, tensors


def _match_tensors(text: str, at: int, source: Source) -> list[Tensor]:
    """Return the tensors if they lie back to back and fill the file, and otherwise none.

    It works on whole columns, since a loop over the entries would take half as long again.
    """
    pieces = _ENTRY.split(text[at:], MAX_TENSORS)
    between, names, fields, begins, ends = (pieces[column::5] for column in range(5))
    if any(between) or not names or len(set(names)) < len(names) or not _is_plain("".join(names)):
        return []
    layouts = {}
    for own in set(fields):
        layout = _sound_layout(own, source)
        if layout is None:
            return []
        layouts[own] = layout
    dtypes, shapes, sizes = zip(*map(layouts.__getitem__, fields), strict=True)

    # Offsets are compared as text, which also rules out leading zeros.
    if begins != ["0", *ends[:-1]] or not all(map(eq, ends, map(str, accumulate(sizes)))):
        return []
    data_start = 8 + len(text)
    if data_start + sum(sizes) != source.size:
        return []
    del pieces, fields, begins, ends  # so that the tensors can take their memory
    starts = accumulate(sizes, initial=data_start)
    storages = _from_columns(Storage, repeat(source.address), starts, sizes)
    return list(_from_columns(Tensor, names, dtypes, shapes, storages))


def _from_columns(record: type[_Record], *columns: Iterable[Any]) -> Iterator[_Record]:
    """Yield a record for each row of its first fields, in half the time that its own call takes."""
    defaults = (repeat(record._field_defaults[name]) for name in record._fields[len(columns) :])
    return map(tuple.__new__, repeat(record), zip(*columns, *defaults, strict=False))


def _is_plain(text: str) -> bool:
    """Return whether text is the same as JSON and once it is decoded."""
    return text.isascii() and text.isprintable() and "\\" not in text


def _sound_layout(fields: str, source: Source) -> tuple[DType, Shape, int] | None:
    """Return the layout of an entry's `dtype` and `shape`; None if anything is amiss."""
    if not _FIELDS.fullmatch(fields):
        return None
    try:
        entry = json.loads("{" + fields + "}")
        dtype, shape, size = layout_of(entry["dtype"], entry["shape"], source)
    except (ValueError, DamageError):
        return None
    if size is None or size == NO_WHOLE_BYTES:
        return None
    return dtype, shape, size
