"""NaN, Inf and weights that are all zero."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ckptscope.checks.outcome import Outcome
from ckptscope.checks.zeros import zero_findings
from ckptscope.model.dtypes import DTYPES, Kind
from ckptscope.model.findings import Finding, finding
from ckptscope.model.tensors import Role, Tensor
from ckptscope.model.words import plural, size_text, some_of
from ckptscope.scan.sweep import Sweep
from ckptscope.semantics.quantization.schemes import packed_weights
from ckptscope.semantics.roles import is_buffer
from ckptscope.sources.session import Session
from ckptscope.values.blocks import Dequantized
from ckptscope.values.lazy import Values
from ckptscope.values.numbers import Bits, to_numbers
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
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F800000}


class Scan(NamedTuple):
    nan: int = 0
    inf: int = 0
    nonzero: bool = False

    def merged(self, other: "Scan") -> "Scan":
        return Scan(self.nan + other.nan, self.inf + other.inf, self.nonzero or other.nonzero)


def check_numbers(
    label: str, whole: Sequence[Tensor], trainers: Mapping[str, str], store: Store, session: Session
) -> Outcome:
    schemes = list(packed_weights(whole, {}, lambda tensor: None))
    exponents = {
        name for scheme in schemes if scheme.scheme == "MXFP4" for name in scheme.companions
    }
    tensors = list(_scannable([_as_exponents(t) if t.name in exponents else t for t in whole]))
    sweep = Sweep(store, session)
    scans: dict[str, Scan] = {}
    for tensor, found in sweep.run("checking values", tensors, _scan):
        scans[tensor.name] = found.merged(scans.get(tensor.name, Scan()))
    read = [
        tensor for tensor in tensors if tensor.name in scans and tensor.name not in sweep.failures
    ]

    suspects = [tensor for tensor in read if scans[tensor.name].nan or scans[tensor.name].inf]
    faulty = [tensor for tensor in suspects if not _is_by_design(tensor, scans[tensor.name])]
    weights = [tensor for tensor in read if trainers.get(tensor.name) != "optimizer"]
    blank = [tensor for tensor in weights if scans[tensor.name] == Scan()]
    packed = {scheme.name for scheme in schemes}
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
    return Outcome(checked, findings + sweep.findings(label))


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


def _scan(tensor: Tensor, values: Values, piece: range) -> Scan:
    if isinstance(values, Dequantized):
        scales = values.scales(piece)
        if np.isfinite(scales).all():
            return Scan(nonzero=bool(scales.any()))
    scan = Scan()
    for start in range(piece.start, piece.stop, values.step):
        scan = scan.merged(
            _scan_bits(values.read(start, min(start + values.step, piece.stop)), values)
        )
    return scan


def _scan_bits(bits: Bits, values: Values) -> Scan:
    if infinity := _INFINITY_BITS.get(values.dtype):
        # As integers, the largest signed pattern is the largest positive number, and the largest
        # unsigned one is the most negative: two quick passes that allocate nothing.
        sign = 1 << 8 * bits.itemsize - 1
        positive = int(bits.view(f"i{bits.itemsize}").max())
        negative = int(bits.view(f"u{bits.itemsize}").max()) - sign
        if max(positive, negative) < infinity:
            return Scan(nonzero=max(positive, negative) > 0)
    numbers = to_numbers(bits, values.dtype)
    nan = int(np.count_nonzero(np.isnan(numbers)))
    return Scan(nan, int(np.count_nonzero(~np.isfinite(numbers))) - nan, bool(numbers.any()))


def _is_by_design(tensor: Tensor, scan: Scan) -> bool:
    name = tensor.name[-200:]
    if tensor.role is Role.PLUMBING or _LOGGED.search(tensor.name):
        return True
    is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
    is_mask = bool(_MASK.search(name)) or (is_buffer(tensor) and (is_square or bool(tensor.graph)))
    is_bound = tensor.elements == 1 and bool(tensor.graph or _BOUND.search(name))
    return not scan.nan and (tensor.role is Role.CONSTANT or is_mask or is_bound)


def _non_finite(label: str, tensors: list[Tensor], scans: dict[str, Scan]) -> Iterator[Finding]:
    for tensor in tensors:
        nan, inf, _ = scans[tensor.name]
        values = plural(tensor.elements, "value")
        message = f"{label}: {tensor.name} has {nan:,} NaN and {inf:,} Inf among {values}"
        yield finding("non-finite", message, tensors=[tensor.name])
