"""Parse a size as people write it, such as `2GB` or `500 MiB`."""

import re

from ckptscope.core.errors import UsageError

_SIZE = re.compile(r"(?P<number>\d+\.?\d*)\s*(?P<unit>(?:[kmgt]i?)?)b?")
_UNIT_BYTES = {
    "": 1,
    "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12,
    "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40,
}  # fmt: skip


def parse_size(size: int | str) -> int:
    """Return a size in bytes. Raises UsageError unless it is a size of a byte or more."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        byte_count = float(match["number"]) * _UNIT_BYTES[match["unit"]]
        if 1 <= byte_count < float("inf"):
            return int(byte_count)
    raise UsageError(f"{size} is not a size", "write it as 2GB, 500MiB or a number of bytes")
