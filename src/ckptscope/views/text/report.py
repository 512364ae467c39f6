"""The view of `report` in a terminal."""

from ckptscope.commands.report import Report
from ckptscope.views.text.check import VERDICT_COLOURS
from ckptscope.views.text.diff import tally_words
from ckptscope.views.text.screen import Screen, Styled, bold


def print_report(screen: Screen, report: Report) -> None:
    compared = (
        "".join(f" · {words}" for words in tally_words(report.comparison))
        if report.comparison
        else ""
    )
    screen.line(
        bold(f"Wrote {report.output}"),
        " · ",
        Styled(report.verdict.upper(), VERDICT_COLOURS[report.verdict]),
        compared,
    )
