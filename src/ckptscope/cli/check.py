from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish


def command(
    targets: shared.Targets = None,
    quick: Annotated[bool, Option("--quick", help="Read the headers only.")] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    jobs: shared.Jobs = None,
    as_json: shared.AsJson = False,
) -> None:
    """Give a verdict on each checkpoint, with the evidence.

    Looks for damage, NaN and Inf, zeroed weights, wrong CRCs, dangerous pickles and invalid
    graphs. It always covers the whole file: a selection narrows only the totals in JSON.

    \b
    Examples:
      ckptscope check downloads/
      ckptscope check model.safetensors --strict
    """
    from ckptscope.views.text.check import print_check

    options = shared.selection(state_key, everything, include, exclude, jobs=jobs)
    check = ckptscope.check(targets or ".", quick=quick, strict=strict, **options)
    finish(
        check,
        options["session"],
        as_json,
        lambda screen: print_check(screen, check),
        failures=check.failures,
    )
