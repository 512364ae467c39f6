"""The rule on whether each quantized weight has what decoding needs, from the headers alone."""

from collections import defaultdict
from collections.abc import Iterator

from ckptscope.checks.loading.quantization.rules import misdescribed_weights
from ckptscope.checks.subject import Subject
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.rules import Failed, Passed, Result, Skipped, rule
from ckptscope.model.quantization.decoding import MissingScaleError


def _is_quantized(subject: Subject) -> bool:
    quantization = subject.model.quantization
    return bool(quantization.weights or quantization.unknown)


@rule("quantized-parts", code="missing-scale", when=_is_quantized)
def quantized_parts(subject: Subject) -> Iterator[Result]:
    """A quantized weight must have its codes and scales, in shapes that fit each other."""
    quantization = subject.model.quantization
    if not quantization.weights:
        yield Skipped(f"its quantization, since ckptscope can't decode {quantization.unknown}")
        return

    sound = 0
    # The names, by scheme and reason.
    broken: dict[tuple[str, str], list[str]] = defaultdict(list)
    undecodable: dict[tuple[str, str], list[str]] = defaultdict(list)
    misdescribed = misdescribed_weights(subject)  # whose scales fit, though not the config
    for weight in quantization.weights:
        if weight.name in misdescribed:
            continue
        fault = weight.fault()
        if fault is None:
            sound += 1
        elif isinstance(fault, MissingScaleError):
            broken[weight.label, fault.message].append(weight.name)
        else:
            undecodable[weight.label, fault.message].append(weight.name)

    for (scheme, reason), names in broken.items():
        yield Failed(f"{weights_text(scheme, names)} can't be decoded: {reason}", names)
    for (scheme, reason), names in undecodable.items():
        yield Skipped(f"the values of {weights_text(scheme, names)}: {reason}", names)
    if sound:
        yield Passed(f"the scales and shapes of {plural(sound, 'quantized weight')}")
    yield Passed()


def weights_text(kind: str, names: list[str]) -> str:
    """Return some weights in words, such as `2 GPTQ weights (a, b)`."""
    return f"{plural(len(names), f'{kind} weight')} ({some_of(names)})"
