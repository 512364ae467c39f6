"""NaN, Inf and weights that are all zero."""

import re
from collections.abc import Container, Iterator, Sequence

from ckptscope.checks.decoded_scales import decoded_scale_findings
from ckptscope.checks.quantization import zero_scale_findings
from ckptscope.checks.unread import unread_findings
from ckptscope.checks.zeros import zero_findings
from ckptscope.core.dtypes import Kind
from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.manifest import RecountKind
from ckptscope.core.tensors import Role, Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.runs import optimizer_state_names
from ckptscope.model.model import Model
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.roles import is_buffer
from ckptscope.model.selection import with_aliases
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, scan
from ckptscope.sources.session import Session
from ckptscope.values.store import Store

# Masks, and quantization observers that have seen nothing yet.
_MASK = re.compile(
    r"(mask(s|ed)?|tril|triu)(_?\d+|_(bias|buffer|cached?|fill|matrix|tensor|value)\w*)?$"
    r"|(min|max)_vals?$"
)
# For scalars: a trainer's score, which may start at Inf, and a clipping bound that is open.
_BOUND = re.compile(r"best|kth_value|loss|score|metric|error|perplexity|[._](min|max)$", re.I)
_SPACE_BOUND = re.compile(r"space(s\.[^.]+|\.spaces\.[^.]+)?\.(low|high)$")  # of a gym environment
_LOG = re.compile(r"^message_hub\.|history$")  # a loss scaler makes gradient norms overflow
_FLOAT16_LIMIT = (
    "a value above 65,504 becomes Inf in float16: if it was cast, keep this tensor wider"
)


def check_numbers(checkpoint: Checkpoint, store: Store, session: Session) -> Outcome:
    label, model = checkpoint.manifest.path, checkpoint.model
    whole = with_aliases(checkpoint.contents.tensors)
    quantized = model.quantization.weights
    tensors = list(_scannable(whole, quantized))
    measurements = [
        Measurement(finiteness, (Input(t, store, in_order=False),), Finiteness()) for t in tensors
    ]
    found = scan("checking values", measurements, session)
    results = {tensor.name: result for tensor, result in zip(tensors, found, strict=True)}
    scans = {name: result for name, result in results.items() if isinstance(result, Finiteness)}
    read = [tensor for tensor in tensors if tensor.name in scans]
    suspects = [tensor for tensor in read if scans[tensor.name].nan or scans[tensor.name].inf]
    by_design = dict.fromkeys(t.name for t in suspects if _is_by_design(t, scans[t.name], model))
    flawed = {tensor.name for tensor in suspects}
    blank = {name for name, result in scans.items() if result == Finiteness()}

    names = optimizer_state_names(checkpoint, session) if suspects else {}
    checked = []
    if read:
        size = size_text(sum(tensor.bytes for tensor in read))
        checked.append(
            f"NaN, Inf and zeroed weights in {plural(len(read), 'floating tensor')} ({size})"
        )
    if by_design:
        checked.append(f"non-finite values that are there by design: {some_of(by_design)}")
    findings = [
        *(
            _non_finite(label, names.get(t.name, t.name), t, scans[t.name])
            for t in suspects
            if t.name not in by_design
        ),
        *zero_findings(label, _weights_among(whole, scans, model), blank, checkpoint),
        *zero_scale_findings(label, quantized, blank),
        *decoded_scale_findings(label, quantized, flawed, checkpoint.store, session),
        *unread_findings(label, results),
    ]
    return Outcome(checked, findings)


def _scannable(tensors: Sequence[Tensor], quantized: Sequence[Quantized]) -> Iterator[Tensor]:
    """Integers are always finite, a tied tensor is read once, and bytes may stand for a scale."""
    scales = {scale.name: scale for weight in quantized for scale in weight.scales}
    # bitsandbytes can keep its codes in a tensor of any dtype.
    codes = {w.packed.name for w in quantized if w.bits and w.bits < w.packed.dtype.bits}
    for whole in tensors:
        for stored in (
            whole.unwrapped() if whole.alias_of is None and whole.name not in codes else ()
        ):
            tensor = scales.get(stored.name, stored)
            if tensor.elements and (tensor.dtype.holds_reals or tensor.dtype.kind is Kind.OPAQUE):
                yield tensor


def _weights_among(whole: Sequence[Tensor], read: Container[str], model: Model) -> list[Tensor]:
    """The tensors in which zeros may mean a loss: floats that were read, and packed integers."""
    quantization = model.quantization
    packed = {weight.packed.name for weight in quantization.weights}
    return [
        tensor._replace(role=Role.QUANTIZATION) if tensor.name in quantization.state else tensor
        for outer in whole
        for tensor in outer.unwrapped()
        if model.trainer_state.get(tensor.name) is not RecountKind.OPTIMIZER
        and (
            tensor.name in read
            or (
                tensor.complete
                and (tensor.name in packed or (tensor.graph and tensor.dtype.bits <= 8))
            )
        )
    ]


def _is_by_design(tensor: Tensor, found: Finiteness, model: Model) -> bool:
    name, entry = tensor.name[-200:], model.weights_entry
    is_outside_model = entry is not None and not tensor.name.startswith(entry + ".")
    is_log = _LOG.search(tensor.name) and (
        is_outside_model or tensor.name.partition(".")[0] in ("message_hub", tensor.name)
    )
    if tensor.role is Role.PLUMBING or is_log:
        return True
    is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
    is_mask = bool(_MASK.search(name)) or (is_buffer(tensor) and is_square)
    is_parameter = name.endswith((".weight", ".bias"))
    is_bound = tensor.elements == 1 and bool(_BOUND.search(name)) and not is_parameter
    return not found.nan and (
        tensor.role is Role.CONSTANT
        or is_mask
        or is_bound
        or model.convention.may_hold_infinity(tensor)
        or bool(_SPACE_BOUND.search(name))
    )


def _non_finite(label: str, name: str, tensor: Tensor, found: Finiteness) -> Finding:
    values = plural(tensor.elements, "value")
    message = f"{label}: {name} has {found.nan:,} NaN and {found.inf:,} Inf among {values}"
    overflowed = tensor.dtype == "float16" and not found.nan  # divergence soon brings NaN too
    return finding("non-finite", message, _FLOAT16_LIMIT if overflowed else "", [tensor.name])
