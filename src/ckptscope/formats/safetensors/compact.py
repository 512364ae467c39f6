"""A flawless header in the order that the safetensors library writes, matched by a pattern.

With many tensors this takes half the time. Any other header is left to the general reader, which
can say what is wrong with it.
"""

import json
import re

from ckptscope.core.errors import DamageError
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.tensors import Storage, Tensor
from ckptscope.formats.safetensors.types import Layout, layout_of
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
    """The header's JSON without its tensors, and the tensors; None for any other header."""
    if not header.startswith(b'{"') or header.count(b"{") > MAX_TENSORS:
        return None
    text = header.decode("latin-1")  # so that positions in the two agree
    metadata = _METADATA.match(text)
    rest, start = (header[: metadata.end(1)], metadata.end()) if metadata else (b"{", 1)
    if text.find('"__metadata__"', start) >= 0:
        return None
    tensors = _tensors(text, start, source)
    if not tensors or len({tensor.name for tensor in tensors}) < len(tensors):
        return None
    return rest + b"}", tensors


def _tensors(text: str, at: int, source: Source) -> list[Tensor]:
    """The tensors if they lie back to back and fill the file, and otherwise an empty list."""
    layouts: dict[str, Layout] = {}
    tensors = []
    data_start, reached, last_end = 8 + len(text), 0, "0"
    while entry := _ENTRY.match(text, at):
        name, fields, begin, end = entry.groups()
        if fields not in layouts:
            try:
                code, dimensions = json.loads(f"{{{fields}}}").values()
                layouts[fields] = layout_of(code, dimensions, source)
            except (ValueError, DamageError):
                return []
        dtype, shape, size = layouts[fields]
        if size is None or size < 0 or begin != last_end or end != str(reached + size):
            return []
        tensors.append(
            Tensor(name, dtype, shape, Storage(source.address, data_start + reached, size))
        )
        at, reached, last_end = entry.end(), reached + size, end
    return tensors if at == len(text) and data_start + reached == source.size else []
