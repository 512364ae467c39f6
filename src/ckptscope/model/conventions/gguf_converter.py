"""The changes that llama.cpp's converter makes to a Hugging Face model's tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from ckptscope.core.shapes import Rearrangement, Shape, Window
from ckptscope.core.steps import Step, StepKind, reshape_step, transpose_step
from ckptscope.model.settings.gguf import ARCHITECTURE


@dataclass(frozen=True)
class _Context:
    """What a rule may go by."""

    shape: Shape  # in Hugging Face
    converted_shape: Shape
    settings: Mapping[str, Any]  # the architecture's metadata, without its prefix


# Gives the step that the converter takes, or None where the shapes or settings don't allow for it.
ConverterRule = Callable[[_Context], Step | None]


def interleaving(shape: Shape, heads: object) -> Step | None:
    """Return the permutation of Q's or K's rows, or None if that many heads don't fit the shape.

    Within each head of d rows, new row 2i is old row i, and new row 2i + 1 is old row i + d/2.
    """
    if not shape or type(heads) is not int or heads < 1 or shape[0] % (2 * heads):
        return None
    half = shape[0] // heads // 2
    width = prod(shape[1:])
    window = Window((heads, half, 2, width), (2 * half * width, width, half * width, 1))
    return Step(StepKind.PERMUTE_QK, rearrangement=Rearrangement(shape, (window,)))


def _interleave(*head_counts: str) -> ConverterRule:
    """Return a rule that interleaves rows, by the first of these settings that is stated."""

    def rule(context: _Context) -> Step | None:
        for key in head_counts:
            if heads := context.settings.get(key):
                return interleaving(context.shape, heads)
        return None

    return rule


def _group_qkv(context: _Context) -> Step | None:
    """Reorder rows from each head's Q, K and V in turn, to all of Q, then K, then V."""
    shape, heads = context.shape, context.settings.get("attention.head_count")
    if not shape or type(heads) is not int or heads < 1 or shape[0] % (3 * heads):
        return None
    part = prod(shape) // (3 * heads)
    window = Window((3, heads, part), (part, 3 * part, 1))
    return Step(StepKind.GROUP_QKV, rearrangement=Rearrangement(shape, (window,)))


def _add_one(context: _Context) -> Step:
    return Step(StepKind.ADD_ONE)


def _negative_exp(context: _Context) -> Step:
    return Step(StepKind.NEGATIVE_EXP)


def _transpose(context: _Context) -> Step | None:
    if len(context.shape) != 2:
        return None
    return transpose_step(context.shape)


def _squeeze(context: _Context) -> Step | None:
    squeezed = tuple(size for size in context.shape if size != 1)
    if squeezed == context.shape or squeezed != context.converted_shape:
        return None
    return reshape_step(StepKind.SQUEEZE, squeezed)


def _reshape(context: _Context) -> Step | None:
    old, new = context.shape, context.converted_shape
    if old == new or prod(old) != prod(new):
        return None
    return reshape_step(StepKind.RESHAPE, new)


def _trim_rows(context: _Context) -> Step | None:
    old, new = context.shape, context.converted_shape
    if old[1:] == new[1:] and new < old:
        return reshape_step(StepKind.TRIM_ROWS, new)
    return None


_ROTARY = {
    r".*attn_q\.(weight|bias)": _interleave("attention.head_count"),
    r".*attn_k\.(weight|bias)": _interleave("attention.head_count_kv", "attention.head_count"),
}
_OFFSET_NORMS = {r".*norm\.weight": _add_one}
_MAMBA = {r".*ssm_a": _negative_exp, r".*ssm_conv1d\.weight": _squeeze}
_UNCHANGED = (
    "command-r", "olmo2", "olmoe", "phi2", "phi3", "qwen2", "qwen2moe", "qwen3", "qwen3moe",
    "starcoder2", "t5",
)  # fmt: skip

# By architecture, the change to each tensor whose GGUF name matches.
RULES: dict[str, Mapping[str, ConverterRule]] = {
    **dict.fromkeys(("llama", "arcee", "granite", "olmo", "smollm3"), _ROTARY),
    **dict.fromkeys(("gemma", "gemma2", "nemotron"), _OFFSET_NORMS),
    **dict.fromkeys(("mamba", "jamba"), _MAMBA),
    **{architecture: {} for architecture in _UNCHANGED},
    "bloom": {r".*attn_qkv\.(weight|bias)": _group_qkv},
    "gemma3": {**_OFFSET_NORMS, r"token_embd\.weight": _trim_rows},
    "gpt2": {r".*(attn_qkv|attn_output|ffn_up|ffn_down)\.weight": _transpose},
    "lfm2": {r".*shortconv\.conv\.weight": _squeeze},
    "mamba2": {**_MAMBA, r".*ssm_(a|d|norm\.weight)": _reshape},
}
# These have further changes, which are not described here.
_PARTIAL_RULES: dict[str, Mapping[str, ConverterRule]] = {
    "granitemoe": _ROTARY,
    "qwen3next": {r"(?!.*ssm_norm).*norm\.weight": _add_one, **_MAMBA},
}


def steps_for(
    name: str, shape: Shape, converted_shape: Shape, metadata: Mapping[str, Any]
) -> tuple[Step, ...]:
    """Return what the converter does to the tensor of `shape` that it writes under `name`."""
    rules = _rules_for(name, metadata)
    if not rules:
        return ()
    prefix = f"{metadata.get(ARCHITECTURE)}."
    settings = {key.removeprefix(prefix): value for key, value in metadata.items()}
    context = _Context(shape, converted_shape, settings)
    return tuple(step for rule in rules if (step := rule(context)))


def original_shape(name: str, converted_shape: Shape, metadata: Mapping[str, Any]) -> Shape:
    """Return the shape that a GGUF's tensor had before. Padding that was cut stays lost."""
    rules = _rules_for(name, metadata)
    if _squeeze in rules and len(converted_shape) == 2:  # a depthwise convolution
        channels, kernel = converted_shape
        return channels, 1, kernel
    if _reshape in rules:
        return (prod(converted_shape),)
    if _transpose in rules:
        return converted_shape[::-1]
    return converted_shape


def is_changed(name: str, metadata: Mapping[str, Any]) -> bool:
    """Return whether the converter moved or altered the values that a GGUF's tensor has."""
    return any(rule is not _trim_rows for rule in _rules_for(name, metadata))


def is_interleaved(name: str, metadata: Mapping[str, Any]) -> bool:
    """Return whether the converter permuted the rows of a GGUF's tensor, as it does Q's and K's."""
    return any(rule in _ROTARY.values() for rule in _rules_for(name, metadata))


def one_expert(stack: Shape, number: int) -> Step:
    """Return the step that takes one expert's weight from a stack of this shape."""
    expert = stack[1:]
    return reshape_step(StepKind.UNSTACK_EXPERTS, expert, offset=number * prod(expert))


def _rules_for(name: str, metadata: Mapping[str, Any]) -> list[ConverterRule]:
    architecture = str(metadata.get(ARCHITECTURE))
    rules = RULES.get(architecture) or _PARTIAL_RULES.get(architecture, {})
    return [rule for pattern, rule in rules.items() if re.fullmatch(pattern, name)]
