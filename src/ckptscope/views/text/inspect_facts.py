"""The lines of `inspect` that are particular to a trainer, a quantization or a kind of model."""

from collections.abc import Iterator, Sequence

from ckptscope.model.words import plural, size_text
from ckptscope.semantics.quantization.floats import SchemeUse
from ckptscope.semantics.training import Training
from ckptscope.views.text import common
from ckptscope.views.text.screen import Span


def training_facts(training: Training) -> Iterator[tuple[str, Span]]:
    counters = (("epoch", training.epoch), ("step", training.step))
    progress = [
        training.trainer,
        *(f"{name} {value:,}" for name, value in counters if value is not None),
    ]
    progress.append(training.weights_entry and f"weights in `{training.weights_entry}`")
    parts = [part.replace("ema", "EMA") for part in ("optimizer", "ema") if training.bytes[part]]
    yield "Training", " · ".join(filter(None, progress)) or " and ".join(parts) + " state"
    whole = sum(training.bytes.values())
    shares = [
        f"{part.replace('ema', 'EMA')} {size_text(size)} ({common.percent(size / whole)})"
        for part, size in training.bytes.items()
        if size
    ]
    yield "Bytes", " · ".join(shares)
    if training.remark:
        yield "", training.remark


def quantization_facts(uses: Sequence[SchemeUse]) -> Iterator[tuple[str, Span]]:
    for position, use in enumerate(uses):
        words = [
            use.scheme,
            use.bits and f"{use.bits} bits",
            use.grouping,
            plural(use.tensors, "weight"),
        ]
        yield "" if position else "Quantization", " · ".join(map(str, filter(None, words)))
