from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish


def command(
    target: shared.Target,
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
    against: shared.Against = None,
    quick: shared.Quick = False,
    force: shared.Force = False,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    trust_config: shared.TrustConfig = False,
    jobs: shared.Jobs = None,
    as_json: shared.AsJson = False,
) -> None:
    """Write one HTML page about a model, to open offline or send on.

    \b
    Examples:
      ckptscope report model/ -o model.html
      ckptscope report finetuned/ --against base/ -o change.html
    """
    from ckptscope.views.text.report import print_report

    options = shared.selection(state_key, everything, include, exclude, trust_config, jobs)
    report = ckptscope.report(target, output, against=against, quick=quick, force=force, **options)
    finish(report, options["session"], as_json, lambda screen: print_report(screen, report))
