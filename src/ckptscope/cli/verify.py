"""Declares the flags of `ckptscope verify`, and runs it."""

from typing import Annotated

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    *,
    folder: Annotated[
        str,
        Argument(
            metavar="DIR",
            show_default=False,
            help="The folder to verify. By default, the current one.",
        ),
    ] = shared.CURRENT_FOLDER,
    against: Annotated[
        str | None,
        Option(
            metavar="FILE|hf://REPO",
            help="A hash record, checksum list or hub repository. By default, DIR/SHA256SUMS.",
        ),
    ] = None,
    jobs: int | None = shared.JOBS,
    as_json: bool = shared.JSON,
) -> None:
    """Check a folder's files against recorded or published hashes.

    \b
    Examples:
      ckptscope verify model/
      ckptscope verify model/ --against model.hashes.json
      ckptscope verify gpt2/ --against hf://openai-community/gpt2
    """
    from ckptscope.views.text.verify import print_verification

    session = new_session(jobs)
    verification = ckptscope.verify(folder, against=against, session=session)
    finish(verification, session, as_json, lambda screen: print_verification(screen, verification))
