"""Finds where the files beside several sources differ, so that taking one's would be a guess."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import TOKENIZER_FILES
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.classes import class_config

CHOOSE_ONE = "choose one with --config FOLDER"
# Settings that have no part in what a model computes once it is trained.
_INCIDENTAL = re.compile(
    r"_.*|.*(_version|dtype|dropout|drop|_checkpointing|initializer_range).*|use_cache"
    r"|(quantization|compression)_config|name_or_path|is_local|local_files_only"
)


def differing_settings(first: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Return the settings that matter, and in which two configs differ."""
    return _differing_keys(_essentials(first), _essentials(other))


def refuse_other_tokenizers(sources: Sequence[Checkpoint]) -> None:
    """Raise UsageError unless the sources' tokenizers have the same tokens and chat templates."""
    first, *others = sources
    for other in others:
        if _have_same_tokenizer_files(first, other):  # which is far quicker than parsing them
            continue
        ours, theirs = first.model.tokenizer, other.model.tokenizer
        if not (ours.has_vocabulary and theirs.has_vocabulary):
            continue
        both = f"the tokenizers of {first.companions.folder} and {other.companions.folder}"
        if ours.tokens != theirs.tokens:
            raise UsageError(f"{both} have different tokens", CHOOSE_ONE)
        if ours.templates != theirs.templates:
            raise UsageError(f"{both} have different chat templates", CHOOSE_ONE)


def refuse_other_adapters(sources: Sequence[Checkpoint], is_average: bool) -> None:
    """Raise UsageError for adapters whose updates would not keep their targets and scales."""
    adapters = [adapter for source in sources if (adapter := source.model.adapter)]
    # Without a config, each alpha is a tensor, which a graft takes along with its update.
    if len(adapters) < len(sources) or not (is_average or any(own.config for own in adapters)):
        return
    first, *others = [{item.module: item.scale for item in own.updates} for own in adapters]
    for source, scales in zip(sources[1:], others, strict=True):
        if scales != first:
            paths = f"{sources[0].manifest.path} and {source.manifest.path}"
            message = f"{paths} are adapters with different targets or scales"
            raise UsageError(message, "merge each into its base with --adapter, and combine those")


def refuse_other_pipeline(first: Pipeline, other: Pipeline) -> None:
    """Raise UsageError if two pipelines differ in their class, a scheduler, a tokenizer or such."""
    differing = _differing_keys(_classes_around(first), _classes_around(other))
    if differing := differing or list(_differing_files(first, other)):
        message = f"{first.file.parent} and {other.file.parent} differ in {some_of(differing)}"
        raise UsageError(message, CHOOSE_ONE)


def _have_same_tokenizer_files(first: Checkpoint, other: Checkpoint) -> bool:
    return all(
        first.companions.data(name) == other.companions.data(name) for name in TOKENIZER_FILES
    )


def _classes_around(pipeline: Pipeline) -> dict[str, Any]:
    """Return a pipeline's class and settings, and the class of each part without weights."""
    classes = {
        f"the class of {name}": class_name.removesuffix("Fast")
        for name, class_name in pipeline.classes.items()
        if name not in pipeline.components
    }
    return {
        "their class": pipeline.class_name,
        **classes,
        **_without_incidentals(pipeline.settings),
    }


def _differing_files(first: Pipeline, other: Pipeline) -> Iterator[str]:
    """Yield each file that differs in the parts without weights; or for a config, its settings."""
    ours, theirs = Companions(first.file), Companions(other.file)
    for component in sorted(first.classes.keys() - first.components):
        for name in sorted({*first.files[component], *other.files[component]}):
            path = f"{component}/{name}"
            if name.endswith("config.json"):
                settings = differing_settings(ours.json(path), theirs.json(path))
                yield from (f"{component}'s {setting}" for setting in settings)
            elif ours.data(path) != theirs.data(path):
                yield path


def _differing_keys(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]


def _essentials(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that matter, with the class's defaults where those are known."""
    if known := class_config(config):
        config = known.as_stated()
    return _without_incidentals(config)


def _without_incidentals(settings: Mapping[Any, Any]) -> dict[str, Any]:
    kept = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = _without_incidentals(value)
        if not _INCIDENTAL.fullmatch(str(key)):
            kept[str(key)] = value
    return kept
