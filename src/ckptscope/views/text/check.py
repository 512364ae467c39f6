"""The view of `check`."""

from collections.abc import Iterable

from ckptscope.commands.check.command import Check, Checked
from ckptscope.core.findings import Finding, Severity, Verdict
from ckptscope.views.text import common
from ckptscope.views.text.screen import Facts, Screen, Styled, bold, dim

VERDICT_COLOURS = {
    Verdict.PASS: "bold green",
    Verdict.WARN: "bold yellow",
    Verdict.FAIL: "bold red",
}


def print_check(screen: Screen, check: Check, verbose: bool = False) -> None:
    """Of several checkpoints each gets a line and its faults, unless `verbose`."""
    if len(check.checkpoints) + len(check.failures) == 1 or verbose:
        for position, checked in enumerate(check.checkpoints):
            if position:
                screen.line()
            _print_verdict(screen, checked, checked.manifest.findings)
            _print_evidence(screen, checked)
    else:
        for checked in check.worst_first:
            faults = [
                item for item in checked.manifest.findings if item.severity is not Severity.NOTE
            ]
            _print_verdict(screen, checked, faults)
    if len(check.checkpoints) + len(check.failures) > 1:
        screen.line()
        screen.text(bold(_tally(check)))
        if not verbose and (partly := sum(bool(item.not_checked) for item in check.checkpoints)):
            screen.text(
                dim(f"In {partly:,} of them something was not checked; --verbose says what.")
            )


def _tally(check: Check) -> str:
    counts = check.tally
    tally = {
        "passed": counts[Verdict.PASS],
        "with warnings": counts[Verdict.WARN],
        "failed": counts[Verdict.FAIL],
        "could not be read": len(check.failures),
    }
    return ", ".join(f"{count:,} {words}" for words, count in tally.items() if count)


def _print_verdict(screen: Screen, checked: Checked, findings: Iterable[Finding]) -> None:
    path = checked.manifest.path
    screen.line(Styled(checked.verdict.upper(), VERDICT_COLOURS[checked.verdict]), "  ", bold(path))
    shown = [
        item._replace(message=item.message.removeprefix(f"{path}: "))
        for item in findings
        if item.code != "not-checked"
    ]
    common.print_findings(screen, shown, "  ")


def _print_evidence(screen: Screen, checked: Checked) -> None:
    path = checked.manifest.path
    unchecked = [
        text.removeprefix(f"{path}: ").replace(f"{path} ", "it ", 1) for text in checked.not_checked
    ]
    facts: Facts = []
    for label, texts in (("checked", checked.checked or ["nothing"]), ("not checked", unchecked)):
        facts += [("" if position else label, text) for position, text in enumerate(texts)]
    screen.facts(facts, "  ")
