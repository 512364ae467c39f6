"""`browse`: a model in the terminal, to move through."""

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
    """Returns when the user quits. Raises UsageError where there is no terminal."""
    if (
        not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())
        or os.environ.get("TERM") == "dumb"
    ):
        raise UsageError(
            "browse needs a terminal", "`ckptscope tree` and `ckptscope report` work without one"
        )
    from ckptscope.views.browser.app import Browser

    if against:
        locate(against, session_of(options))  # a mistyped path is an error now, and no remark later
    with open_readable(target, loading(options, seek_companions=True)) as checkpoint:
        Browser(Explorer(checkpoint, against, options)).run()
