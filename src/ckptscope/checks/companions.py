"""Rules on the files beside the weights: whether they can be read, and describe this model."""

from collections.abc import Callable, Iterator
from functools import partial

from ckptscope.checks.loading.choice import readable_config
from ckptscope.checks.loading.files import config_damage
from ckptscope.checks.loading.loaders import WEIGHTS_SETTING, Loader
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError
from ckptscope.core.rules import Caveat, Passed, Result, Skipped, rule
from ckptscope.layouts.model_files import ADAPTER_CONFIG
from ckptscope.layouts.names import CONFIG, TRAINER_STATE, loader_name

_JSON_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    ADAPTER_CONFIG,
)
_OTHER_FILES = ("merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")


@rule("companion-files")
def companion_files(subject: Subject) -> Iterator[Result]:
    """The config and tokenizer files in the weights' folder must pass the reading rules.

    Raises:
        AccessError: Such a file can't be fetched, so no verdict can be given.
    """
    for read in _companion_readers(subject):
        try:
            read()
        except DamageError as error:
            if error.finding != config_damage(subject):  # which `config-parses` reports
                yield error.finding
    yield Passed()


def _companion_readers(subject: Subject) -> Iterator[Callable[[], object]]:
    companions = subject.checkpoint.companions
    is_taken = is_loaded_from_folder(subject)
    if is_taken or subject.checkpoint.quantized:
        yield subject.model.refuse_unreadable_config
    if subject.model.adapter:
        yield subject.model.adapter_config
    if is_taken:
        for name in _JSON_FILES:
            yield partial(companions.json, name)
        for name in _OTHER_FILES:
            yield partial(companions.data, name)


def is_loaded_from_folder(subject: Subject) -> bool:
    """Return whether its file has a name that loaders look for, or that its config gives."""
    if loader_name(subject.file_name):
        return True
    is_for_transformers = subject.choice.loader is Loader.TRANSFORMERS
    return is_for_transformers and WEIGHTS_SETTING in readable_config(subject.checkpoint)


def _is_whole_model(subject: Subject) -> bool:
    """Return whether it holds weights that a config could describe."""
    if not (subject.contents.tensors and subject.checkpoint.format.has_values):
        return False
    if subject.model.adapter or TRAINER_STATE.fullmatch(subject.file_name):
        return False
    return not subject.model.config_fault  # which the manifest's findings already report


@rule("config-present", when=_is_whole_model)
def config_present(subject: Subject) -> Iterator[Result]:
    """The config and tokenizer are checked only for a complete file that a loader would pick."""
    checkpoint, contents = subject.checkpoint, subject.contents
    has_empty_tensors = any(item.code == "empty-tensors" for item in checkpoint.manifest.findings)
    skipped = "its config and tokenizer, since"
    # Without a loader, the verdict already says that no config describes the file.
    without_config = Skipped if subject.loader else Caveat
    if contents.partial or contents.promised or has_empty_tensors:
        yield Skipped(f"{skipped} some tensors are missing")
    elif subject.model.convention.is_self_describing:
        yield Passed()
    elif CONFIG in checkpoint.companions.forbidden:
        yield Skipped(f"{skipped} the server refuses access to {CONFIG}, if it has one")
    elif not subject.model.config:
        yield without_config(f"{skipped} its folder has no {CONFIG}")
    elif not is_loaded_from_folder(subject):
        yield without_config(f"{skipped} no loader would take this file for the config's model")
    else:
        yield Passed()
