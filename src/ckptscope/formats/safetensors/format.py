"""What safetensors says of itself."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe


def _has_json_header(probe: Probe) -> bool:
    """A length, then a JSON object. The length may pass the end: the file may have been cut."""
    head = probe.head
    length = int.from_bytes(head[:8], "little")
    if length + 8 <= probe.source.size:
        return length >= 2 and head[8:].lstrip().startswith(b"{")
    return re.match(rb'\s*\{\s*("|$)', head[8:]) is not None and length < 1 << 62 and 0 in head[:8]


def _read(probe: Probe, contents: Contents) -> None:
    from ckptscope.formats.safetensors.reader import read

    read(probe.source, contents)


FORMAT = Format(
    "safetensors",
    (".safetensors", ".sft"),
    _has_json_header,
    _read,
    has_shard_index=True,
    has_text_metadata=True,
)
