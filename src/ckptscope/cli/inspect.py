"""Declares the flags of `ckptscope inspect`, and runs it."""

from typing import Annotated, Literal

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish, new_session
from ckptscope.core.errors import both_given
from ckptscope.views.text.screen import Screen


@shared.with_selection
def command(
    *,
    target: str = shared.OPTIONAL_TARGET,
    context: int | None = shared.CONTEXT,
    batch: Annotated[
        int, Option(min=1, metavar="N", help="Sequences at once.", rich_help_panel=Heading.MEMORY)
    ] = 1,
    runtime: Annotated[
        Literal["transformers", "llama.cpp"] | None,
        Option(
            metavar="NAME",
            help="transformers, or llama.cpp as for any GGUF.",
            rich_help_panel=Heading.MEMORY,
        ),
    ] = None,
    cache_dtype: Annotated[
        str | None,
        Option(
            metavar="T",
            help="The cache's type, such as fp8 or q8_0.",
            rich_help_panel=Heading.MEMORY,
        ),
    ] = None,
    memory: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Say whether it fits in this, as in 24GiB.",
            rich_help_panel=Heading.MEMORY,
        ),
    ] = None,
    diagnose: Annotated[
        Literal["voice"] | None,
        Option(metavar="voice", help="Show how a MagpieTTS model chooses its voice."),
    ] = None,
    checkpoint: Annotated[
        str | None, Option(metavar="PATH", help="The same as PATH --diagnose voice.")
    ] = None,
    selection: shared.Selection,
    trust_config: bool = shared.TRUST_CONFIG,
    as_json: bool = shared.JSON,
    as_markdown: bool = shared.MARKDOWN,
) -> None:
    """Summarise a checkpoint on one screen.

    \b
    Examples:
      ckptscope inspect model.ckpt
      ckptscope inspect hf://openai-community/gpt2
      ckptscope inspect model.gguf --context 32768 --memory 24GiB
      ckptscope inspect magpie.nemo --diagnose voice
    """
    if checkpoint and target != shared.CURRENT_FOLDER:
        raise both_given("a target", "--checkpoint")
    session = new_session(has_heading=not as_json)
    options = selection.keywords(session, trust_config)
    inspection = ckptscope.inspect(
        checkpoint or target,
        context=context,
        batch=batch,
        runtime=runtime,
        cache_dtype=cache_dtype,
        memory=memory,
        **options,
    )

    def show(screen: Screen) -> None:
        from ckptscope.views.text.inspect import print_inspection

        print_inspection(screen, inspection, show_voice=bool(diagnose or checkpoint))

    finish(inspection, session, as_json, show, as_markdown=as_markdown)
