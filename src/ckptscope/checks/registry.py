"""Lists the modules that declare `check`'s rules, and runs those rules on a checkpoint."""

from importlib import import_module

from ckptscope.checks.subject import Subject
from ckptscope.core.rules import Report, Rule, rules_in, run_rules

# In the order in which their results are shown. Every rule that a module declares is run.
MODULES = (
    "files",
    "absent_weights",
    "quantization",
    "companions",
    "adapter",
    "config.layers",
    "config.sizes",
    "config.vocabulary",
    "config.ends",
    "config.audit",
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


def examine(subject: Subject) -> Report:
    """Run every rule on a checkpoint. If nothing of it could be read, its manifest says why."""
    if subject.checkpoint.manifest.unreadable:
        return Report([], [])
    return run_rules(check_rules(subject.quick), subject, subject.path)
