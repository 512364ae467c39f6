"""The view of `verify-run`."""

from ckptscope.commands.verify_run.command import Run
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import plural
from ckptscope.views.text.common import print_message
from ckptscope.views.text.screen import Facts, Screen, Styled

_LEFT_TO_THE_FILE = ("schema", "status", "artifacts", "audio_chunks", "warnings")


def print_run(screen: Screen, run: Run) -> None:
    if run.report is None:
        screen.line(
            Styled("failed: ", "bold red"),
            f"{plural(len(run.failures), 'failure')}; nothing was written",
        )
        screen.facts([(check, message) for check, message in run.failures], "  ")
    else:
        screen.line(Styled(run.report["status"], "bold green"))
        facts: Facts = [
            (key, _brief(key, value))
            for key, value in run.report.items()
            if key not in _LEFT_TO_THE_FILE and value is not None
        ]
        screen.facts([*facts, ("wrote", " and ".join(run.written))], "  ")
    for warning in run.warnings:
        print_message(screen, Severity.WARNING, warning)


def _brief(key: str, value: object) -> str:
    if key.endswith("sha256"):
        return f"{str(value)[:16]}…"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
