"""Sizes as people write them."""

import re

from ckptscope.core.errors import UsageError


def parse_size(size: int | str) -> int:
    found = re.fullmatch(r"(\d+\.?\d*)\s*(?:([kmgt])(i)?)?b?", str(size).strip().lower())
    count = found and int(
        float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    )
    if not count:
        raise UsageError(f"{size} is not a size", "write it as 2GB, 500MiB or a number of bytes")
    return count
