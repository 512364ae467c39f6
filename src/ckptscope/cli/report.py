"""Declares the flags of `ckptscope report`, and runs it."""

from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    target: str = shared.TARGET,
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            metavar="FILE.html",
            help="The page to write.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ],
    against: str | None = shared.AGAINST,
    quick: bool = shared.QUICK,
    context: int | None = shared.CONTEXT,
    force: bool = shared.FORCE,
    selection: shared.Selection,
    trust_config: bool = shared.TRUST_CONFIG,
    jobs: int | None = shared.JOBS,
    as_json: bool = shared.JSON,
) -> None:
    """Write one HTML page about a model, to open offline or send on.

    \b
    Examples:
      ckptscope report model/ -o model.html
      ckptscope report finetuned/ --against base/ -o change.html
    """
    from ckptscope.views.text.report import print_report

    session = new_session(jobs)
    options = selection.keywords(session, trust_config)
    report = ckptscope.report(
        target, output, against=against, quick=quick, context=context, force=force, **options
    )
    finish(report, session, as_json, lambda screen: print_report(screen, report))
