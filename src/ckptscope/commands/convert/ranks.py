"""Keeps a conversion from writing one rank's pieces, or ranks that don't belong together."""

from ckptscope.core.errors import DamageError, UsageError
from ckptscope.core.findings import Severity
from ckptscope.core.rules import rules_in, run_rules
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.sources.session import Session
from ckptscope.transforms.messages import Messages, WarningCode

_CODES_OF_PIECES = ("one-rank", "flat-parameters")


def refuse_pieces(checkpoint: Checkpoint) -> None:
    """Raise UsageError if a selected tensor is not the whole of what its name says."""
    selected = set(checkpoint.keys())
    for finding in checkpoint.manifest.findings:
        if finding.code in _CODES_OF_PIECES and not selected.isdisjoint(finding.tensors):
            raise UsageError(finding.message, finding.hint)


def check_ranks(
    checkpoint: Checkpoint, dry_run: bool, session: Session, messages: Messages
) -> None:
    """Warn of replicas that differ. Raise DamageError if they show ranks of different saves."""
    if "ranks" not in checkpoint.contents.details:
        return
    from ckptscope.checks import ranks, replicas
    from ckptscope.checks.subject import Subject

    for finding in checkpoint.manifest.findings:
        if finding.rule == "last-rank-present":
            messages.note(f"not checked: {finding.brief}; --config would show it")
    rules = rules_in(vars(ranks))
    if not dry_run:
        rules += rules_in(vars(replicas))
    subject = Subject(checkpoint, session)
    for finding in run_rules(rules, subject, subject.path).findings:
        if finding.is_damage:
            raise DamageError(finding)
        if finding.severity is not Severity.NOTE:
            messages.warn(WarningCode.FINDING, finding.message)
