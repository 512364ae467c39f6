"""The view of `hash`."""

import os
import sys

from ckptscope.commands.hash import HashRecord
from ckptscope.views.text.screen import Screen

_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})


def print_hashes(screen: Screen, record: HashRecord) -> None:
    """In GNU's format, where a leading backslash says that the name has escapes."""
    for path, _, sha256 in record.files:
        escaped = path.translate(_ESCAPES)
        line = "\\" * (escaped != path) + f"{sha256}  {escaped}"
        if (
            screen.width is None and screen.stream is sys.stdout
        ):  # the name's own bytes, or `sha256sum -c` won't find the file
            screen.stream.buffer.write(os.fsencode(line) + b"\n")
        else:
            screen.line(line)
