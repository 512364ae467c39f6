"""A list of tensors, with its quantized weights as floats."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ckptscope.model.quantization.records import Quantization, Quantized


def always_decoded(quantization: Quantization) -> dict[str, Quantized]:
    """Return, by name, the weights whose values are never to be given without their scale."""
    return {weight.name: weight for weight in quantization.weights if weight.is_always_decoded}


def how_to_decode(weights: Iterable[Quantized]) -> str:
    """Return the hint for a command that leaves these weights as they are stored."""
    if any(weight.fault() for weight in weights):
        return "`ckptscope check` says why they can't all be decoded"
    return "--dequantize decodes them"


class SchemeUse(NamedTuple):
    """The weights of a checkpoint that are quantized alike."""

    scheme: str
    bits: int | None
    grouping: str | None
    tensors: int


def schemes_among(weights: Iterable[Quantized]) -> list[SchemeUse]:
    """The most used first."""
    counts = Counter((weight.scheme, weight.bits, weight.grouping) for weight in weights)
    return [SchemeUse(*kind, count) for kind, count in counts.most_common()]
