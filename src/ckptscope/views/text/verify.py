"""The view of `verify`."""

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
    counts = verification.tally
    margin = max(map(len, counts)) + 2
    for file in verification.files:
        screen.line(Styled(file.status.ljust(margin), _STYLES[file.status]), file.path)
        if file.reason:
            screen.paragraph(" " * (margin + 2), dim(file.reason))
    tally = ", ".join(f"{counts[status]:,} {status}" for status in _STYLES if counts[status])
    revision = f" at {verification.revision}" if verification.revision else ""
    verdict = (
        Styled("verified: ", "bold green") if verification.ok else Styled("failed: ", "bold red")
    )
    screen.line()
    screen.paragraph(verdict, f"{tally}, against {verification.against}{revision}", 2)
