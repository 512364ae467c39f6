"""Declares the flags of `ckptscope history`, and runs it."""

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session

_TARGETS = Argument(
    [shared.CURRENT_FOLDER],
    metavar="[FOLDER | TARGET...]",
    help="A run's folder, or its saves. By default, the current folder.",
    show_default=False,
)
_STRICT = Option(False, "--strict", help="Exit with 1 on a warning too, to alert on it.")


def command(
    *,
    targets: list[str] = _TARGETS,
    quick: bool = shared.QUICK,
    strict: bool = _STRICT,
    state_key: str | None = shared.STATE_KEY,
    jobs: int | None = shared.JOBS,
    cluster: str | None = shared.CLUSTER,
    as_json: bool = shared.JSON,
    as_markdown: bool = shared.MARKDOWN,
) -> None:
    """Check a training run, and find its last good checkpoint.

    \b
    Examples:
      ckptscope history run/
      ckptscope history epoch_*.pth --quick
    """
    from ckptscope.views.text.history import print_history

    session = new_session(jobs, cluster)
    history = ckptscope.history(
        targets, quick=quick, strict=strict, state_key=state_key, session=session
    )
    finish(
        history,
        session,
        as_json,
        lambda screen: print_history(screen, history),
        failures=history.failures,
        as_markdown=as_markdown,
    )
