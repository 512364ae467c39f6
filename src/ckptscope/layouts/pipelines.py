"""The layout of a diffusers pipeline: a `model_index.json`, and a folder for each component."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from ckptscope.core.errors import AccessError, DamageError
from ckptscope.core.findings import Finding
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.discovery import claims_to_be_weights, main_checkpoints
from ckptscope.layouts.layout import Composite, Layout
from ckptscope.layouts.names import PIPELINE_INDEX, loading_order
from ckptscope.sources.inputs import record_input
from ckptscope.sources.local import LocalPath
from ckptscope.sources.location import Location, confined

# Words in the names of the classes that have no weights.
_WITHOUT_WEIGHTS = ("Tokenizer", "Scheduler", "Processor", "FeatureExtractor", "Guid")


class Pipeline(NamedTuple):
    """What a pipeline's index lists, compared with the files that its folder has.

    Attributes:
        file: The index.
        components: The components that need weights.
        absent: Those of them that have none.
        fault: Why the index can't be read, if it can't.
        files: The names of the files in the folder of each component of any kind.
        classes: The class of each component of any kind.
        settings: The index's other entries, such as the pipeline's own class.
    """

    file: Location
    components: list[str]
    absent: list[str]
    fault: Finding | None
    files: Mapping[str, Sequence[str]]
    classes: Mapping[str, str] = {}
    settings: Mapping[str, Any] = {}

    @property
    def class_name(self) -> str:
        """The pipeline's class. It is empty if the index names none, or names custom code."""
        name = self.settings.get("_class_name")
        return name if isinstance(name, str) else ""

    @property
    def present(self) -> list[str]:
        """The components that have weights."""
        return [name for name in self.components if name not in self.absent]

    def files_of(self, kind: str, file_name: str) -> dict[str, Location]:
        """Return one file of each component whose class has this word in its name."""
        folder = self.file.parent
        names = [name for name, class_name in self.classes.items() if kind in class_name]
        return {name: folder.child(f"{name}/{file_name}") for name in names}


class DiffusersPipeline(Layout):
    """A folder with such an index. Of each component it takes the file that diffusers would."""

    def composite(self, folder: Location, main: Sequence[Location]) -> Composite | None:
        """Return the components that the folder's `model_index.json` lists, if it has one."""
        pipeline = pipeline_at(folder)
        if pipeline is None:
            return None
        if pipeline.fault:
            return Composite(folder, {}, is_pipeline=True, faults=[pipeline.fault])

        components = {}
        for name in pipeline.present:
            found = main_checkpoints(folder.child(name), _raise)
            if found:
                components[name] = min(found, key=loading_order)
        if not components:  # as where only a single-file copy of the pipeline was downloaded
            return None
        # diffusers builds the scheduler that the index names, whatever its own config says.
        schedulers = {name: own for name, own in pipeline.classes.items() if "Scheduler" in own}
        return Composite(
            folder,
            components,
            is_pipeline=True,
            absent=[name for name in pipeline.components if name not in components],
            other_configs=pipeline.files_of("Scheduler", "scheduler_config.json"),
            tokenizer_configs=pipeline.files_of("Tokenizer", "tokenizer_config.json"),
            settings={**pipeline.settings, **schedulers},
        )


def pipeline_at(folder: Location) -> Pipeline | None:
    """Return a folder's pipeline, or None if it has no `model_index.json`."""
    index = folder.child(PIPELINE_INDEX)
    if not (folder.listable and index.exists()):
        return None
    files, _ = folder.walk()
    return _read_pipeline(index, files)


def pipelines_in(folder: Location) -> Iterator[Pipeline]:
    """Yield each pipeline in a folder or below it."""
    paths, _ = folder.walk()
    for path in paths:
        if posixpath.basename(path) != PIPELINE_INDEX:
            continue
        parent = path.removesuffix(PIPELINE_INDEX)
        own_files = [other.removeprefix(parent) for other in paths if other.startswith(parent)]
        yield _read_pipeline(folder.child(path), own_files)


def _read_pipeline(index: Location, files: Sequence[str]) -> Pipeline:
    """Read an index. `files` are the paths of all the files under its folder."""
    try:
        entries = Companions(index).json(PIPELINE_INDEX)
    except DamageError as error:
        return Pipeline(index, [], [], error.finding, {})

    classes = _component_classes(entries)
    own_files: dict[str, list[str]] = {name: [] for name in classes}
    with_weights = set()
    for path in files:
        component, _, file_name = path.partition("/")
        if component not in classes:
            continue
        _record_as_input(index.parent.child(path))
        own_files[component].append(file_name)
        if _holds_weights(path):
            with_weights.add(component)

    components = [name for name, class_name in classes.items() if _needs_weights(class_name)]
    absent = [name for name in components if name not in with_weights]
    settings = {key: value for key, value in entries.items() if not isinstance(value, list)}
    return Pipeline(index, components, absent, None, own_files, classes, settings)


def _component_classes(index: Mapping[str, Any]) -> dict[str, str]:
    """Return each component's class. Its entry in the index is `[library, class]`."""
    classes = {}
    for name, entry in index.items():
        is_component = isinstance(entry, list) and len(entry) >= 2 and isinstance(entry[1], str)
        if is_component and confined(name) == name and name != "_class_name":
            classes[name] = entry[1]
    return classes


def _needs_weights(class_name: str) -> bool:
    return not any(word in class_name for word in _WITHOUT_WEIGHTS)


def _holds_weights(path: str) -> bool:
    is_flax_or_openvino = path.endswith((".msgpack", ".xml"))
    return is_flax_or_openvino or claims_to_be_weights(posixpath.basename(path))


def _record_as_input(file: Location) -> None:
    """Keep an output from replacing a file that diffusers reads, though we may not."""
    if isinstance(file, LocalPath):
        record_input(file.path)


def _raise(error: AccessError) -> NoReturn:
    raise error


LAYOUT = DiffusersPipeline()
