"""Says how much of a weight each quantization scheme loses by rounding it."""

from math import sqrt
from typing import NamedTuple

from ckptscope.core.dtypes import Kind
from ckptscope.model.weights import Weight

# The relative L2 that each scheme's own quantizer gives normally distributed values.
GGML_ERRORS = {
    "Q8_0": 0.0054, "Q6_K": 0.0178, "Q5_K": 0.0363, "Q5_1": 0.038, "Q5_0": 0.0428,
    "Q4_K": 0.0715, "IQ4_NL": 0.0765, "IQ4_XS": 0.077, "Q4_1": 0.0782, "Q4_0": 0.0862,
    "NVFP4": 0.103, "MXFP4": 0.114, "Q3_K": 0.152, "IQ3_S": 0.166, "IQ3_XXS": 0.214,
    "IQ2_S": 0.266, "Q2_K": 0.296, "IQ2_XS": 0.301, "IQ2_XXS": 0.345, "IQ1_S": 0.487,
    "IQ1_M": 0.584,
}  # fmt: skip
# The same, and the size of a group, by the last word of a scheme's name.
_CODE_BOOKS = {
    "NF4": (0.092, 64),
    "FP4": (0.122, 64),
    "NVFP4": (GGML_ERRORS["NVFP4"], 16),
    "MXFP4": (GGML_ERRORS["MXFP4"], 32),
}
# A float's error is in proportion to its value, whatever shares its scale.
_FLOAT8_ERRORS = {"e4m3": 0.0265, "e5m2": 0.053}


class Coarseness(NamedTuple):
    """How coarsely one weight was quantized.

    Attributes:
        error: The relative L2 that rounding gives it, if its values are normally distributed.
        group: How many values share a scale; None if that has no bearing on the error.
        is_evenly_spaced: Whether its levels are integers times a scale, as GPTQ's are.
    """

    error: float
    group: int | None
    is_evenly_spaced: bool = False


def scheme_of(weight: Weight) -> str | None:
    """Return the scheme that a weight is stored in, or its quantized dtype; None for floats."""
    if weight.scheme is None and weight.stored.dtype.kind in (Kind.BLOCK, Kind.AFFINE):
        return weight.stored.dtype
    return weight.scheme


def coarseness_of(weight: Weight) -> Coarseness | None:
    """Return how coarse a quantized weight is, or None if that isn't known of its scheme."""
    dtype, quantized = weight.stored.dtype, weight.quantized
    if dtype.kind is Kind.BLOCK:
        if dtype not in GGML_ERRORS:
            return None
        return Coarseness(GGML_ERRORS[dtype], dtype.block_elements)
    if quantized is None:
        return _of_integers(int(dtype.bits), weight.values.elements)

    kind = quantized.scheme.split()[-1]
    if kind in _CODE_BOOKS:
        return Coarseness(*_CODE_BOOKS[kind])
    if kind.endswith("FP8") or dtype.startswith("float8"):
        layout = "e5m2" if "e5m2" in dtype else "e4m3"
        return Coarseness(_FLOAT8_ERRORS[layout], group=None)
    if dtype.kind is Kind.FLOAT or not (quantized.bits and quantized.scales):
        return None
    groups = max(scale.elements for scale in quantized.scales)
    return _of_integers(quantized.bits, max(1, weight.values.elements // groups))


def _of_integers(bits: int, group: int) -> Coarseness:
    """Return the coarseness of evenly spaced levels that reach a group's peak on both sides."""
    step = 2 * normal_crest(group) / (2**bits - 1)
    return Coarseness(step / sqrt(12), group, is_evenly_spaced=True)


def normal_crest(count: int) -> float:
    """Return the usual peak magnitude among so many normal values, in standard deviations."""
    from statistics import NormalDist  # slow to import

    return NormalDist().inv_cdf(1 - 0.28 / count)  # the mean of a maximum lies at this quantile
