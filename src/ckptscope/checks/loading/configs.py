"""Rules on what a loader needs of any model's folder, whatever the architecture."""

from collections.abc import Iterator

from ckptscope.architectures.lookup import is_listed
from ckptscope.checks.loading.choice import folder_has
from ckptscope.checks.loading.files import bare_weights
from ckptscope.checks.loading.loaders import CONFIG_FILES, Loader, names_sought
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError
from ckptscope.core.formatting import some_of
from ckptscope.core.rules import Failed, Passed, Result, Undecided, rule
from ckptscope.layouts.companions import Companions
from ckptscope.layouts.model_files import ADAPTER_CONFIG, ModelFiles
from ckptscope.layouts.names import CONFIG, PIPELINE_INDEX

OWN_CODE = "its config names code of its own, which is not run here"
# The key by which a loader picks the class to build.
_CLASS_KEYS = {Loader.TRANSFORMERS: "model_type", Loader.PEFT: "peft_type"}


@rule("own-code", code="missing-file", needs=bare_weights, loading=True)
def own_code(subject: Subject) -> Iterator[Result]:
    """The Python files that a config's `auto_map` names must be in the same folder."""
    companions = subject.checkpoint.companions
    if subject.loader is not Loader.TRANSFORMERS or not companions.json(CONFIG).get("auto_map"):
        yield Passed()
        return
    try:
        absent = ModelFiles(companions).absent_code
    except DamageError as error:
        yield Undecided(error.message)
        return
    if absent:
        yield Failed(
            f"its auto_map names code that is absent ({some_of(absent)}), "
            "so loading it with trust_remote_code=True raises",
            remedy="copy it from the base model; or remove auto_map, if transformers has the class",
        )
    elif not is_listed(companions.json(CONFIG)):
        yield Undecided(OWN_CODE)
    yield Passed()


@rule("class-named", code="invalid-config", needs=own_code, loading=True)
def class_named(subject: Subject) -> Iterator[Result]:
    """A config must say which kind of model to build: its `model_type`, or its `peft_type`."""
    loader = subject.loader
    if loader not in _CLASS_KEYS:
        yield Passed()
        return
    key, file_name = _CLASS_KEYS[loader], CONFIG_FILES[loader]
    kind = subject.checkpoint.companions.json(file_name).get(key)
    if isinstance(kind, str) and kind:
        yield Passed()
    elif is_component(subject):  # whose class the pipeline's index names
        yield Undecided(f"its {file_name} has no {key}")
    else:
        yield Failed(f"{file_name} has no {key}, by which {loader} picks the class to build")


def is_component(subject: Subject) -> bool:
    """Return whether a checkpoint's folder is one of a pipeline's."""
    folder = subject.checkpoint.companions.folder
    return bool(folder and folder.listable and folder.parent.child(PIPELINE_INDEX).exists())


def class_in_index(subject: Subject) -> str | None:
    """Return the class that a pipeline's index names for a checkpoint, if it is a component."""
    folder = subject.checkpoint.companions.folder
    if folder is None or not is_component(subject):
        return None
    try:
        index = Companions(folder.parent.child(PIPELINE_INDEX)).json(PIPELINE_INDEX)
    except DamageError:
        return None
    match index.get(folder.name):
        case [subject.loader, str(class_name)]:
            return class_name
    return None


@rule("ready-to-load", needs=class_named, loading=True)
def ready_to_load(subject: Subject) -> Iterator[Result]:
    """Tensors are checked against their class only if all headers and the config could be read."""
    if subject.contents.partial:
        yield Undecided("some of its tensors could not be listed")
    elif subject.model.config_fault:
        yield Undecided(subject.model.config_fault.message)
    yield Passed()


def _has_adapter_config(subject: Subject) -> bool:
    return subject.loader is Loader.TRANSFORMERS and folder_has(subject.checkpoint, ADAPTER_CONFIG)


@rule(
    "no-adapter-beside",
    code="conflicting-weights",
    other_codes=("missing-file",),
    when=_has_adapter_config,
    needs=bare_weights,
    loading=True,
)
def no_adapter_beside(subject: Subject) -> Iterator[Result]:
    """A full model's folder should have no adapter files, since transformers would apply them."""
    checkpoint = subject.checkpoint
    if not any(folder_has(checkpoint, name) for name in names_sought(Loader.PEFT, {})):
        message = (
            f"its folder has {ADAPTER_CONFIG} without an adapter's weights, "
            "so transformers raises wherever peft is installed"
        )
        yield Failed(message, code="missing-file", remedy=f"remove {ADAPTER_CONFIG}")
        return

    # Some models are published with an adapter that they switch on as they need it.
    if not checkpoint.companions.json(CONFIG).get("has_lora_adapter"):
        message = (
            f"its folder has {ADAPTER_CONFIG}, so transformers applies that adapter to these "
            "weights: a second time, if it is merged into them"
        )
        remedy = "move the adapter's files to a folder of their own"
        yield Failed(message, remedy=remedy, stops_loading=False)
    yield Undecided("the adapter beside it is loaded too, and whether that fits is not checked")
