"""Lists the modules that declare `check`'s rules, and runs those rules on a checkpoint."""

from importlib import import_module
from typing import NamedTuple

from ckptscope.checks.loading.answer import Answer, answer_of, as_errors, with_refusals
from ckptscope.checks.loading.model_classes import own_names
from ckptscope.checks.subject import Subject
from ckptscope.core.findings import Finding
from ckptscope.core.rules import Report, Rule, rules_in, run_rules

# In the order in which their results are shown. Every rule that a module declares is run.
MODULES = (
    "files",
    "loading.files",
    "loading.configs",
    "loading.quantization.rules",
    "loading.model_classes",
    "loading.generation",
    "loading.unusual",
    "loading.sentence_transformers",
    "loading.llama_cpp",
    "loading.peft.rules",
    "absent_weights",
    "quantization",
    "companions",
    "adapter",
    "siblings",
    "stated",
    "tokenizer",
    "quick",
    "non_finite",
    "zeros",
    "scales",
    "unread",
    "checksums",
    "ggml",
    "graph",
)
# These import NumPy, and all their rules read values. So --quick leaves them out, and the rule in
# `quick` says so. Elsewhere, a rule that reads values declares that it needs that one.
_READING_VALUES = ("non_finite", "zeros", "scales", "unread", "checksums")


def check_rules(quick: bool = False) -> list[Rule[Subject]]:
    """Return the rules for one checkpoint, in order."""
    rules = []
    for name in MODULES:
        if not (quick and name in _READING_VALUES):
            rules += rules_in(vars(import_module(f"ckptscope.checks.{name}")))
    return rules


class Examination(NamedTuple):
    """All that is known of one checkpoint.

    Attributes:
        checked: What passed, in words.
        findings: Those of its readers, and of the rules.
        answer: Whether it loads.
        is_unanswered: Whether a flag asked a question that could not be answered.
    """

    checked: list[str]
    findings: list[Finding]
    answer: Answer
    is_unanswered: bool = False


def examine(subject: Subject) -> Examination:
    """Run every rule on a checkpoint. If nothing of it could be read, its manifest says why."""
    manifest = subject.checkpoint.manifest
    report = Report([], [])
    if not manifest.unreadable:
        report = run_rules(check_rules(subject.quick), subject, subject.path)

    if subject.loader is None:
        answer = Answer(None, None, why_not_known=subject.choice.reason)
        findings = [*manifest.findings, *report.findings]
        return Examination(report.checked, findings, answer, report.is_unanswered)

    findings = as_errors([*with_refusals(manifest), *report.findings])
    if any(item.rule == own_names.id for item in findings):  # which says all that this note does
        findings = [item for item in findings if item.code != "wrapper-prefix"]
    answer = answer_of(subject.loader, report._replace(findings=findings))
    is_unanswered = report.is_unanswered or (bool(subject.asked_loader) and answer.loads is None)
    return Examination(report.checked, findings, answer, is_unanswered)
