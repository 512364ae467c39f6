"""Lists the modules that declare `check`'s rules, and runs those rules on a checkpoint."""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import NamedTuple

from ckptscope.checks import fixes
from ckptscope.checks.loading.answer import Answer, answer_of, as_errors, with_refusals
from ckptscope.checks.loading.loaders import LIBRARIES
from ckptscope.checks.loading.model_classes import own_names
from ckptscope.checks.subject import Subject
from ckptscope.core.findings import Finding
from ckptscope.core.rules import Report, Rule, rules_in, run_rules
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.names import leading_wrappers
from ckptscope.sources.session import Session

# In the order in which their results are shown. Every rule that a module declares is run.
MODULES = (
    "files",
    "ranks",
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
    "position_ids",
    "tokenizer",
    "tokenizer_config",
    "vocabulary",
    "chat",
    "quick",
    "untrained_tokens",
    "non_finite",
    "replicas",
    "zeros",
    "scales",
    "unread",
    "checksums",
    "ggml",
    "graph",
    "graph_data",
    "older_loaders",
)
# These import NumPy, and all their rules read values. So --quick leaves them out, and the rule in
# `quick` says so. Elsewhere, a rule that reads values declares that it needs that one.
_READING_VALUES = (
    "untrained_tokens", "non_finite", "replicas", "zeros", "scales", "unread", "checksums",
)  # fmt: skip
_LIKE_MODULES = ("like.settings", "like.tensors")  # which only --like imports


def check_rules(quick: bool = False) -> list[Rule[Subject]]:
    """Return the rules for one checkpoint, in order."""
    return _rules_of(name for name in MODULES if not (quick and name in _READING_VALUES))


def like_rules() -> list[Rule[Subject]]:
    """Return the rules that compare a release with its base, in order."""
    return _rules_of(_LIKE_MODULES)


def _rules_of(module_names: Iterable[str]) -> list[Rule[Subject]]:
    modules = (import_module(f"ckptscope.checks.{name}") for name in module_names)
    return [item for module in modules for item in rules_in(vars(module))]


class Examination(NamedTuple):
    """All that is known of one checkpoint.

    Attributes:
        checked: What passed, in words.
        findings: Those of its readers, and of the rules.
        answer: Whether it loads.
        unanswered: What the rules that `--base` or `--like` asked for have skipped.
        must_load: Whether `--for` asked if it loads.
    """

    checked: list[str]
    findings: list[Finding]
    answer: Answer
    unanswered: tuple[Finding, ...] = ()
    must_load: bool = False


def examine(subject: Subject) -> Examination:
    """Run every rule on a checkpoint. If nothing of it could be read, its manifest says why."""
    manifest = subject.checkpoint.manifest
    report = Report([], [])
    if not manifest.unreadable:
        rules = check_rules(subject.quick)
        if subject.like:
            rules += like_rules()
        report = run_rules(rules, subject, subject.path)

    if subject.loader is None:
        answer = Answer(None, None, why_not_known=subject.choice.reason)
        findings = [*map(partial(_with_fix, subject), manifest.findings), *report.findings]
        return Examination(report.checked, findings, answer, report.unanswered)

    findings = as_errors([*with_refusals(manifest), *report.findings])
    if any(item.rule == own_names.id for item in findings):  # which says all that this note does
        findings = [item for item in findings if item.code != "wrapper-prefix"]
    answer = answer_of(subject.loader, report._replace(findings=findings))
    return Examination(
        report.checked, findings, answer, report.unanswered, bool(subject.asked_loader)
    )


def _with_fix(subject: Subject, finding: Finding) -> Finding:
    """Return a finding of the headers; with its command, if it is that all names have a prefix."""
    if finding.code != "wrapper-prefix" or finding.tensors:  # which it lists if only some have it
        return finding
    first, *_ = subject.model.weights
    flags = ("--strip-prefix", leading_wrappers(first.name))
    return finding._replace(fix=fixes.convert_file(subject.checkpoint, *flags))


def answer_on_base(base: Checkpoint, session: Session) -> Answer | None:
    """Return whether a base loads, if it is one that peft may be given."""
    subject = Subject(base, session, quick=True)
    if subject.loader not in LIBRARIES:
        return None
    return examine(subject).answer
