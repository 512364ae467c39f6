"""Quantized weights that decode to NaN or Inf, though every number that is stored is finite.

A divisor may be zero, an exponent too large, or an offset in a JSON state not a number.
"""

from collections.abc import Container, Iterator, Sequence

from ckptscope.core import recipes
from ckptscope.core.findings import Finding, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.records import Quantized
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

_ABOVE_ANY_CODE = float(1 << 16)
_TOO_NARROW_TO_OVERFLOW = ("float16", "float8_e4m3fn")


def decoded_scale_findings(
    label: str,
    weights: Sequence[Quantized],
    reported: Container[str],
    store: Store,
    session: Session,
) -> Iterator[Finding]:
    """Yield a finding for such weights. `reported` names tensors that have one already.

    Only the scales are computed. A weight is decoded if they could make a code overflow.
    """
    decoded = [
        weight.decoded()
        for weight in weights
        if not any(part.name in reported for part in (weight.packed, *weight.companions))
    ]
    bounds = [
        (weight, derive.combined(scale, Operation.MULTIPLY, _ABOVE_ANY_CODE))
        for weight in decoded
        for scale in _multipliers(weight)
        if scale.dtype not in _TOO_NARROW_TO_OVERFLOW
    ]
    overflows = _are_non_finite([bound for _, bound in bounds], store, session)
    suspects = {
        weight.name: weight for (weight, _), found in zip(bounds, overflows, strict=True) if found
    }
    confirmed = _are_non_finite(list(suspects.values()), store, session)
    names = [name for name, found in zip(suspects, confirmed, strict=True) if found]
    if names:
        which = f"{plural(len(names), 'quantized weight')} ({some_of(names)})"
        message = f"{label}: the scales of {which} decode to NaN or Inf"
        yield finding("non-finite", message, "download it again, or quantize it again", names)


def _multipliers(decoded: Tensor) -> Iterator[Tensor]:
    """Yield what a weight's codes are multiplied by, with each value once."""
    while isinstance(decoded.assembly, Derived) and decoded.assembly.parts:
        recipe, parts = decoded.assembly
        if isinstance(recipe, recipes.Blockwise) and recipe.operation is Operation.MULTIPLY:
            yield _before_spreading(parts[1])
        decoded = parts[0]


def _before_spreading(scale: Tensor) -> Tensor:
    while isinstance(scale.assembly, Derived):
        recipe, parts = scale.assembly
        if not isinstance(recipe, recipes.Rearranged | recipes.TakenColumns):
            break
        scale = parts[0]
    return scale


def _are_non_finite(tensors: Sequence[Tensor], store: Store, session: Session) -> list[bool]:
    if not tensors:
        return []
    measurements = [Measurement(finiteness, (Input(t, store),), Finiteness()) for t in tensors]
    results = scan("checking scales", measurements, session)
    return [isinstance(found, Finiteness) and bool(found.nan or found.inf) for found in results]
