from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish


def command(
    targets: shared.Targets = None,
    quick: shared.Quick = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    base: Annotated[
        str | None, Option(metavar="TARGET", help="The model that an adapter must fit.")
    ] = None,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            "-v",
            help="Give the evidence for each of several checkpoints.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = False,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    jobs: shared.Jobs = None,
    cluster: shared.Cluster = None,
    as_json: shared.AsJson = False,
    as_markdown: shared.AsMarkdown = False,
) -> None:
    """Give a verdict on each checkpoint, with the evidence.

    Looks for damage, NaN and Inf, zeroed weights, dangerous pickles, and a config, tokenizer
    or adapter that doesn't fit the weights. It always covers the whole file: a selection narrows
    only the totals in JSON.

    \b
    Examples:
      ckptscope check downloads/
      ckptscope check release/ --strict
      ckptscope check lora/ --base hf://owner/model
    """
    from ckptscope.views.text.check import print_check

    options = shared.selection(state_key, everything, include, exclude, jobs=jobs, cluster=cluster)
    check = ckptscope.check(targets or ".", quick=quick, strict=strict, base=base, **options)
    finish(
        check,
        options["session"],
        as_json,
        lambda screen: print_check(screen, check, verbose),
        failures=check.failures,
        as_markdown=as_markdown,
    )
