"""Declares the safetensors format, and recognises its files."""

import re

from ckptscope.formats.contents import Contents
from ckptscope.formats.declaration import Format
from ckptscope.formats.probe import Probe


def _has_json_header(probe: Probe) -> bool:
    """Return whether a file starts with a length, and then a JSON object."""
    prefix = probe.head[:8]
    text = probe.head[8:]
    length = int.from_bytes(prefix, "little")
    if length + 8 <= probe.source.size:
        return length >= 2 and text.lstrip().startswith(b"{")
    # The length exceeds the file's, so this is a truncated file, or else text that has a brace.
    is_plausible_length = length < 1 << 62 and b"\0" in prefix
    return is_plausible_length and re.match(rb'\s*\{\s*("|$)', text) is not None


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
