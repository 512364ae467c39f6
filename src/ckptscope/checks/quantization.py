"""Quantized weights: whether each has what decoding needs. The headers tell."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from ckptscope.core.findings import Finding, Outcome, finding
from ckptscope.core.formatting import plural, some_of
from ckptscope.model.quantization.records import Quantized
from ckptscope.model.quantization.weight import MissingScaleError


def check_quantization(
    label: str, weights: Sequence[Quantized], unknown: str | None = None
) -> Outcome:
    """Check each weight's parts. `unknown` is a stated method or option that we don't know."""
    names_by_fault: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for weight in weights:
        if fault := weight.fault():
            code = "missing-scale" if isinstance(fault, MissingScaleError) else "not-checked"
            names_by_fault[code, weight.label, fault.message].append(weight.name)
    findings = []
    for (code, scheme, reason), names in names_by_fault.items():
        which = f"{plural(len(names), f'{scheme} weight')} ({some_of(names)})"
        what = f"{which} can't be decoded" if code == "missing-scale" else f"the values of {which}"
        findings.append(finding(code, f"{label}: {what}: {reason}", tensors=names))
    if unknown and not weights:
        message = f"{label}: its quantization, since ckptscope can't decode {unknown}"
        findings.append(finding("not-checked", message))
    sound = len(weights) - sum(map(len, names_by_fault.values()))
    return Outcome(
        [f"the scales and shapes of {plural(sound, 'quantized weight')}"] if sound else [], findings
    )


def zero_scale_findings(
    label: str, weights: Sequence[Quantized], blank: Collection[str]
) -> Iterator[Finding]:
    """`blank` names the tensors that hold nothing but zeros."""
    zeroed = {
        weight.name: scale.name
        for weight in weights
        for scale in weight.scales
        if scale.name in blank
    }
    if zeroed:
        which = f"{plural(len(zeroed), 'quantized weight')} ({some_of(zeroed)})"
        message = f"{label}: the scales of {which} are all zero, which leaves nothing of the values"
        yield finding(
            "all-zero", message, "download it again, or quantize it again", zeroed.values()
        )
