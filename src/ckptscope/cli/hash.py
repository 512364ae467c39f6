"""Declares the flags of `ckptscope hash`, and runs it."""

from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    *,
    targets: list[str] = shared.TARGETS,
    revision: Annotated[
        str | None, Option(metavar="TEXT", help="The model's revision, for the --json record.")
    ] = None,
    jobs: int | None = shared.JOBS,
    cluster: str | None = shared.CLUSTER,
    as_json: bool = shared.JSON,
) -> None:
    """Print SHA-256 lines that `sha256sum -c` accepts.

    \b
    Examples:
      ckptscope hash model/ > model/SHA256SUMS
      ckptscope hash model/ --json --revision v1.2 > model.hashes.json
    """
    from ckptscope.views.text.hash import print_hashes

    session = new_session(jobs, cluster)
    record = ckptscope.hash(targets, revision=revision, session=session)
    finish(
        record,
        session,
        as_json,
        lambda screen: print_hashes(screen, record),
        failures=record.failures,
    )
