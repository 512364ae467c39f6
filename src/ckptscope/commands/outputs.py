"""Turns the output that a user names into a local path."""

import os
from pathlib import Path

from ckptscope.core.errors import UsageError
from ckptscope.sources.session import Target


def local_output(output: Target) -> Path:
    """Return an output's path. Raise UsageError for a URL, which `Path` would take for folders."""
    named = os.fspath(output)
    if "://" in named:
        raise UsageError("the output is a URL", "write to a local file, and upload that")
    return Path(named)
