"""NaN, Inf and weights that are all zero."""

import re
from collections.abc import Iterator, Sequence

from ckptscope.checks.outcome import Outcome
from ckptscope.checks.unread import unread_findings
from ckptscope.checks.zeros import zero_findings
from ckptscope.model.dtypes import DTYPES, Kind
from ckptscope.model.findings import Finding, finding
from ckptscope.model.manifest import RecountKind
from ckptscope.model.tensors import Role, Tensor
from ckptscope.model.words import plural, size_text, some_of
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.semantics.annotation import Annotations
from ckptscope.semantics.roles import is_buffer
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

# Masks, and quantization observers that have seen nothing yet.
_MASK = re.compile(
    r"(mask(s|ed)?|tril|triu)(_?\d+|_(bias|buffer|cached?|fill|matrix|tensor|value)\w*)?$"
    r"|(min|max)_vals?$"
)
# For scalars: a trainer's best score so far, and a clipping bound that is open.
_BOUND = re.compile(
    r"best|kth_value|(min|max|lowest|highest)\w*(loss|score|metric|error)|[._](min|max)$", re.I
)
_LOGGED = re.compile(r"^message_hub\.|history$")  # a loss scaler makes gradient norms overflow


def check_numbers(
    label: str, whole: Sequence[Tensor], annotations: Annotations, store: Store, session: Session
) -> Outcome:
    exponents = {
        name
        for weight in annotations.quantized
        if weight.scheme == "MXFP4"
        for name in weight.companions
    }
    tensors = list(_scannable([_as_exponents(t) if t.name in exponents else t for t in whole]))
    measurements = [
        Measurement(finiteness, (Input(tensor, store, in_order=False),), Finiteness())
        for tensor in tensors
    ]
    found = scan("checking values", measurements, session)
    results = {tensor.name: result for tensor, result in zip(tensors, found, strict=True)}
    scans = {name: result for name, result in results.items() if isinstance(result, Finiteness)}
    read = [tensor for tensor in tensors if tensor.name in scans]
    suspects = [tensor for tensor in read if scans[tensor.name].nan or scans[tensor.name].inf]
    faulty = [tensor for tensor in suspects if not _is_by_design(tensor, scans[tensor.name])]
    weights = [
        t for t in read if annotations.trainer_state.get(t.name) is not RecountKind.OPTIMIZER
    ]
    blank = [tensor for tensor in weights if scans[tensor.name] == Finiteness()]
    packed = {weight.name for weight in annotations.quantized}
    packed |= {tensor.name for tensor in whole if tensor.graph and tensor.dtype.bits <= 8}
    weights += [t for t in whole if t.name in packed and t.complete and t.name not in scans]
    checked = []
    if read:
        size = size_text(sum(tensor.bytes for tensor in read))
        checked.append(
            f"NaN, Inf and zeroed weights in {plural(len(read), 'floating tensor')} ({size})"
        )
    if len(suspects) > len(faulty):
        names = dict.fromkeys(
            tensor.name for tensor in suspects if _is_by_design(tensor, scans[tensor.name])
        )
        checked.append(f"non-finite values that are there by design: {some_of(names)}")
    findings = [*_non_finite(label, faulty, scans), *zero_findings(label, blank, weights, store)]
    return Outcome(checked, findings + unread_findings(label, results))


def _as_exponents(scales: Tensor) -> Tensor:
    """MXFP4's scales are stored as bytes, and 255 among them is NaN."""
    return (
        scales._replace(dtype=DTYPES["float8_e8m0fnu"], role=Role.QUANTIZATION)
        if scales.dtype == "uint8"
        else scales
    )


def _scannable(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """Integers are always finite, and a tied tensor is read once."""
    for whole in tensors:
        for tensor in whole.unwrapped() if whole.alias_of is None else ():
            if tensor.elements and (tensor.dtype.holds_reals or tensor.dtype.kind is Kind.OPAQUE):
                yield tensor


def _is_by_design(tensor: Tensor, found: Finiteness) -> bool:
    name = tensor.name[-200:]
    if tensor.role is Role.PLUMBING or _LOGGED.search(tensor.name):
        return True
    is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
    is_mask = bool(_MASK.search(name)) or (is_buffer(tensor) and (is_square or bool(tensor.graph)))
    is_bound = tensor.elements == 1 and bool(tensor.graph or _BOUND.search(name))
    return not found.nan and (tensor.role is Role.CONSTANT or is_mask or is_bound)


def _non_finite(
    label: str, tensors: list[Tensor], scans: dict[str, Finiteness]
) -> Iterator[Finding]:
    for tensor in tensors:
        nan, inf, _ = scans[tensor.name]
        values = plural(tensor.elements, "value")
        message = f"{label}: {tensor.name} has {nan:,} NaN and {inf:,} Inf among {values}"
        yield finding("non-finite", message, tensors=[tensor.name])
