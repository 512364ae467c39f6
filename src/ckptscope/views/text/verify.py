"""Prints the result of `verify`: each file's status, and then the verdict."""

from ckptscope.commands.verify import FileStatus, Verification
from ckptscope.views.text.screen import Screen, Styled, dim

_STYLES = {
    FileStatus.OK: "green",
    FileStatus.MISSING: "bold red",
    FileStatus.MISMATCH: "bold red",
    FileStatus.EXTRA: "yellow",
    FileStatus.NOT_DOWNLOADED: "dim",
}


def print_verification(screen: Screen, verification: Verification) -> None:
    """Print whether each file has its recorded hash, and the count of each status."""
    counts = verification.tally
    margin = max(map(len, counts)) + 2
    for file in verification.files:
        screen.line(Styled(file.status.ljust(margin), _STYLES[file.status]), file.path)
        if file.reason:
            screen.paragraph(" " * (margin + 2), dim(file.reason))

    tally = ", ".join(f"{counts[status]:,} {status}" for status in _STYLES if counts[status])
    summary = f"{tally}, against {verification.against}"
    if verification.revision:
        summary += f" at {verification.revision}"
    screen.line()
    if verification.ok:
        screen.paragraph(Styled("verified: ", "bold green"), summary, 2)
    else:
        screen.paragraph(Styled("failed: ", "bold red"), summary, 2)
