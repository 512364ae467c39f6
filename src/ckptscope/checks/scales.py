"""Rules on the values of scales and group indexes, which can ruin a weight with sound codes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

from ckptscope.checks.non_finite import scan_finiteness, scan_values
from ckptscope.checks.quantization import weights_text
from ckptscope.checks.subject import Subject, shared
from ckptscope.core import recipes
from ckptscope.core.errors import DamageError, UndecodableError
from ckptscope.core.formatting import plural
from ckptscope.core.recipes import Operation
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.core.tensors import Derived, Tensor
from ckptscope.model import derive
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.weights import Weight
from ckptscope.scan.finiteness import Finiteness
from ckptscope.sources.session import Session
from ckptscope.values.store import Store, with_parts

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
    """A quantized weight must not decode to NaN or Inf, even if every stored number is finite.

    A divisor may be zero, an exponent too large, or an offset in a JSON state not a number.
    """
    values = scan_values(subject)
    decoded = []
    for weight in subject.model.quantization.weights:
        parts = (weight.packed, *weight.companions)
        if not any(values.is_non_finite(part.name) for part in parts):  # else it is reported
            decoded.append(weight.decoded())

    store, session = subject.checkpoint.store, subject.session
    suspects = _prone_to_overflow(decoded, store, session)
    faulty = compress(suspects, _are_non_finite(suspects, store, session))
    if names := [weight.name for weight in faulty]:
        yield Failed(_non_finite_text(names), names)
    yield Passed()


def refuse_non_finite(weights: Sequence[Weight], store: Store, session: Session) -> None:
    """Raise DamageError if any of these dequantized weights decodes to NaN or Inf.

    What a later step makes of sound values, as a merge does, is not the scales' fault.
    """
    decoded = [_as_decoded(weight) for weight in weights]
    faulty = list(compress(weights, _are_non_finite(decoded, store, session)))
    if not faulty:
        return
    first = faulty[0]
    names = [weight.stored.name for weight in faulty]
    message = _non_finite_text(names)
    if first.quantized and (culprit := _non_finite_part(first.quantized, store, session)):
        message = f"{culprit} holds NaN or Inf, so {weights_text('quantized', names)} would too"
    file = first.stored.storages[0].address.file
    raise DamageError(finite_scales.finding(Failed(message, names), file))


def _as_decoded(weight: Weight) -> Tensor:
    if weight.quantized:
        return weight.quantized.decoded()
    return weight.stored  # its own dtype holds the scales, as ggml's blocks do


def _non_finite_part(weight: Quantized, store: Store, session: Session) -> str | None:
    """Return the name of a weight's stored tensor that holds NaN or Inf, if one does."""
    parts = [*weight.scales, *weight.weight_companions]
    if weight.packed.dtype.bits == weight.bits:  # else its bytes are not numbers
        parts.append(weight.packed)
    floats = [part for part in parts if part.dtype.holds_reals]
    faulty = compress(floats, _are_non_finite(floats, store, session))
    return next((part.name for part in faulty), None)


def _non_finite_text(names: list[str]) -> str:
    return f"the scales of {weights_text('quantized', names)} decode to NaN or Inf"


@shared
def _scales_by_index(subject: Subject) -> dict[str, Tensor]:
    """Return one row of scales for each weight with group indexes. Reading it checks those."""
    rows = {}
    for weight in subject.model.quantization.weights:
        for part in with_parts([weight.decoded()]):
            match part.assembly:
                case Derived(recipes.TakenColumns()) if part.elements:
                    rows[weight.name] = derive.narrowed(part, 0, 0, 1)
    return rows


def _has_group_indexes(subject: Subject) -> bool:
    return bool(_scales_by_index(subject))


@rule("group-indexes", code="missing-scale", remedy=_QUANTIZE_AGAIN, when=_has_group_indexes)
def group_indexes(subject: Subject) -> Iterator[Result]:
    """A weight's `g_idx` must refer only to groups that exist, and fill all of them but the last.

    Otherwise its inputs get the scales of other groups.
    """
    rows = _scales_by_index(subject)
    store, session = subject.checkpoint.store, subject.session
    results = scan_finiteness("checking group indexes", rows.values(), store, session)

    sound = 0
    unread = []
    names_by_reason = defaultdict(list)
    for name, result in zip(rows, results, strict=True):
        if isinstance(result, Finiteness):
            sound += 1
        elif isinstance(result, UndecodableError):
            names_by_reason[result.message].append(name)
        else:
            unread.append(name)
    for reason, names in names_by_reason.items():
        yield Failed(f"{weights_text('quantized', names)} can't be decoded: {reason}", names)
    if unread:
        weights = weights_text("quantized", unread)
        yield Skipped(f"the group indexes of {weights}, which can't be read", unread)
    if sound:
        yield Passed(f"the group indexes of {plural(sound, 'quantized weight')}")


def _prone_to_overflow(decoded: Sequence[Tensor], store: Store, session: Session) -> list[Tensor]:
    """Return the weights whose scales could make a code overflow. Only the scales are computed."""
    owners, bounds = [], []
    for weight in decoded:
        for scale in _multipliers(weight):
            if scale.dtype not in _TOO_NARROW_TO_OVERFLOW:
                owners.append(weight)
                bounds.append(derive.combined(scale, Operation.MULTIPLY, _ABOVE_ANY_CODE))
    overflowing = compress(owners, _are_non_finite(bounds, store, session))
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


def _are_non_finite(tensors: Sequence[Tensor], store: Store, session: Session) -> list[bool]:
    if not tensors:
        return []
    results = scan_finiteness("checking scales", tensors, store, session)
    return [isinstance(counts, Finiteness) and counts.nan + counts.inf > 0 for counts in results]
