"""Everything that `check` does to one checkpoint, in order."""

from collections.abc import Iterator
from importlib import import_module

from ckptscope.checks.subject import Subject
from ckptscope.core.findings import Outcome
from ckptscope.core.rules import rules_in, run_rules
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.sources.session import Session


def examine(
    checkpoint: Checkpoint, quick: bool, session: Session, base: Checkpoint | None = None
) -> Iterator[Outcome]:
    """With `quick`, no tensor's values are read but those of a few tiny ones.

    `base` is the model that an adapter must fit.
    """
    contents = checkpoint.contents
    if checkpoint.manifest.unreadable:
        return
    subject = Subject(checkpoint, session, quick, base)
    yield _run(subject, "files", "absent_weights", "quantization")
    config = ["config.layers", "config.sizes", "config.vocabulary", "config.ends", "config.audit"]
    yield _run(subject, "companions", "adapter", *config, "tokenizer")
    yield _run(subject, "quick")
    if not quick:
        yield _run(subject, "non_finite", "zeros", "scales", "unread", "checksums")
    if checkpoint.format.check and contents.main:
        yield checkpoint.format.check(checkpoint.store.open(contents.main), contents, quick)


def _run(subject: Subject, *modules: str) -> Outcome:
    rules = []
    for name in modules:
        rules += rules_in(vars(import_module(f"ckptscope.checks.{name}")))
    return Outcome(*run_rules(rules, subject, subject.path))
