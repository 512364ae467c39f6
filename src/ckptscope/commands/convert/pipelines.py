"""Converts a diffusers pipeline as a whole: a folder for each component, and the files around."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckptscope.commands.convert.agreement import refuse_other_pipeline
from ckptscope.commands.convert.companion_files import as_json
from ckptscope.commands.convert.destination import Destination
from ckptscope.commands.convert.plan import Planned
from ckptscope.commands.convert.request import Request
from ckptscope.commands.convert.sources import Source
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import some_of
from ckptscope.formats.jsontext import json_value
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.files import OpenFiles
from ckptscope.layouts.model_files import KNOWN_FILES
from ckptscope.layouts.names import PIPELINE_INDEX
from ckptscope.layouts.pipelines import LAYOUT, Pipeline, pipeline_at
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.composite import CompositeCheckpoint
from ckptscope.loading.options import Loading
from ckptscope.model.weights import Weight
from ckptscope.sources.location import Location
from ckptscope.transforms.adapters import FittedAdapter
from ckptscope.transforms.naming import qualified


def pipeline_of(source: Source) -> Pipeline | None:
    """Return the pipeline whose components a source has open, if it is one."""
    name, checkpoint = next(iter(source.checkpoints.items()))
    if not name or checkpoint.location is None:
        return None
    return pipeline_at(checkpoint.location.parent.parent)


def source_at(index: Location, sources: Sequence[Source]) -> Source:
    """Return the source that `--config` names by its index. Raise UsageError if none has it."""
    for source in sources:
        pipeline = pipeline_of(source)
        if pipeline and os.path.abspath(str(pipeline.file)) == os.path.abspath(str(index)):
            return source
    message = f"--config names the pipeline {index.parent}, which is not one of the sources"
    raise UsageError(message, "name one of them, or the folder of a single model")


def common_pipeline(sources: Sequence[Source]) -> Pipeline:
    """Return the pipeline whose index, schedulers and tokenizers some sources all have.

    Raises:
        UsageError: They differ in those.
    """
    first, *others = filter(None, map(pipeline_of, sources))
    for other in others:
        refuse_other_pipeline(first, other)
    return first


def givers_of(component: str, sources: Sequence[Source], chosen: Source | None) -> list[Source]:
    """Return the sources whose config a component may get: those that give any of its tensors.

    If the user has `chosen` one of these, that is the only one.
    """
    givers = [source for source in sources if source.checkpoints[component].manifest.tensors]
    return [source for source in givers if source is chosen] or givers


def as_one_model(source: Source, options: Loading) -> Checkpoint | None:
    """Return a pipeline of several components as the one base that a LoRA is fitted to.

    Two text encoders have the same names, so a component alone can't tell which updates are its.
    """
    pipeline = pipeline_of(source)
    if pipeline is None or len(source.checkpoints) == 1:
        return None
    composite = LAYOUT.composite(pipeline.file.parent, ())
    if composite is None:
        return None
    return CompositeCheckpoint(composite, source.checkpoints, OpenFiles(), options)


def merge_into_components(adapter: FittedAdapter, weights: Sequence[Weight]) -> list[Weight]:
    """Return the components' weights with an adapter merged in, which was fitted to the whole.

    Raises:
        UsageError: The adapter changes a component's sizes or ties, and not only its values.
    """
    if changed := [*adapter.added, *adapter.new_heads, *adapter.config_changes]:
        message = f"{adapter.path} changes more of the pipeline than its values: {some_of(changed)}"
        raise UsageError(message, "merge it into that component's folder")
    in_whole = [weight.renamed(qualified(weight.name, weight.component)) for weight in weights]
    merged = adapter.merge_into(in_whole)
    return [new.renamed(old.name) for old, new in zip(weights, merged, strict=True)]


def why_not_whole(
    sources: Sequence[Source], planned: Sequence[Planned], request: Request
) -> str | None:
    """Return what keeps a pipeline's output from being a pipeline, if anything does."""
    checkpoints = [item for source in sources for item in source.checkpoints.values()]
    conventions = [checkpoint.model.convention for checkpoint in checkpoints]
    if request.is_mapped or request.rules.strip_prefix or request.folding:
        return "its tensors are renamed or folded"
    if any(convention.is_exported or convention.is_converted for convention in conventions):
        return "a component is an ONNX graph or a GGUF"
    if not all(map(pipeline_of, sources)):
        return "a source is not a pipeline"
    is_graft = len(sources) > 1 and request.shares is None
    has_each = sources[0].checkpoints.keys() == {item.weight.component for item in planned}
    if not has_each or (not is_graft and any(item.unselected for item in checkpoints)):
        return "the selection leaves tensors out"
    return None


def planned_for(component: str, planned: Sequence[Planned]) -> list[Planned]:
    """Return one component's tensors, under the names that they have in its own file."""
    own = []
    for item in planned:
        if item.weight.component == component:
            name = item.entry.name.removeprefix(f"{component}.")
            own.append(Planned(item.weight.renamed(name), replace(item.entry, name=name)))
    return own


def carry_pipeline_files(
    pipeline: Pipeline, givers: Mapping[str, Source], destination: Destination
) -> None:
    """Add the index to the output, with its code and the components that have no weights.

    `givers` has the source of each other component, whose class the index is to name.

    Raises:
        AccessError, DamageError: One of those files can't be read.
        UsageError: The output has files that a loader would mix with these.
    """
    code = [name for name in pipeline.file.parent.files(recursive=False) if name.endswith(".py")]
    paths = [PIPELINE_INDEX, *code]
    for component, names in pipeline.files.items():
        if component in pipeline.components:
            paths += [f"{component}/{name}" for name in names if name.endswith(".py")]
            continue
        paths += [f"{component}/{name}" for name in names]
        leftovers = (f"{component}/{name}" for name in KNOWN_FILES if name not in names)
        destination.refuse_leftovers(leftovers, "which diffusers would take for part of the output")

    companions = Companions(pipeline.file)
    files = {}
    for path in paths:
        data = companions.data(path)
        if data is None:
            continue
        if path.endswith(".json"):  # a broken one must not be passed on
            json_value(data, companions.path(path))
        files[path] = data
    index = companions.json(PIPELINE_INDEX)
    corrected = index | {name: _index_of(giver)[name] for name, giver in givers.items()}
    if corrected != index:
        files[PIPELINE_INDEX] = as_json(corrected)
    destination.add_companions(files)


def _index_of(source: Source) -> Mapping[str, Any]:
    pipeline = pipeline_of(source)
    assert pipeline, "every source of a pipeline is one"
    return Companions(pipeline.file).json(PIPELINE_INDEX)
