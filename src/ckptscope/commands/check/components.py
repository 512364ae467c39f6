"""Rules on the files that a diffusers pipeline needs: its index, and those of each component."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ckptscope.checks.loading.files import as_config_fault
from ckptscope.checks.loading.pipelines.classes import components_taken, is_scheduler, is_tokenizer
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding
from ckptscope.core.rules import Failed, Passed, Result, rule, run_rules
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.names import CONFIG
from ckptscope.layouts.pipelines import Pipeline
from ckptscope.sources.location import Location

_SCHEDULER_CONFIG = "scheduler_config.json"
_TOKENIZER_SETTINGS = (
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
)  # fmt: skip
_WITHOUT_VOCABULARY = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")
# The sets of files that a tokenizer can be built of, in the order in which they are tried.
_VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("spiece.model",),
    ("tokenizer.model",),
    ("vocab.txt",),
)
# The configs of components without weights. A model's config is parsed with its weights.
_PARSED = (_SCHEDULER_CONFIG, "tokenizer_config.json", "preprocessor_config.json")


@dataclass(frozen=True)
class Component:
    """A component that a diffusers pipeline's index names."""

    pipeline: Pipeline
    name: str

    @property
    def folder(self) -> Location:
        """Where its files belong."""
        return self.pipeline.file.parent.child(self.name)

    @property
    def class_name(self) -> str:
        """The class that the index gives it."""
        return self.pipeline.classes[self.name]

    @property
    def files(self) -> Sequence[str]:
        """The names of the files that it has."""
        return self.pipeline.files[self.name]

    @property
    def vocabulary(self) -> Sequence[str]:
        """The files that its tokenizer is built of, if it has a whole set of a known kind."""
        return next((own for own in _VOCABULARIES if set(own) <= set(self.files)), ())

    @property
    def is_known_to_build(self) -> bool:
        """Whether it is a scheduler, a tokenizer or a processor with the files that those need."""
        if "Scheduler" in self.class_name:
            return is_scheduler(self.class_name)
        if "Tokenizer" in self.class_name:
            has_files = bool(self.vocabulary) or self.class_name in _WITHOUT_VOCABULARY
            return has_files and is_tokenizer(self.class_name)
        return "preprocessor_config.json" in self.files

    def lacks(self, what: str) -> Failed:
        """Return the fault that it has no such thing."""
        return Failed(f"{self.pipeline.file.name} names this component, and it has no {what}")


def component_findings(pipeline: Pipeline) -> Iterator[tuple[str, Finding]]:
    """Yield the path and the finding for each part of a pipeline that lacks its files."""
    index = str(pipeline.file)
    for item in run_rules([pipeline_index], pipeline, index).findings:
        yield index, item
    for name in components_taken(pipeline):
        component = Component(pipeline, name)
        path = str(component.folder)
        for item in run_rules([component_config_parses], component, path).findings:
            yield path, item


@rule("pipeline-index", code="invalid-config", loading=True)
def pipeline_index(pipeline: Pipeline) -> Iterator[Result]:
    """A pipeline's index must be a JSON object in plain UTF-8 that names the pipeline's class."""
    if pipeline.fault:
        yield as_config_fault(pipeline.fault, pipeline_index.id)
    elif "_class_name" not in Companions(pipeline.file).json(pipeline.file.name):
        yield Failed("it has no _class_name, by which diffusers picks the pipeline to build")
    yield Passed()


@rule("component-weights", code="missing-file", loading=True)
def component_weights(component: Component) -> Iterator[Result]:
    """Each model that a pipeline's index names must have weights."""
    if component.name in component.pipeline.absent:
        yield component.lacks("weights")
    yield Passed()


@rule("component-config", code="missing-file", needs=component_weights, loading=True)
def component_config(component: Component) -> Iterator[Result]:
    """Each component that a pipeline's index names must have the files to build it from."""
    if lost := _lost_file(component):
        yield component.lacks(lost)
    yield Passed()


def _lost_file(component: Component) -> str | None:
    """Return what a component lacks besides weights, in words."""
    class_name, files = component.class_name, component.files
    if class_name.startswith("Onnx"):
        return None
    if component.name in component.pipeline.components:
        return None if CONFIG in files else CONFIG
    if "Scheduler" in class_name:
        return None if _SCHEDULER_CONFIG in files else _SCHEDULER_CONFIG
    if "Tokenizer" in class_name and class_name not in _WITHOUT_VOCABULARY:
        # transformers builds an empty tokenizer then, and says nothing.
        has_vocabulary = any(name not in _TOKENIZER_SETTINGS for name in files)
        return None if has_vocabulary else "vocabulary"
    has_config = any(name.endswith(".json") for name in files)
    return None if has_config else "config"


@rule("component-config-parses", code="invalid-config", needs=component_config, loading=True)
def component_config_parses(component: Component) -> Iterator[Result]:
    """The JSON files of a scheduler, a tokenizer or a processor must be objects in UTF-8."""
    vocabularies = [name for name in component.vocabulary if name.endswith(".json")]
    for name in (*_PARSED, *vocabularies):
        if name not in component.files or component.name in component.pipeline.components:
            continue
        try:
            Companions(component.folder.child(name)).json(name)
        except DamageError as error:
            yield as_config_fault(error.finding, component_config_parses.id)
            return
    yield Passed()
