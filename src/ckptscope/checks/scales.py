"""Rules on the values of quantization scales, which can ruin a weight whose codes are sound."""

from collections.abc import Iterator, Sequence
from itertools import compress

from ckptscope.checks.non_finite import scan_values
from ckptscope.checks.quantization import weights_text
from ckptscope.checks.subject import Subject
from ckptscope.core import recipes
from ckptscope.core.recipes import Operation
from ckptscope.core.rules import Failed, Passed, Result, rule
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.model import derive
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, scan

_ABOVE_ANY_CODE = float(1 << 16)
_TOO_NARROW_TO_OVERFLOW = ("float16", "float8_e4m3fn")
_QUANTIZE_AGAIN = "download it again, or quantize it again"


def _has_scales(subject: Subject) -> bool:
    return bool(subject.model.quantization.weights)


@rule("nonzero-scales", code="all-zero", remedy=_QUANTIZE_AGAIN, when=_has_scales)
def nonzero_scales(subject: Subject) -> Iterator[Result]:
    """A quantized weight's scales must not be all zero."""
    values = scan_values(subject)
    zeroed_scales = {}  # by weight
    for weight in subject.model.quantization.weights:
        for scale in weight.scales:
            if values.is_all_zero(scale.name):
                zeroed_scales[weight.name] = scale.name
    if zeroed_scales:
        weights = weights_text("quantized", list(zeroed_scales))
        message = f"the scales of {weights} are all zero, which leaves nothing of the values"
        yield Failed(message, zeroed_scales.values())
    yield Passed()


@rule("finite-scales", code="non-finite", remedy=_QUANTIZE_AGAIN, when=_has_scales)
def finite_scales(subject: Subject) -> Iterator[Result]:
    """A quantized weight must not decode to NaN or Inf, though every stored number is finite.

    A divisor may be zero, an exponent too large, or an offset in a JSON state not a number.
    """
    values = scan_values(subject)
    decoded = []
    for weight in subject.model.quantization.weights:
        parts = (weight.packed, *weight.companions)
        if not any(values.is_non_finite(part.name) for part in parts):  # else it is reported
            decoded.append(weight.decoded())

    suspects = _prone_to_overflow(decoded, subject)
    faulty = compress(suspects, _are_non_finite(suspects, subject))
    if names := [weight.name for weight in faulty]:
        yield Failed(
            f"the scales of {weights_text('quantized', names)} decode to NaN or Inf", names
        )
    yield Passed()


def _prone_to_overflow(decoded: Sequence[Tensor], subject: Subject) -> list[Tensor]:
    """Return the weights whose scales could make a code overflow. Only the scales are computed."""
    owners, bounds = [], []
    for weight in decoded:
        for scale in _multipliers(weight):
            if scale.dtype not in _TOO_NARROW_TO_OVERFLOW:
                owners.append(weight)
                bounds.append(derive.combined(scale, Operation.MULTIPLY, _ABOVE_ANY_CODE))
    overflowing = compress(owners, _are_non_finite(bounds, subject))
    return list({weight.name: weight for weight in overflowing}.values())


def _multipliers(decoded: Tensor) -> Iterator[Tensor]:
    """Yield what a weight's codes are multiplied by, with each value once."""
    while isinstance(decoded.assembly, Derived) and decoded.assembly.parts:
        recipe, parts = decoded.assembly
        if isinstance(recipe, recipes.Blockwise) and recipe.operation is Operation.MULTIPLY:
            yield _before_spreading(parts[1])
        decoded = parts[0]


def _before_spreading(scale: Tensor) -> Tensor:
    """Return a scale as it was before it was repeated or reordered to match the codes."""
    while isinstance(scale.assembly, Derived):
        recipe, parts = scale.assembly
        if not isinstance(recipe, recipes.Rearranged | recipes.TakenColumns):
            break
        scale = parts[0]
    return scale


def _are_non_finite(tensors: Sequence[Tensor], subject: Subject) -> list[bool]:
    if not tensors:
        return []
    inputs = [Input(tensor, subject.checkpoint.store) for tensor in tensors]
    measurements = [Measurement(finiteness, (item,), Finiteness()) for item in inputs]
    results = scan("checking scales", measurements, subject.session)
    return [isinstance(counts, Finiteness) and counts.nan + counts.inf > 0 for counts in results]
