from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish


def command(
    target: shared.OptionalTarget = ".",
    collapse: shared.Collapse = False,
    histogram: Annotated[bool, Option("--histogram", help="Draw each distribution.")] = False,
    dequantize: shared.Dequantize = False,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    jobs: shared.Jobs = None,
    cluster: shared.Cluster = None,
    as_json: shared.AsJson = False,
) -> None:
    """Give min, max, mean, std, zeros, NaN and Inf for each tensor.

    \b
    Examples:
      ckptscope stats model.safetensors --collapse --histogram
      ckptscope stats last.ckpt --all --include '*exp_avg*'
    """
    from ckptscope.views.text.stats import print_statistics

    options = shared.selection(state_key, everything, include, exclude, jobs=jobs, cluster=cluster)
    statistics = ckptscope.stats(
        target, collapse=collapse, histogram=histogram, dequantize=dequantize, **options
    )
    finish(
        statistics,
        options["session"],
        as_json,
        lambda screen: print_statistics(screen, statistics, everything),
    )
