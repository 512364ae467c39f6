"""Declares the flags of `ckptscope stats`, and runs it."""

from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    target: str = shared.OPTIONAL_TARGET,
    collapse: bool = shared.COLLAPSE,
    histogram: Annotated[bool, Option("--histogram", help="Draw each distribution.")] = False,
    dequantize: bool = shared.DEQUANTIZE,
    selection: shared.Selection,
    jobs: int | None = shared.JOBS,
    cluster: str | None = shared.CLUSTER,
    as_json: bool = shared.JSON,
) -> None:
    """Give min, max, mean, std, zeros, NaN and Inf for each tensor.

    \b
    Examples:
      ckptscope stats model.safetensors --collapse --histogram
      ckptscope stats last.ckpt --all --include '*exp_avg*'
    """
    from ckptscope.views.text.stats import print_statistics

    session = new_session(jobs, cluster, has_heading=not as_json)
    options = selection.keywords(session)
    statistics = ckptscope.stats(
        target, collapse=collapse, histogram=histogram, dequantize=dequantize, **options
    )
    finish(
        statistics,
        session,
        as_json,
        lambda screen: print_statistics(screen, statistics, selection.everything),
    )
