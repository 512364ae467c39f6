"""Prints the line that `report` leaves in the terminal: where the page is, and its verdict."""

from ckptscope.commands.report import Report
from ckptscope.views.text.check import VERDICT_COLOURS
from ckptscope.views.text.diff import tally_words
from ckptscope.views.text.screen import Screen, Styled, bold


def print_report(screen: Screen, report: Report) -> None:
    """Print the page's path, the verdict, and the counts of a comparison if there was one."""
    verdict = Styled(report.verdict.upper(), VERDICT_COLOURS[report.verdict])
    counts = []
    if report.comparison:
        counts = [f" · {words}" for words in tally_words(report.comparison)]
    screen.line(bold(f"Wrote {report.output}"), " · ", verdict, *counts)
