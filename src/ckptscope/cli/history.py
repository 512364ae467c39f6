from typing import Annotated

from typer import Argument

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    targets: Annotated[
        list[str] | None,
        Argument(
            metavar="[FOLDER | TARGET...]",
            help="A run's folder, or its saves. By default, the current folder.",
        ),
    ] = None,
    quick: shared.Quick = False,
    state_key: shared.StateKey = None,
    jobs: shared.Jobs = None,
    cluster: shared.Cluster = None,
    as_json: shared.AsJson = False,
    as_markdown: shared.AsMarkdown = False,
) -> None:
    """See a training run, and find its last good checkpoint.

    \b
    Examples:
      ckptscope history run/
      ckptscope history epoch_*.pth --quick
    """
    from ckptscope.views.text.history import print_history

    session = new_session(jobs, cluster)
    history = ckptscope.history(targets or ".", quick=quick, state_key=state_key, session=session)
    finish(
        history,
        session,
        as_json,
        lambda screen: print_history(screen, history),
        failures=history.failures,
        as_markdown=as_markdown,
    )
