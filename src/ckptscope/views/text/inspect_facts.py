"""The lines of `inspect` that are particular to a trainer, a quantization or a kind of model."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ckptscope.core.formatting import count_text, plural, size_text, some_of
from ckptscope.model.collapsing import collapsed_names
from ckptscope.model.description import Description
from ckptscope.model.quantization.floats import SchemeUse
from ckptscope.model.training.summary import Training
from ckptscope.views.text import common
from ckptscope.views.text.screen import Screen, Span, Styled, bold, dim

if TYPE_CHECKING:
    from ckptscope.model.adapters.adapter import AdapterSummary
    from ckptscope.model.memory.estimate import MemoryEstimate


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
        yield "" if position else "Quantization", _joined(words)


def model_facts(model: Description) -> Iterator[tuple[str, Span]]:
    if model.components is not None:
        absent = (
            f"; no {' and no '.join(model.absent_components)}" if model.absent_components else ""
        )
        yield "Components", ", ".join(model.components) + absent
    shared = f" ({model.kv_heads:,} KV)" if model.kv_heads and model.kv_heads != model.heads else ""
    figures = [
        model.layers and plural(model.layers, "layer"),
        model.hidden_size and f"width {model.hidden_size:,}",
        model.heads and plural(model.heads, "head") + shared,
        model.vocabulary and f"vocabulary {model.vocabulary:,}",
        model.context_length and f"context {model.context_length:,}",
    ]
    if any(figures):
        yield "Model", _joined(figures)
    if model.experts:
        mixture = [
            plural(model.experts, "expert"),
            model.active_experts and f"{model.active_experts:,} for each token",
            model.active_parameters and f"{count_text(model.active_parameters)} active parameters",
        ]
        yield "", _joined(mixture)


def adapter_facts(screen: Screen, adapter: "AdapterSummary") -> Iterator[tuple[str, Span]]:
    scales = some_of([f"{scale:.4g}" for scale in adapter.scales])
    figures = [
        f"{adapter.method} ({adapter.convention})",
        adapter.ranks and f"rank {some_of(list(map(str, adapter.ranks)), 6)}",
        adapter.alpha is not None and f"alpha {adapter.alpha:g}",
        adapter.ranks and (f"scale {scales}" if scales else "scale unknown: no config, no alpha"),
        adapter.rank_stabilized and "rank-stabilized",
    ]
    yield "Adapter", _joined(figures)
    if adapter.base:
        yield "Base", screen.shown("base_model_name_or_path", adapter.base)
    for label, names in (("Targets", adapter.targets), ("Saved whole", adapter.saved_whole)):
        if names:
            yield label, some_of(list(_siblings_joined(collapsed_names(names))), 8)
    if adapter.training:
        yield "Training", " · ".join(f"{name} {value}" for name, value in adapter.training.items())
    if adapter.not_applied:
        yield "Not checked", adapter.not_applied


def _siblings_joined(names: Iterable[str]) -> Iterator[str]:
    """As `attn.{q_proj,v_proj}`, where that stays short."""
    leaves: dict[str, list[str]] = defaultdict(list)
    for parent, dot, leaf in (name.rpartition(".") for name in names):
        leaves[parent + dot].append(leaf)
    for parent, own in leaves.items():
        joined = ",".join(own)
        is_short = len(own) > 1 and len(joined) < 48 and "{" not in joined
        yield from [f"{parent}{{{joined}}}"] if is_short else (parent + leaf for leaf in own)


def memory_facts(memory: "MemoryEstimate") -> Iterator[tuple[str, Span]]:
    weights, cache = memory.weights_bytes, memory.cache_bytes
    load = [
        memory.runtime,
        memory.context and plural(memory.context, "token"),
        memory.batch > 1 and f"batch {memory.batch:,}",
    ]
    yield "Memory", _joined(load)
    if cache is None:
        yield "", f"no figure, since {memory.unknown}"
    elif weights is None:
        yield "", f"{memory.cache_dtype} cache {size_text(cache)}; the weights' size is unknown"
    else:
        parts = f"weights {size_text(weights)} + {memory.cache_dtype} cache {size_text(cache)}"
        yield "", bold(f"{size_text(weights + cache)} = {parts}")
    if memory.fits is not None and memory.memory_bytes is not None:
        answer = f"{'fits' if memory.fits else 'does not fit'} in {size_text(memory.memory_bytes)}"
        if memory.max_context:
            answer += f"; the longest context that does is {memory.max_context:,}"
        yield "", Styled(answer, "green" if memory.fits else "red")
    if memory.trained_context and (memory.context or 0) > memory.trained_context:
        yield "", Styled(f"that passes the trained length of {memory.trained_context:,}", "yellow")
    if cache is not None:
        yield "", dim("activations and the runtime's own buffers are left out")


def _joined(words: Iterable[object]) -> str:
    return " · ".join(map(str, filter(None, words)))
