"""Prints `check`'s verdicts, with the findings and the evidence for each."""

from collections.abc import Iterable, Sequence

from ckptscope.commands.check.command import Check, Checked
from ckptscope.core.findings import NOT_CHECKED, Finding, Verdict
from ckptscope.views.text.findings import print_findings
from ckptscope.views.text.screen import Facts, Screen, Styled, bold, dim

VERDICT_COLOURS = {
    Verdict.PASS: "bold green",
    Verdict.WARN: "bold yellow",
    Verdict.FAIL: "bold red",
}
_INDENT = "  "


def print_check(screen: Screen, check: Check, verbose: bool = False) -> None:
    """Print the verdicts. Of several checkpoints each gets only its faults, unless `verbose`."""
    is_one_target = len(check.checkpoints) + len(check.failures) <= 1
    if is_one_target:
        _print_in_full(screen, check.checkpoints)
    elif verbose:
        _print_in_full(screen, check.checkpoints)
        _print_tally(screen, check)
    else:
        for checked in check.worst_first:
            _print_verdict(screen, checked, checked.faults)
        _print_tally(screen, check)
        if partly := sum(bool(checked.not_checked) for checked in check.checkpoints):
            remark = f"In {partly:,} of them something was not checked; --verbose says what."
            screen.text(dim(remark))


def _print_in_full(screen: Screen, checkpoints: Iterable[Checked]) -> None:
    for position, checked in enumerate(checkpoints):
        if position:
            screen.line()
        findings = checked.manifest.findings
        _print_verdict(screen, checked, [item for item in findings if item.code != NOT_CHECKED])
        not_checked = [item.brief for item in findings if item.code == NOT_CHECKED]
        facts = _labelled("checked", checked.checked or ["nothing"])
        facts += _labelled("not checked", not_checked)
        screen.facts(facts, _INDENT)


def _print_verdict(screen: Screen, checked: Checked, findings: Iterable[Finding]) -> None:
    verdict = Styled(checked.verdict.upper(), VERDICT_COLOURS[checked.verdict])
    screen.line(verdict, "  ", bold(checked.manifest.path))
    print_findings(screen, findings, _INDENT, brief=True)


def _labelled(label: str, lines: Sequence[str]) -> Facts:
    """Return the lines as facts, with the label beside the first."""
    facts: Facts = [(label, line) for line in lines[:1]]
    facts += [("", line) for line in lines[1:]]
    return facts


def _print_tally(screen: Screen, check: Check) -> None:
    counts = {
        "passed": check.tally[Verdict.PASS],
        "with warnings": check.tally[Verdict.WARN],
        "failed": check.tally[Verdict.FAIL],
        "could not be read": len(check.failures),
    }
    screen.line()
    screen.text(bold(", ".join(f"{count:,} {words}" for words, count in counts.items() if count)))
