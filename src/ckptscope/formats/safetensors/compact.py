"""Reads a sound header quickly with a regular expression, if the safetensors library wrote it.

With many tensors this takes half the time. Any other header is left to the general reader, which
can say what is wrong with it.
"""

import json
import re

from ckptscope.core.dtypes import DType
from ckptscope.core.errors import DamageError
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.safetensors.types import NO_WHOLE_BYTES, layout_of
from ckptscope.sources.base import Source

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_METADATA = re.compile(rf'(\{{"__metadata__": ?\{{(?:{_STRING}: ?{_STRING},? ?)*+\}}), ?')
_ENTRY = re.compile(
    r"""
    "([ !#-\[\]-~]*+)":[ ]?  # a name in ASCII, with nothing escaped
    \{ ("dtype":[ ]?"\w++",[ ]?"shape":[ ]?\[[0-9, ]{0,999}+\]) ,[ ]?
    "data_offsets":[ ]?\[([0-9]++),[ ]?([0-9]++)\] \}
    (?: ,[ ]?(?=") | \}[ ]*+\Z )
    """,
    re.ASCII | re.VERBOSE,
)


def read_compact(header: bytes, source: Source) -> tuple[bytes, list[Tensor]] | None:
    """Return the header's JSON without its tensors, and the tensors; None for any other header."""
    if not header.startswith(b'{"') or header.count(b"{") > MAX_TENSORS:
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
    names = {tensor.name for tensor in tensors}
    if not tensors or len(names) < len(tensors):
        return None
    return without_tensors, tensors


def _match_tensors(text: str, at: int, source: Source) -> list[Tensor]:
    """Return the tensors if they lie back to back and fill the file, and otherwise none."""
    layouts: dict[str, tuple[DType, Shape, int]] = {}
    tensors = []
    data_start = 8 + len(text)
    reached = 0
    reached_text = "0"  # offsets are compared as text, which also rules out leading zeros
    while entry := _ENTRY.match(text, at):
        name, fields, begin, end = entry.groups()
        if fields not in layouts:
            layout = _sound_layout(fields, source)
            if layout is None:
                return []
            layouts[fields] = layout
        dtype, shape, size = layouts[fields]
        if begin != reached_text or end != str(reached + size):
            return []
        storage = Storage(source.address, data_start + reached, size)
        tensors.append(Tensor(name, dtype, shape, storage))
        at = entry.end()
        reached += size
        reached_text = end
    if at != len(text) or data_start + reached != source.size:
        return []
    return tensors


def _sound_layout(fields: str, source: Source) -> tuple[DType, Shape, int] | None:
    """Return the layout of an entry's `dtype` and `shape`; None if anything is amiss."""
    try:
        entry = json.loads("{" + fields + "}")
        dtype, shape, size = layout_of(entry["dtype"], entry["shape"], source)
    except (ValueError, DamageError):
        return None
    if size is None or size == NO_WHOLE_BYTES:
        return None
    return dtype, shape, size
