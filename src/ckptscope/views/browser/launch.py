"""Runs `browse`: opens a model, and starts the browser on it."""

import os
import sys
from typing import Unpack

from ckptscope.commands.browse import Explorer
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.errors import UsageError
from ckptscope.loading.opening import open_readable
from ckptscope.loading.options import Options, loading, session_of
from ckptscope.loading.targets import locate
from ckptscope.sources.session import Target


@checked_arguments
def browse(
    target: Target = ".", *, against: Target | None = None, **options: Unpack[Options]
) -> None:
    """Move through a model's tensors and values in the terminal, until the user quits.

    Args:
        target: The model: a file, folder, URL or `hf://owner/repo`.
        against: Another model. The tensors that differ from it are marked.
        **options: The keywords that all commands take, such as `state_key` and `include`.

    Raises:
        UsageError: There is no terminal.
        CkptscopeError: A model can't be found or read.
    """
    if not _has_terminal():
        raise UsageError(
            "browse needs a terminal", "`ckptscope tree` and `ckptscope report` work without one"
        )
    from ckptscope.views.browser.app import Browser

    if against:
        locate(against, session_of(options))  # so that a mistyped path fails at once
    with open_readable(target, loading(options, seek_companions=True)) as checkpoint:
        Browser(Explorer(checkpoint, target, against, options)).run()


def _has_terminal() -> bool:
    if sys.stdin is None or os.environ.get("TERM") == "dumb":
        return False
    return sys.stdin.isatty() and sys.stdout.isatty()
