from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    targets: shared.Targets = None,
    revision: Annotated[
        str | None, Option(metavar="TEXT", help="The model's revision, for the --json record.")
    ] = None,
    jobs: shared.Jobs = None,
    cluster: shared.Cluster = None,
    as_json: shared.AsJson = False,
) -> None:
    """Print SHA-256 lines that `sha256sum -c` accepts.

    \b
    Examples:
      ckptscope hash model/ > model/SHA256SUMS
      ckptscope hash model/ --json --revision v1.2 > model.hashes.json
    """
    from ckptscope.views.text.hash import print_hashes

    session = new_session(jobs, cluster)
    record = ckptscope.hash(targets or ".", revision=revision, session=session)
    finish(
        record,
        session,
        as_json,
        lambda screen: print_hashes(screen, record),
        failures=record.failures,
    )
