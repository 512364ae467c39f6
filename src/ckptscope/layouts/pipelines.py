"""diffusers' pipelines: a `model_index.json`, and a folder for each component."""

import posixpath
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ckptscope.core.errors import AccessError, DamageError
from ckptscope.core.findings import Finding
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.discovery import claims_to_be_weights, main_checkpoints
from ckptscope.layouts.names import UNLISTED, loader_name
from ckptscope.sources.inputs import record_input
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location, confined

INDEX = "model_index.json"
_WITHOUT_WEIGHTS = ("Tokenizer", "Scheduler", "Processor", "FeatureExtractor", "Guid")


class Pipeline(NamedTuple):
    file: Location  # its index
    components: list[str]  # those that need weights
    absent: list[str]  # of those, the ones that have none
    fault: Finding | None  # of the index itself
    undescribed: list[str]  # components with no file to build them from


def pipeline_at(folder: Location) -> Pipeline | None:
    index = folder.child(INDEX)
    return _read(index, folder.walk()[0]) if folder.listable and index.exists() else None


def pipelines_in(folder: Location) -> Iterator[Pipeline]:
    names = folder.walk()[0]
    for name in names:
        if posixpath.basename(name) == INDEX:
            inner = name.removesuffix(INDEX)
            yield _read(
                folder.child(name),
                [other[len(inner) :] for other in names if other.startswith(inner)],
            )


def _read(index: Location, files: Sequence[str]) -> Pipeline:
    try:
        entries = Companions(index).json(INDEX)
    except DamageError as error:
        return Pipeline(index, [], [], error.finding, [])
    classes = {
        name: entry[1]
        for name, entry in entries.items()
        if isinstance(entry, list)
        and len(entry) >= 2
        and isinstance(entry[1], str)
        and confined(name) == name
    }
    _record_as_inputs(index.parent, [name for name in files if name.partition("/")[0] in classes])
    components = [
        name for name, kind in classes.items() if not any(word in kind for word in _WITHOUT_WEIGHTS)
    ]
    described = {name.partition("/")[0] for name in files if name.endswith((".json", ".model"))}
    with_weights = {
        name.partition("/")[0]
        for name in files
        if claims_to_be_weights(posixpath.basename(name)) or name.endswith((".msgpack", ".xml"))
    }
    return Pipeline(
        index,
        components,
        [name for name in components if name not in with_weights],
        None,
        [
            name
            for name, kind in classes.items()
            if name not in described and not kind.startswith("Onnx")
        ],
    )


def _record_as_inputs(folder: Location, files: Sequence[str]) -> None:
    """Keep an output from replacing these files, which diffusers reads though we may not."""
    if isinstance(folder, LocalPath):
        for name in files:
            record_input(folder.child(name).path)


def component_weights(pipeline: Pipeline, name: str) -> Location | None:
    """The file that diffusers would load for a component."""

    def give_up(error: AccessError) -> None:
        raise error

    if name in pipeline.absent:
        return None
    found = main_checkpoints(pipeline.file.parent.child(name), give_up)
    return min(found, key=lambda place: loader_name(place.name) or UNLISTED, default=None)


def component_configs(pipeline: Pipeline) -> dict[str, Any]:
    """As the parts of one config."""
    folder = pipeline.file.parent
    files = dict.fromkeys(pipeline.components, "config.json") | {
        "scheduler": "scheduler_config.json"
    }
    return {
        f"{name}_config": Companions(folder.child(f"{name}/{file}")).json(file)
        for name, file in files.items()
    }
