"""Prints the result of `verify-run`: the report's main figures, or what failed."""

from ckptscope.commands.verify_run.command import Run
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import plural
from ckptscope.views.text.findings import print_message
from ckptscope.views.text.screen import Facts, Screen, Styled

_KEYS_NOT_PRINTED = ("schema", "status", "artifacts", "audio_chunks", "warnings")


def print_run(screen: Screen, run: Run) -> None:
    """Print a run's status and figures, or its failures, and then any warnings."""
    if run.report is None:
        count = plural(len(run.failures), "failure")
        screen.line(Styled("failed: ", "bold red"), f"{count}; nothing was written")
        screen.facts([(failure.check, failure.message) for failure in run.failures], "  ")
    else:
        screen.line(Styled(run.report["status"], "bold green"))
        facts: Facts = [
            (key, _value_text(key, value))
            for key, value in run.report.items()
            if key not in _KEYS_NOT_PRINTED and value is not None
        ]
        screen.facts([*facts, ("wrote", " and ".join(run.written))], "  ")
    for warning in run.warnings:
        print_message(screen, Severity.WARNING, warning)


def _value_text(key: str, value: object) -> str:
    if key.endswith("sha256"):
        return f"{str(value)[:16]}…"
    if isinstance(value, float):
        return f"{value:.6g}"
    return str(value)
