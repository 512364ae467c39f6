"""The views of `hash` and `verify`."""

import os
from collections import Counter

from ckptscope.commands.hash import HashRecord
from ckptscope.commands.verify import Verification
from ckptscope.views.text.screen import Screen, Styled, dim

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
_STYLES = {
    "ok": "green",
    "missing": "bold red",
    "mismatch": "bold red",
    "extra": "yellow",
    "not-downloaded": "dim",
}


def print_hashes(screen: Screen, record: HashRecord) -> None:
    """In GNU's format, where a leading backslash says that the name has escapes."""
    for path, _, sha256 in record.files:
        escaped = path.translate(_ESCAPES)
        line = "\\" * (escaped != path) + f"{sha256}  {escaped}"
        if screen.width is None:  # the name's own bytes, or `sha256sum -c` won't find the file
            screen.stream.buffer.write(os.fsencode(line) + b"\n")
        else:
            screen.line(line)


def print_verification(screen: Screen, verification: Verification) -> None:
    counts = Counter(file.status for file in verification.files)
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
