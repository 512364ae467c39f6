"""Prints the result of `hash`, as lines that `sha256sum -c` accepts."""

import os
import sys

from ckptscope.commands.hash import HashRecord
from ckptscope.views.text.screen import Screen

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def print_hashes(screen: Screen, record: HashRecord) -> None:
    """Print each file's hash and path."""
    is_piped = screen.width is None and screen.stream is sys.stdout
    for file in record.files:
        line = _checksum_line(file.path, file.sha256)
        if is_piped:
            # Only with the name's own bytes will `sha256sum -c` find the file.
            screen.stream.buffer.write(os.fsencode(line) + b"\n")
        else:
            screen.line(line)


def _checksum_line(path: str, sha256: str) -> str:
    """Return a line in GNU's format, where a leading backslash says that the name has escapes."""
    escaped = path.translate(_ESCAPES)
    if escaped == path:
        return f"{sha256}  {path}"
    return f"\\{sha256}  {escaped}"
