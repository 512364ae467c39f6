"""What llama.cpp's converter does to a Hugging Face model: its names, and its changes."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.shapes import Rearrangement, Shape, Window, narrowing
from ckptscope.core.steps import Step, StepKind, reshape_step, transpose_step
from ckptscope.model.conventions.pytorch import Counterparts
from ckptscope.model.names import without_wrappers

_MOST_LAYERS = 1000
_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,6})(\..*)")
_FUSED_EXPERTS = re.compile(r".*layers\.(\d+)\.(?:.*\.)?experts\.(gate_up|down)_proj(\.weight)?")
# Meta's and Mistral's own releases have these rows interleaved already.
_ALREADY_INTERLEAVED = re.compile(r".*attention\.w[qk]\.\w+")
# Ends of names that the converter rewrites before it looks them up.
_RESPELLED = {
    ".dt_bias": ".dt_proj.bias",
    ".e_score_correction_bias": ".e_score_correction.bias",
    ".sinks": ".sinks.weight",
}


class Context(NamedTuple):
    shape: Shape  # in Hugging Face
    converted_shape: Shape
    settings: Mapping[str, Any]  # the architecture's metadata, without its prefix


ConverterRule = Callable[[Context], Step | None]


def interleaving(shape: Shape, heads: object) -> Step | None:
    """Within each head, new row 2i is old row i, and new row 2i + 1 is old row i + d/2."""
    rows, width = (shape or (1,))[0], prod(shape[1:])
    if type(heads) is not int or heads < 1 or rows % (2 * heads):
        return None
    half = rows // heads // 2
    window = Window((heads, half, 2, width), (2 * half * width, width, half * width, 1))
    return Step(StepKind.PERMUTE_QK, rearrangement=Rearrangement(shape, (window,)))


def _interleave(*head_counts: str) -> ConverterRule:
    return lambda context: interleaving(
        context.shape, next(filter(None, map(context.settings.get, head_counts)), None)
    )


def _group_qkv(context: Context) -> Step | None:
    """From each head's Q, K and V in turn, to all of Q, then K, then V."""
    heads = context.settings.get("attention.head_count")
    if type(heads) is not int or heads < 1 or (context.shape or (1,))[0] % (3 * heads):
        return None
    part = prod(context.shape) // (3 * heads)
    window = Window((3, heads, part), (part, 3 * part, 1))
    return Step(StepKind.GROUP_QKV, rearrangement=Rearrangement(context.shape, (window,)))


def _add_one(context: Context) -> Step:
    return Step(StepKind.ADD_ONE)


def _negative_exp(context: Context) -> Step:
    return Step(StepKind.NEGATIVE_EXP)


def _transpose(context: Context) -> Step | None:
    return transpose_step(context.shape) if len(context.shape) == 2 else None


def _squeeze(context: Context) -> Step | None:
    squeezed = tuple(size for size in context.shape if size != 1)
    return (
        reshape_step(StepKind.SQUEEZE, squeezed)
        if context.shape != squeezed == context.converted_shape
        else None
    )


def _reshape(context: Context) -> Step | None:
    old, new = context.shape, context.converted_shape
    return reshape_step(StepKind.RESHAPE, new) if old != new and prod(old) == prod(new) else None


def _trim_rows(context: Context) -> Step | None:
    old, new = context.shape, context.converted_shape
    return reshape_step(StepKind.TRIM_ROWS, new) if old[1:] == new[1:] and new < old else None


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


def conversions(
    originals: Mapping[str, Shape], converted: Mapping[str, Shape], metadata: Mapping[str, Any]
) -> Iterator[Counterparts]:
    """Pairs Hugging Face's names with those of a GGUF, which has this metadata."""
    gguf_name = name_map(str(metadata.get("general.architecture")), converted)
    for key, shape in originals.items():
        if fused := _FUSED_EXPERTS.fullmatch(key):
            yield from _unfused(key, shape, fused, converted)
            continue
        expert = _EXPERT.fullmatch(key)
        target = gguf_name(expert[1] + expert[3] if expert else key)
        if target is None or target not in converted:
            continue
        if expert:
            number, stack = int(expert[2]), converted[target]
            if stack and number < stack[0]:
                yield Counterparts(key, target, (), (one_expert(stack, number),))
        elif _ALREADY_INTERLEAVED.fullmatch(key):
            yield Counterparts(key, target)
        else:
            yield Counterparts(key, target, steps_for(target, shape, converted[target], metadata))


def steps_for(
    name: str, shape: Shape, converted_shape: Shape, metadata: Mapping[str, Any]
) -> tuple[Step, ...]:
    """What the converter does to the tensor of `shape` that it writes under `name`."""
    prefix, rules = f"{metadata.get('general.architecture')}.", _rules_for(name, metadata)
    settings = {key.removeprefix(prefix): value for key, value in metadata.items() if rules}
    return tuple(filter(None, (rule(Context(shape, converted_shape, settings)) for rule in rules)))


def original_shape(name: str, converted_shape: Shape, metadata: Mapping[str, Any]) -> Shape:
    """That of the tensor which the converter wrote under `name`. Padding that it cut stays lost."""
    rules = _rules_for(name, metadata)
    if _squeeze in rules and len(converted_shape) == 2:  # a depthwise convolution
        return converted_shape[0], 1, converted_shape[1]
    if _reshape in rules:
        return (prod(converted_shape),)
    return converted_shape[::-1] if _transpose in rules else converted_shape


def is_changed(name: str, metadata: Mapping[str, Any]) -> bool:
    return any(rule is not _trim_rows for rule in _rules_for(name, metadata))


def is_interleaved(name: str, metadata: Mapping[str, Any]) -> bool:
    return any(rule in _ROTARY.values() for rule in _rules_for(name, metadata))


def _rules_for(name: str, metadata: Mapping[str, Any]) -> list[ConverterRule]:
    architecture = str(metadata.get("general.architecture"))
    rules = RULES.get(architecture) or _PARTIAL_RULES.get(architecture, {})
    return [rule for pattern, rule in rules.items() if re.fullmatch(pattern, name)]


def one_expert(stack: Shape, number: int) -> Step:
    return reshape_step(StepKind.UNSTACK_EXPERTS, stack[1:], number * prod(stack[1:]))


def _unfused(
    key: str, shape: Shape, fused: re.Match[str], converted: Mapping[str, Shape]
) -> Iterator[Counterparts]:
    """transformers 5 stacks experts too, and joins each one's gate and up projections."""
    roles = fused[2].split("_")
    for place, role in enumerate(roles):
        target = f"blk.{fused[1]}.ffn_{role}_exps.weight"
        if len(converted.get(target, ())) == 3:
            experts, rows, columns = converted[target]
            half = (
                narrowing(shape, 1, place * rows, rows)
                if shape == (experts, 2 * rows, columns) and len(roles) == 2
                else None
            )
            yield Counterparts(
                key, target, (Step(StepKind.SPLIT_GATE_UP, rearrangement=half),) if half else ()
            )


def name_map(architecture: str, converted: Iterable[str]) -> Callable[[str], str | None]:
    from gguf.constants import MODEL_ARCH_NAMES
    from gguf.tensor_mapping import get_tensor_name_map

    by_name = {name: member for member, name in MODEL_ARCH_NAMES.items()}
    layers = [int(found[1]) for key in converted if (found := re.search(r"blk\.(\d{1,6})\.", key))]
    # Most models name their tensors as Llama does, so that is the best guess for an unknown one.
    names = get_tensor_name_map(
        by_name.get(architecture, by_name["llama"]), min(max(layers, default=0) + 1, _MOST_LAYERS)
    )

    def gguf_name(key: str) -> str | None:
        stem, dot, leaf = without_wrappers(key).replace("language_model.", "").rpartition(".")
        key = stem + _RESPELLED.get(dot + leaf, dot + leaf)
        spellings = (key, f"model.{key}", f"transformer.{key}", key.partition(".")[2])
        found = (names.get_name(spelling, (".weight", ".bias")) for spelling in spellings)
        return next(filter(None, found), None)

    return gguf_name
