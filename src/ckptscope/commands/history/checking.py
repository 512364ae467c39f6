"""Finds what `check` would find in the files of one save."""

from collections.abc import Iterator

from ckptscope.checks.registry import examine
from ckptscope.checks.subject import Subject
from ckptscope.commands.check.command import check
from ckptscope.commands.check.components import component_findings
from ckptscope.commands.history.saves import OpenSave
from ckptscope.core.errors import DamageError
from ckptscope.core.findings import Finding
from ckptscope.layouts.layout import Composite
from ckptscope.layouts.pipelines import pipeline_at
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.sources.session import Session


def check_save(save: OpenSave, quick: bool, session: Session) -> list[Finding]:
    """Return the findings on all of a save's files. Raise AccessError if one can't be fetched."""
    findings = list(save.faults)
    for checkpoint in save.files.values():
        if checkpoint.composite:
            findings += _check_components(checkpoint.composite, quick, session)
        else:
            findings += _check_file(checkpoint, quick, session)
    if save.progress.step in (0, 1):  # a warm-up's first step has no learning rate
        findings = [item for item in findings if item.code != "untrained-adapter"]
    # A missing later save is not this one's fault.
    return [item for item in findings if item.code != "stale-pointer"]


def _check_file(checkpoint: Checkpoint, quick: bool, session: Session) -> list[Finding]:
    try:
        return examine(Subject(checkpoint, session, quick)).findings
    except DamageError as error:
        return [error.finding]


def _check_components(composite: Composite, quick: bool, session: Session) -> Iterator[Finding]:
    """Check each component against its own config. The folder itself may hold other saves too."""
    if pipeline := pipeline_at(composite.folder):
        yield from (item for _, item in component_findings(pipeline))
    for name, file in composite.components.items():
        target = file.parent if composite.is_pipeline else file
        result = check(target, quick=quick, session=session)
        for error in result.failures:
            if not isinstance(error, DamageError):
                raise error
            yield error.finding
        for checked in result.checkpoints:
            yield from (item.in_component(name) for item in checked.manifest.findings)
