from typing import Annotated

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    folder: Annotated[
        str,
        Argument(
            metavar="DIR",
            show_default=False,
            help="The folder to verify. By default, the current one.",
        ),
    ] = ".",
    against: Annotated[
        str | None,
        Option(
            metavar="FILE|hf://REPO",
            help="A hash record, checksum list or hub repository. By default, DIR/SHA256SUMS.",
        ),
    ] = None,
    jobs: shared.Jobs = None,
    as_json: shared.AsJson = False,
) -> None:
    """Hold a folder against recorded or published hashes.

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
