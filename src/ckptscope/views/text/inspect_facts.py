"""Formats the labelled lines of `inspect`: the model or adapter, dtypes, training and memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ckptscope.commands.inspect import Overview
from ckptscope.core.formatting import count_text, plural, shape_text, size_text, some_of
from ckptscope.core.manifest import Totals
from ckptscope.model.description import Description
from ckptscope.model.name_lists import condensed_names
from ckptscope.model.nemo_voice import Voice
from ckptscope.model.quantization.records import SchemeUse
from ckptscope.model.training.summary import Training
from ckptscope.views.text.cells import dotted, percent
from ckptscope.views.text.screen import Fact, Facts, Screen, Styled, bold, dim

if TYPE_CHECKING:
    from ckptscope.model.adapters.adapter import AdapterSummary
    from ckptscope.model.memory.estimate import MemoryEstimate

_MOST_MODULES = 8
_MOST_TRIGGERS = 12


def overview_facts(screen: Screen, overview: Overview) -> Facts:
    """Return all the lines of a summary. One with an empty label goes on from the one before."""
    facts: Facts = []
    if overview.model.family:
        facts.append(("Family", overview.model.family))
    if overview.adapter:
        facts += _adapter_facts(screen, overview.adapter)
    else:
        facts += component_facts(overview.model)
        facts += _size_facts(overview.model)
        facts += _expert_facts(overview.model)
    if overview.memory:
        facts += _memory_facts(overview.memory)
    if len(overview.bytes_by_dtype) > 1:
        facts.append(("Dtypes", _shares_text(overview.bytes_by_dtype)))
    facts += _quantization_facts(overview.quantization)
    facts += _element_facts(overview.manifest.totals)
    if overview.training:
        facts += _training_facts(overview.training)
    facts += overview.format_facts
    return facts


def component_facts(model: Description) -> Iterator[Fact]:
    """Yield a pipeline's class and its components, if the model is one."""
    if model.components is None:
        return
    text = ", ".join(model.components)
    if model.absent_components:
        text += f"; no {' and no '.join(model.absent_components)}"
    if model.pipeline_class:
        yield "Pipeline", model.pipeline_class
    yield "Components", text


def _size_facts(model: Description) -> Iterator[Fact]:
    phrases = []
    if model.encoder_layers:
        phrases.append(f"{model.encoder_layers:,} + {model.decoder_layers:,} layers")
    elif model.layers:
        phrases.append(plural(model.layers, "layer"))
    if model.hidden_size:
        phrases.append(f"width {model.hidden_size:,}")
    if model.heads:
        heads = plural(model.heads, "head")
        if model.kv_heads and model.kv_heads != model.heads:
            heads += f" ({model.kv_heads:,} KV)"
        phrases.append(heads)
    if model.vocabulary:
        phrases.append(f"vocabulary {model.vocabulary:,}")
    if model.context_length:
        phrases.append(f"context {model.context_length:,}")
    if phrases:
        yield "Model", dotted(phrases)


def _expert_facts(model: Description) -> Iterator[Fact]:
    if not model.experts:
        return
    phrases = [plural(model.experts, "expert")]
    if model.active_experts:
        phrases.append(f"{model.active_experts:,} for each token")
    if model.active_parameters:
        phrases.append(f"{count_text(model.active_parameters)} active parameters")
    yield "", dotted(phrases)


def _shares_text(sizes: Mapping[str, int]) -> str:
    """Return each name with its bytes and its share of them all."""
    whole = sum(sizes.values()) or 1
    return dotted(
        f"{name} {size_text(size)} ({percent(size / whole)})" for name, size in sizes.items()
    )


def _quantization_facts(uses: Sequence[SchemeUse]) -> Iterator[Fact]:
    label = "Quantization"
    for use in uses:
        bits = f"{use.bits} bits" if use.bits else ""
        yield label, dotted([use.scheme, bits, use.grouping, plural(use.tensors, "weight")])
        label = ""


def _element_facts(totals: Totals) -> Iterator[Fact]:
    """Yield the steps from the count of elements to that of parameters, where they differ."""
    if totals.adjustments:
        yield "Elements", f"{totals.elements:,}"
    for adjustment in totals.adjustments:
        basis = plural(adjustment.tensors, "tensor")
        if adjustment.inferred:
            basis += ", inferred"
        change = f"{adjustment.elements:+,}".replace("-", "−")
        yield "", f"{change} {adjustment.description} ({basis})"


def _training_facts(training: Training) -> Iterator[Fact]:
    sizes = {part.replace("ema", "EMA"): size for part, size in training.bytes.items() if size}
    phrases = [training.trainer]
    if training.epoch is not None:
        phrases.append(f"epoch {training.epoch:,}")
    if training.step is not None:
        phrases.append(f"step {training.step:,}")
    if training.weights_entry:
        phrases.append(f"weights in `{training.weights_entry}`")
    if any(phrases):
        yield "Training", dotted(phrases)
    else:
        states = [part for part in ("optimizer", "EMA") if part in sizes]
        yield "Training", f"{' and '.join(states)} state"
    yield "Bytes", _shares_text(sizes)
    if training.remark:
        yield "", training.remark


def _adapter_facts(screen: Screen, adapter: "AdapterSummary") -> Iterator[Fact]:
    yield "Adapter", dotted(_adapter_phrases(adapter))
    if adapter.base:
        yield "Base", screen.shown("base_model_name_or_path", adapter.base)
    yield from _trigger_facts(screen, adapter)
    if adapter.targets:
        yield "Targets", condensed_names(adapter.targets, _MOST_MODULES)
    for module, ids in adapter.trained_tokens.items():
        yield "Tokens", f"{len(ids):,} trained in {module}: {some_of(list(map(str, ids)), 6)}"
    if adapter.saved_whole:
        yield "Saved whole", condensed_names(adapter.saved_whole, _MOST_MODULES)
    if adapter.training:
        yield "Training", dotted(f"{name} {value}" for name, value in adapter.training.items())
    if adapter.not_applied:
        yield "Not checked", adapter.not_applied


def _trigger_facts(screen: Screen, adapter: "AdapterSummary") -> Iterator[Fact]:
    words = some_of(adapter.trigger_words, _MOST_TRIGGERS)
    if adapter.trigger_source == "stated":
        yield "Triggers", screen.shown("modelspec.trigger_phrase", words)
    elif words:
        words = screen.shown("ss_tag_frequency", words)
        yield "Triggers", f"{words} (in every caption of a folder)"
    elif adapter.frequent_tags:
        yield "Top tags", screen.shown("ss_tag_frequency", ", ".join(adapter.frequent_tags))


def _adapter_phrases(adapter: "AdapterSummary") -> Iterator[str]:
    yield f"{adapter.method} ({adapter.convention})"
    if adapter.ranks:
        yield "rank " + some_of([str(rank) for rank in adapter.ranks], 6)
    if adapter.experts:
        yield f"for each of {some_of([str(count) for count in adapter.experts])} experts"
    if adapter.alpha is not None:
        yield f"alpha {adapter.alpha:g}"
    if adapter.ranks and adapter.scales:
        yield "scale " + some_of([f"{scale:.4g}" for scale in adapter.scales])
    elif adapter.ranks:
        yield "scale unknown: no config, no alpha"
    if adapter.rank_stabilized:
        yield "rank-stabilized"


def _memory_facts(memory: "MemoryEstimate") -> Iterator[Fact]:
    weights = memory.weights_bytes
    cache = memory.cache_bytes
    if cache is None and weights is None:
        yield "Memory", f"no figure, since {memory.unknown}"
    elif cache is None:
        yield "Memory", bold(f"{size_text(weights or 0)} for the weights alone")
        yield "", f"no figure for a cache, since {memory.unknown}"
    elif weights is None:
        yield "Memory", _workload_text(memory)
        yield "", f"{memory.cache_dtype} cache {size_text(cache)}; the weights' size is unknown"
    else:
        parts = f"weights {size_text(weights)} + {memory.cache_dtype} cache {size_text(cache)}"
        yield "Memory", _workload_text(memory)
        yield "", bold(f"{size_text(weights + cache)} = {parts}")

    if memory.fits is not None and memory.memory_bytes is not None:
        yield "", _whether_it_fits(memory.fits, memory.memory_bytes, memory.max_context)
    elif memory.memory_bytes is not None:
        yield "", f"so whether it fits in {size_text(memory.memory_bytes)} is not known"
    longest_named = max(memory.context or 0, memory.max_context or 0)
    if memory.trained_context and longest_named > memory.trained_context:
        remark = f"its trained context length is {memory.trained_context:,}"
        yield "", Styled(remark, "yellow")
    if cache is not None:
        yield "", dim("activations and the runtime's own buffers are left out")


def _workload_text(memory: "MemoryEstimate") -> str:
    phrases: list[str] = [memory.runtime]
    if memory.context:
        phrases.append(plural(memory.context, "token"))
    if memory.batch > 1:
        phrases.append(f"batch {memory.batch:,}")
    return dotted(phrases)


def _whether_it_fits(fits: bool, available: int, max_context: int | None) -> Styled:
    ending = f"in {size_text(available)}"
    if max_context:
        ending += f"; the longest context that fits is {max_context:,}"
    if fits:
        return Styled(f"fits {ending}", "green")
    return Styled(f"does not fit {ending}", "red")


def voice_facts(voice: Voice) -> Iterator[Fact]:
    """Yield the evidence of how a MagpieTTS model chooses its voice."""
    if voice.wrapped_in:
        yield "State dict", f"wrapped in `{voice.wrapped_in}`"
    else:
        yield "State dict", "not wrapped"
    yield from _encoder_facts(voice)
    yield from _baked_embedding_facts(voice)
    for problem in voice.problems:
        yield "Inconsistent", Styled(problem, "yellow")


def _encoder_facts(voice: Voice) -> Iterator[Fact]:
    encoder = voice.encoder
    if encoder is None:
        yield "Context encoder", "none"
        return
    counts = [plural(encoder.tensors, "tensor"), plural(encoder.parameters, "parameter")]
    yield "Context encoder", dotted([*counts, size_text(encoder.bytes)])
    for key in encoder.first_keys:
        yield "", dim(key)


def _baked_embedding_facts(voice: Voice) -> Iterator[Fact]:
    baked = voice.baked
    if baked is None:
        yield "Baked embedding", "none"
        return
    phrases = [shape_text(tuple(baked.shape)), baked.dtype, size_text(baked.bytes)]
    if baked.frames is not None:
        phrases.append(f"T = {baked.frames}")
    if baked.width is not None:
        phrases.append(f"D = {baked.width}")
    yield "Baked embedding", dotted(phrases)

    speakers = str(voice.speakers)
    if voice.speaker_names:
        speakers += f" ({some_of(voice.speaker_names, 10)})"
    yield "Speakers", speakers
    if baked.lengths:
        yield "Lengths", some_of([str(length) for length in baked.lengths], 16)
    else:
        yield "Lengths", "not stored"
