"""Rules on what a loader needs of any config, whatever the architecture."""

from collections.abc import Iterator

from ckptscope.checks.loading.files import bare_weights
from ckptscope.checks.loading.loaders import CONFIG_FILES, Loader
from ckptscope.checks.subject import Subject
from ckptscope.core.errors import DamageError
from ckptscope.core.rules import Passed, Result, Undecided, rule


@rule("config-parses", code="invalid-config", needs=bare_weights, loading=True)
def config_parses(subject: Subject) -> Iterator[Result]:
    """The loader's config must be a JSON object in plain UTF-8."""
    if subject.loader in CONFIG_FILES:
        try:
            subject.checkpoint.companions.json(CONFIG_FILES[subject.loader])
        except DamageError:
            yield Undecided("its config can't be read")
    yield Passed()


@rule("ready-to-load", needs=config_parses, loading=True)
def ready_to_load(subject: Subject) -> Iterator[Result]:
    """Tensors are held against a class only if all are listed, and the class is the loader's."""
    if subject.contents.partial:
        yield Undecided("some of its tensors could not be listed")
    elif subject.model.config_fault:
        yield Undecided("its config can't be read")
    elif subject.loader is Loader.TRANSFORMERS and subject.model.config.get("auto_map"):
        yield Undecided("its config names code of its own, which is not run here")
    yield Passed()
