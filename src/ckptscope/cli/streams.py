"""Makes the standard streams safe to write to, whatever the shell has done with them."""

import io
import os
import sys
from contextlib import suppress


class _Remarks(io.TextIOWrapper):
    """A stderr that never fails: that nobody can read a remark must not change an answer."""

    def write(self, text: str) -> int:
        with suppress(OSError):
            return super().write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()


def prepare_streams() -> None:
    """Set stdout and stderr up, or exit if stdout is closed."""
    if sys.platform == "win32":
        from colorama import just_fix_windows_console

        just_fix_windows_console()  # the legacy console ignores ANSI codes until it is asked
    sys.stderr = _open_stderr()
    if sys.stdout is None:
        print(
            "error: stdout is closed\n  hint: send it to a file, or to /dev/null", file=sys.stderr
        )
        sys.exit(2)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Tables are written line by line, which PYTHONUNBUFFERED would make slow.
        sys.stdout.reconfigure(
            errors="backslashreplace", line_buffering=sys.stdout.isatty(), write_through=False
        )


def _open_stderr() -> _Remarks:
    if sys.stderr:
        raw = io.FileIO(sys.stderr.fileno(), "w", closefd=False)
        encoding = sys.stderr.encoding
    else:
        # This also keeps an input file from being given its descriptor.
        raw = io.FileIO(os.devnull, "w")
        encoding = "utf-8"
    return _Remarks(raw, encoding, "backslashreplace", line_buffering=True)
