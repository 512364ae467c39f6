"""The view of `check`."""

from ckptscope.commands.check import Check, Checked
from ckptscope.model.findings import Verdict
from ckptscope.views.text import common
from ckptscope.views.text.screen import Facts, Screen, Styled, bold

_COLOURS = {Verdict.PASS: "bold green", Verdict.WARN: "bold yellow", Verdict.FAIL: "bold red"}


def print_check(screen: Screen, check: Check) -> None:
    for position, checked in enumerate(check.checkpoints):
        if position:
            screen.line()
        _print_verdict(screen, checked)
    if len(check.checkpoints) + len(check.failures) > 1:
        counts = check.tally
        tally = {
            "passed": counts[Verdict.PASS],
            "with warnings": counts[Verdict.WARN],
            "failed": counts[Verdict.FAIL],
            "could not be read": len(check.failures),
        }
        screen.line()
        screen.text(
            bold(", ".join(f"{count:,} {words}" for words, count in tally.items() if count))
        )


def _print_verdict(screen: Screen, checked: Checked) -> None:
    path = checked.manifest.path
    screen.line(Styled(checked.verdict.upper(), _COLOURS[checked.verdict]), "  ", bold(path))
    findings = [
        item._replace(message=item.message.removeprefix(f"{path}: "))
        for item in checked.manifest.findings
        if item.code != "not-checked"
    ]
    common.print_findings(screen, findings, "  ")
    unchecked = [
        text.removeprefix(f"{path}: ").replace(f"{path} ", "it ", 1) for text in checked.not_checked
    ]
    facts: Facts = []
    for label, texts in (("checked", checked.checked or ["nothing"]), ("not checked", unchecked)):
        facts += [("" if position else label, text) for position, text in enumerate(texts)]
    screen.facts(facts, "  ")
