"""Declares the flags of `ckptscope check`, and runs it."""

from typing import Annotated, Literal

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    targets: list[str] = shared.TARGETS,
    loader: Annotated[
        Literal["transformers", "diffusers", "peft", "llama.cpp"] | None,
        Option(
            "--for",
            metavar="LOADER",
            help="Require that it loads in transformers, diffusers, peft or llama.cpp.",
        ),
    ] = None,
    quick: bool = shared.QUICK,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    base: Annotated[
        str | None, Option(metavar="TARGET", help="The model that an adapter must fit.")
    ] = None,
    like: Annotated[
        str | None, Option(metavar="BASE", help="Also compare it with the model it came from.")
    ] = None,
    allow: list[str] | None = shared.ALLOW,
    verbose: Annotated[
        bool,
        Option(
            "--verbose",
            "-v",
            help="Show every file and finding, and what is never checked.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = False,
    selection: shared.Selection,
    jobs: int | None = shared.JOBS,
    cluster: str | None = shared.CLUSTER,
    as_json: bool = shared.JSON,
    as_markdown: bool = shared.MARKDOWN,
) -> None:
    """Check whether each checkpoint is sound, and whether it loads.

    Says whether it loads in the loader that its files name. Looks for damage, NaN and Inf,
    zeroed weights, dangerous pickles, and a config, tokenizer, chat template or adapter that
    doesn't fit. It always covers the whole file: a selection narrows only the totals in JSON.

    \b
    Examples:
      ckptscope check downloads/
      ckptscope check release/ --for transformers --strict
      ckptscope check model.gguf --like release/
      ckptscope check lora/ --base hf://owner/model
    """
    from ckptscope.views.text.check import print_check

    session = new_session(jobs, cluster)
    options = selection.keywords(session)
    check = ckptscope.check(
        targets,
        quick=quick,
        strict=strict,
        base=base,
        loader=loader,
        like=like,
        allow=allow or (),
        **options,
    )
    finish(
        check,
        session,
        as_json,
        lambda screen: print_check(screen, check, verbose),
        failures=check.failures,
        as_markdown=as_markdown,
    )
