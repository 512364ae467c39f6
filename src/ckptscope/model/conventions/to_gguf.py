"""Predicts the GGUF name and values of each Hugging Face tensor, so that the two can be paired."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ckptscope.core.shapes import Shape, narrowing
from ckptscope.core.steps import Step, StepKind
from ckptscope.model.conventions.gguf_converter import one_expert, steps_for
from ckptscope.model.conventions.pytorch import Counterparts
from ckptscope.model.names import without_wrappers
from ckptscope.model.settings.gguf import ARCHITECTURE

_MOST_LAYERS = 1000
_GGUF_LAYER = re.compile(r"blk\.(\d{1,6})\.")
_EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d{1,6})(?P<rest>\..*)")
# transformers 5 stacks experts too, and joins each one's gate and up projections.
_STACKED_EXPERTS = re.compile(
    r".*layers\.(?P<layer>\d+)\.(?:.*\.)?experts\.(?P<roles>gate_up|down)_proj(\.weight)?"
)
# Meta's and Mistral's own releases have these rows interleaved already.
_ALREADY_INTERLEAVED = re.compile(r".*attention\.w[qk]\.\w+")
# Ends of names that the converter rewrites before it looks them up.
_RESPELLED = {
    ".dt_bias": ".dt_proj.bias",
    ".e_score_correction_bias": ".e_score_correction.bias",
    ".sinks": ".sinks.weight",
}


def conversions(
    originals: Mapping[str, Shape], converted: Mapping[str, Shape], metadata: Mapping[str, Any]
) -> Iterator[Counterparts]:
    """Pair Hugging Face's names with those of a GGUF, which has this metadata."""
    gguf_name = name_map(str(metadata.get(ARCHITECTURE)), converted)
    for name, shape in originals.items():
        if stacked := _STACKED_EXPERTS.fullmatch(name):
            yield from _of_stacked_experts(stacked, shape, converted)
        elif expert := _EXPERT.fullmatch(name):
            target = gguf_name(expert["experts"] + expert["rest"]) or ""
            number, stack = int(expert["number"]), converted.get(target)
            if stack and number < stack[0]:
                yield Counterparts(name, target, converted_steps=(one_expert(stack, number),))
        elif (target := gguf_name(name) or "") and target in converted:
            steps: tuple[Step, ...] = ()
            if not _ALREADY_INTERLEAVED.fullmatch(name):
                steps = steps_for(target, shape, converted[target], metadata)
            yield Counterparts(name, target, steps)


def name_map(architecture: str, converted: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function from Hugging Face's names to those in a GGUF with the `converted` ones."""
    from gguf.constants import MODEL_ARCH_NAMES
    from gguf.tensor_mapping import get_tensor_name_map

    known = {name: member for member, name in MODEL_ARCH_NAMES.items()}
    layers = [int(found[1]) for name in converted if (found := _GGUF_LAYER.search(name))]
    depth = min(max(layers, default=0) + 1, _MOST_LAYERS)
    # Most models name their tensors as Llama does, and the values then show whether this one does.
    table = get_tensor_name_map(known.get(architecture, known["llama"]), depth)

    def gguf_name(name: str) -> str | None:
        stem, dot, leaf = without_wrappers(name).replace("language_model.", "").rpartition(".")
        name = stem + _RESPELLED.get(dot + leaf, dot + leaf)
        _, _, without_first_level = name.partition(".")
        for spelling in (name, f"model.{name}", f"transformer.{name}", without_first_level):
            if found := table.get_name(spelling, (".weight", ".bias")):
                return found
        return None

    return gguf_name


def _of_stacked_experts(
    stacked: re.Match[str], shape: Shape, converted: Mapping[str, Shape]
) -> Iterator[Counterparts]:
    """Pair a stack of experts with the GGUF's one, or with its two for the gate and the up."""
    roles = stacked["roles"].split("_")
    for place, role in enumerate(roles):
        target = f"blk.{stacked['layer']}.ffn_{role}_exps.weight"
        if len(converted.get(target, ())) != 3:
            continue
        experts, rows, columns = converted[target]
        steps: tuple[Step, ...] = ()
        if len(roles) == 2 and shape == (experts, 2 * rows, columns):
            half = narrowing(shape, 1, place * rows, rows)
            steps = (Step(StepKind.SPLIT_GATE_UP, rearrangement=half),)
        yield Counterparts(stacked.string, target, steps)
