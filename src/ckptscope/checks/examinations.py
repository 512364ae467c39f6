"""Everything that `check` does to one checkpoint, in order."""

from collections.abc import Iterator
from importlib import import_module

from ckptscope.checks.companions import check_companions
from ckptscope.checks.config.audit import audit_config
from ckptscope.checks.subject import Subject
from ckptscope.checks.tokenizer import audit_tokenizer
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Outcome, finding
from ckptscope.core.rules import rules_in, run_rules
from ckptscope.formats.declaration import ConventionName
from ckptscope.layouts.discovery import TRAINER_STATE
from ckptscope.layouts.names import loader_name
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
    yield check_companions(checkpoint)
    yield _run(subject, "adapter")
    if not checkpoint.model.adapter:
        yield from _audit(checkpoint, quick, session)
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


def _audit(checkpoint: Checkpoint, quick: bool, session: Session) -> Iterator[Outcome]:
    """The model against what describes it. A config is only for the file that a loader takes."""
    label = checkpoint.manifest.path
    has_weights = checkpoint.contents.tensors and checkpoint.format.has_values
    if not has_weights or TRAINER_STATE.fullmatch(checkpoint.companions.file_name):
        return
    if checkpoint.model.config_fault:  # the manifest's findings say so already
        return
    if reason := _why_no_audit(checkpoint):
        message = f"{label}: its config and tokenizer, since {reason}"
        yield Outcome([], [finding("not-checked", message)])
        return
    yield audit_config(checkpoint, quick, session)
    try:
        yield audit_tokenizer(checkpoint)
    except DamageError as error:
        message = f"{label}: its tokenizer, since one of its files can't be read"
        yield Outcome([], [error.finding, finding("not-checked", message)])


def _why_no_audit(checkpoint: Checkpoint) -> str | None:
    contents, companions = checkpoint.contents, checkpoint.companions
    has_empty_tensors = any(item.code == "empty-tensors" for item in checkpoint.manifest.findings)
    if contents.partial or contents.promised or has_empty_tensors:
        return "some tensors are missing"
    if checkpoint.format.convention is ConventionName.LLAMA_CPP:
        return None
    if "config.json" in companions.forbidden:
        return "the server refuses access to config.json, if it has one"
    if not checkpoint.model.config:
        return "no config.json lies beside it"
    if not loader_name(companions.file_name):
        return "no loader would take this file for the config's model"
    return None
