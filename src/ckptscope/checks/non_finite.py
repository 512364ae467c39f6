"""The rule on NaN and Inf, and the one scan of the values that it shares with those on zeros."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckptscope.checks.checksums import crc_log
from ckptscope.checks.subject import Subject, shared
from ckptscope.core.dtypes import Kind
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import plural, size_text, some_of
from ckptscope.core.rules import Failed, Passed, Result, rule, run_rules
from ckptscope.core.tensors import Role, Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.runs import optimizer_state_names
from ckptscope.model.model import Model
from ckptscope.model.name_lists import are_worth_condensing, condensed_names
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.roles import is_buffer
from ckptscope.model.selection import with_aliases
from ckptscope.scan.finiteness import Finiteness, finiteness
from ckptscope.scan.passes import Input, Measurement, Unreadable, scan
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
_LONGEST_SEARCHED = 200  # characters at the end of a name
_FLOAT16_LIMIT = (
    "a value above 65,504 becomes Inf in float16: if it was cast, use a wider dtype for it"
)


@dataclass(frozen=True)
class ValueScan:
    """What one pass over a checkpoint's floats found, by each tensor's name.

    Attributes:
        tensors: All that the file holds, with ties marked.
        results: For each floating tensor, its counts, or the error that kept it from being read.
        read: The tensors that were read.
        counts: Their counts.
    """

    tensors: Sequence[Tensor]
    results: Mapping[str, object]
    read: Sequence[Tensor]
    counts: Mapping[str, Finiteness]

    @property
    def extent(self) -> str:
        """What was read, in words."""
        size = size_text(sum(tensor.bytes for tensor in self.read))
        return f"{plural(len(self.read), 'floating tensor')} ({size})"

    def is_all_zero(self, name: str) -> bool:
        """Return whether a tensor was read, and holds nothing but zeros."""
        return self.counts.get(name) == Finiteness()

    def is_non_finite(self, name: str) -> bool:
        """Return whether a tensor was read, and holds a NaN or an Inf."""
        counts = self.counts.get(name)
        return counts is not None and counts.nan + counts.inf > 0


def scan_finiteness(
    label: str, tensors: Iterable[Tensor], store: Store, session: Session, in_order: bool = True
) -> list[Finiteness | Unreadable]:
    """Return each tensor's counts of NaN and Inf, or the error that kept it from being read."""
    inputs = (Input(tensor, store, in_order) for tensor in tensors)
    return scan(label, [Measurement(finiteness, (item,), Finiteness()) for item in inputs], session)


@shared
def scan_values(subject: Subject) -> ValueScan:
    """Read every floating tensor once. The CRCs of the bytes are noted on the way."""
    tensors = with_aliases(subject.contents.tensors)
    floats = list(_floating_tensors(tensors, subject.model.quantization.weights))
    store = crc_log(subject).watching(subject.checkpoint.store)
    found = scan_finiteness("checking values", floats, store, subject.session, in_order=False)

    results = {tensor.name: result for tensor, result in zip(floats, found, strict=True)}
    counts = {name: result for name, result in results.items() if isinstance(result, Finiteness)}
    read = [tensor for tensor in floats if tensor.name in counts]
    return ValueScan(tensors, results, read, counts)


def _floating_tensors(
    tensors: Sequence[Tensor], quantized: Sequence[Quantized]
) -> Iterator[Tensor]:
    """Yield each tensor that could hold a NaN, and a tied one only once."""
    # Bytes may stand for a scale.
    scales = {scale.name: scale for weight in quantized for scale in weight.scales}
    # bitsandbytes can keep its codes in a tensor of any dtype.
    codes = {weight.packed.name for weight in quantized if _packs_several(weight)}
    for whole in tensors:
        if whole.alias_of is not None or whole.name in codes:
            continue
        for stored in whole.unwrapped():
            tensor = scales.get(stored.name, stored)
            if tensor.elements and (tensor.dtype.holds_reals or tensor.dtype.kind is Kind.OPAQUE):
                yield tensor


def _packs_several(weight: Quantized) -> bool:
    return 0 < (weight.bits or 0) < weight.packed.dtype.bits


@rule("finite-values", code="non-finite", when=lambda subject: scan_values(subject).read)
def finite_values(subject: Subject) -> Iterator[Result]:
    """No tensor may hold NaN or Inf, except a training log, or Inf in a mask, bound or score."""
    values = scan_values(subject)
    faulty, by_design = [], []
    for tensor in values.read:
        if not values.is_non_finite(tensor.name):
            continue
        if _is_by_design(tensor, values.counts[tensor.name], subject.model):
            by_design.append(tensor.name)
        else:
            faulty.append(tensor)

    if faulty:
        better_names = optimizer_state_names(subject.checkpoint, subject.session)
        yield from _failures(faulty, values, better_names)
    yield Passed("NaN, Inf", within=values.extent)
    if by_design:
        yield Passed(f"non-finite values that are there by design: {some_of(by_design)}")


def non_finite_findings(checkpoint: Checkpoint, session: Session) -> list[Finding]:
    """Return a finding for each tensor that holds NaN or Inf, as `check` would."""
    subject = Subject(checkpoint, session)
    return run_rules([finite_values], subject, subject.path).findings


def _failures(
    faulty: Sequence[Tensor], values: ValueScan, better_names: Mapping[str, str]
) -> Iterator[Failed]:
    """Yield a failure for each tensor. Several have one summary, and so one remedy."""
    names = [better_names.get(tensor.name, tensor.name) for tensor in faulty]
    counts = [values.counts[tensor.name] for tensor in faulty]
    summary = ""
    if are_worth_condensing(names):
        clearest_first = sorted(names, key=set(better_names.values()).__contains__, reverse=True)
        summary = _summary(clearest_first, counts, values)
    # Divergence soon brings NaN too.
    may_be_cast = all(tensor.dtype == "float16" for tensor in faulty)
    remedy = ""
    if may_be_cast and not any(own.nan for own in counts):
        remedy = _FLOAT16_LIMIT
    for tensor, name, own in zip(faulty, names, counts, strict=True):
        extent = plural(tensor.elements, "value")
        message = f"{name} has {own.nan:,} NaN and {own.inf:,} Inf among {extent}"
        yield Failed(message, [tensor.name], remedy=remedy, summary=summary)


def _summary(names: Sequence[str], counts: Sequence[Finiteness], values: ValueScan) -> str:
    floats = len(values.results)
    if len(names) == floats:
        return f"{_counts_text(counts)} in all {floats:,} tensors"
    extent = f"{len(names):,} of {floats:,} tensors"
    return f"{_counts_text(counts)} in {extent}: {condensed_names(names, 2)}"


def _counts_text(counts: Sequence[Finiteness]) -> str:
    totals = {"NaN": sum(own.nan for own in counts), "Inf": sum(own.inf for own in counts)}
    return " and ".join(f"{total:,} {kind}" for kind, total in totals.items() if total)


def _is_by_design(tensor: Tensor, counts: Finiteness, model: Model) -> bool:
    if tensor.role is Role.PLUMBING or _is_log(tensor.name, model):
        return True
    if counts.nan:
        return False
    if tensor.role is Role.CONSTANT or model.convention.may_hold_infinity(tensor):
        return True
    return _is_mask(tensor) or _is_bound(tensor)


def _is_log(name: str, model: Model) -> bool:
    if not _LOG.search(name):
        return False
    is_outside_model = not name.startswith(model.prefix)
    return is_outside_model or "." not in name or name.startswith("message_hub.")


def _is_mask(tensor: Tensor) -> bool:
    if _MASK.search(tensor.name[-_LONGEST_SEARCHED:]):
        return True
    is_square = len(tensor.shape) > 1 and tensor.shape[-1] == tensor.shape[-2]
    return is_square and is_buffer(tensor)


def _is_bound(tensor: Tensor) -> bool:
    name = tensor.name[-_LONGEST_SEARCHED:]
    if _SPACE_BOUND.search(name):
        return True
    is_parameter = name.endswith((".weight", ".bias"))
    return tensor.elements == 1 and not is_parameter and bool(_BOUND.search(name))
