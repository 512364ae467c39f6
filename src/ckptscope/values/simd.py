"""Passes over float32 that numkong does several times as fast as NumPy.

It has no wheel for the newest Python at first, and an install must need no compiler.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

try:
    import numkong
except ModuleNotFoundError:
    numkong = None  # type: ignore[assignment]

Floats = NDArray[np.float32]
_WIDENS = {"float16": "f16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def sums(numbers: Floats) -> tuple[float, float]:
    """Of the numbers and of their squares, in float64. numkong sums narrower types in float32."""
    if numkong is None:
        wide = numbers.astype(np.float64)
        return float(np.einsum("i->", wide)), float(np.einsum("i,i->", wide, wide))
    total, squares = numkong.moments(np.require(numbers, requirements=["C", "A"]))
    return float(total), float(squares)


def extremes(numbers: Floats) -> tuple[float, float]:
    """Of numbers that are known to be finite: numkong would skip a NaN."""
    if found := numkong and numkong.minmax(np.require(numbers, requirements=["C", "A"])):
        return float(found[0]), float(found[2])
    return float(numbers.min()), float(numbers.max())


def widened(bits: NDArray[Any], dtype: str) -> Floats | None:
    """None where NumPy has to do it."""
    if numkong is None or dtype not in _WIDENS or not bits.flags.c_contiguous:
        return None
    out, name = np.empty(bits.shape, np.float32), cast(Any, _WIDENS[dtype])
    numkong.astype(
        numkong.from_pointer(bits.ctypes.data, bits.shape, name, owner=bits), "f32", out=out
    )
    return out
