"""Sums floats, finds their extremes and widens them, with the SIMD library numkong or with NumPy.

numkong is several times as fast. It is optional, since it has no wheel for the newest Python at
first, and an install must need no compiler.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

try:
    import numkong
except ModuleNotFoundError:
    numkong = None  # type: ignore[assignment]

Floats = NDArray[np.float32]
_NUMKONG_NAMES = {"float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def sums(numbers: Floats) -> tuple[float, float]:
    """Return the sum of the numbers and that of their squares, in float64.

    They must be float32, since numkong sums narrower types in float32.
    """
    if numkong is None:
        wide = numbers.astype(np.float64)
        return float(np.einsum("i->", wide)), float(np.einsum("i,i->", wide, wide))
    total, squares = numkong.moments(np.require(numbers, requirements=["C", "A"]))
    return float(total), float(squares)


def extremes(numbers: Floats) -> tuple[float, float]:
    """Return the least and the greatest of finite numbers. numkong would skip a NaN."""
    if numkong is not None:
        found = numkong.minmax(np.require(numbers, requirements=["C", "A"]))
        if found:
            least, _, greatest, _ = found
            return float(least), float(greatest)
    return float(numbers.min()), float(numbers.max())


def widened(bits: NDArray[Any], dtype: str) -> Floats | None:
    """Return narrow floats as float32, or None where NumPy has to do it."""
    if numkong is None or dtype not in _NUMKONG_NAMES or not bits.flags.c_contiguous:
        return None
    name = cast(Any, _NUMKONG_NAMES[dtype])
    narrow = numkong.from_pointer(bits.ctypes.data, bits.shape, name, owner=bits)
    out = np.empty(bits.shape, np.float32)
    numkong.astype(narrow, "f32", out=out)
    return out
