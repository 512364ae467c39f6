"""Parses the sizes and dtypes that people give as options, such as `500 MiB` and `bf16`."""

import re

from ckptscope.core.dtypes import DTYPES, DType
from ckptscope.core.errors import UsageError

_SIZE = re.compile(r"(?P<number>\d+\.?\d*)\s*(?P<unit>(?:[kmgt]i?)?)b?")
_UNIT_BYTES = {
    "": 1,
    "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12,
    "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40,
}  # fmt: skip

FLOAT_TARGETS = (
    "float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2",
    "float8_e5m2fnuz",
)  # fmt: skip
_NICKNAMES = {
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
    **dict.fromkeys(("fp32", "f32", "float"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
}


def parse_size(size: int | str) -> int:
    """Return a size in bytes. Raises UsageError unless it is a size of a byte or more."""
    if match := _SIZE.fullmatch(str(size).strip().lower()):
        byte_count = float(match["number"]) * _UNIT_BYTES[match["unit"]]
        if 1 <= byte_count < float("inf"):
            return int(byte_count)
    raise UsageError(f"{size} is not a size", "write it as 2GB, 500MiB or a number of bytes")


def float_dtype(name: str) -> DType:
    """Return the float type that a user means by a name such as `bf16` or `torch.half`."""
    spelled = name.lower().removeprefix("torch.")
    spelled = _NICKNAMES.get(spelled, spelled)
    if spelled not in FLOAT_TARGETS:
        raise UsageError(f"can't cast to {name}", f"choose among {', '.join(FLOAT_TARGETS)}")
    return DTYPES[spelled]
