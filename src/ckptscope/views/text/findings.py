"""Prints findings and other messages, each with its severity and its hint."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from ckptscope.core.findings import Finding, Severity, collapsed
from ckptscope.views.text.screen import Screen, Styled, dim

_COLOURS = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "cyan"}
_MOST_OF_A_CODE = 10
_ANY_VALUE = "a value"


def print_message(
    screen: Screen, severity: Severity, message: str, hint: str = "", indent: str = ""
) -> None:
    """Print an error, a warning or a note, and its hint if it has one."""
    screen.paragraph(Styled(f"{indent}{severity}: ", _COLOURS[severity]), message, len(indent) + 2)
    if hint:
        screen.paragraph(dim(f"{indent}  hint: "), dim(hint), len(indent) + 4)


def print_findings(
    screen: Screen,
    findings: Iterable[Finding],
    indent: str = "",
    brief: bool = False,
    each: bool = False,
) -> None:
    """Print findings. A remedy is given once for a run of them, and a flood of one kind is counted.

    With `brief`, they leave out their checkpoint's path, which a heading has given. With `each`,
    all are printed one by one, and not as their summaries.
    """
    listed = list(findings) if each else collapsed(findings)
    totals = Counter(finding.code for finding in listed)
    seen = Counter[str]()
    for finding, following in zip_longest(listed, listed[1:]):
        code = finding.code
        seen[code] += 1
        hint = finding.hint
        if following and following.hint == hint:
            hint = ""
        if each or seen[code] <= _MOST_OF_A_CODE:
            message = finding.brief if brief else finding.message
            if finding.setting and screen.shown(finding.setting, _ANY_VALUE) != _ANY_VALUE:
                message = f"{finding.setting} differs from the base's"  # its value is a secret
            screen.start_finding(finding)
            print_message(screen, finding.severity, f"{message} [{code}]", hint, indent)
            if finding.fix and not (following and following.fix == finding.fix):
                _print_fix(screen, finding.fix, indent)
        elif seen[code] == totals[code]:
            more = f"{totals[code] - _MOST_OF_A_CODE:,} more like these; --json lists them all"
            print_message(screen, finding.severity, more, hint, indent)


def _print_fix(screen: Screen, arguments: Sequence[str], indent: str) -> None:
    """Print a command on one line, so that it can be pasted into a POSIX shell."""
    import shlex

    command = shlex.join(["ckptscope", *arguments])
    if not command.isprintable():  # it would be shown as other characters than it has
        command = "its command has unprintable text; --json gives it"
    screen.line(dim(f"{indent}  fix: "), command)


def without_notes(findings: Iterable[Finding]) -> list[Finding]:
    """Return the errors and warnings among these findings."""
    return [finding for finding in findings if finding.severity is not Severity.NOTE]
