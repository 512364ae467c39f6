"""Declares the flags of `ckptscope show`, and runs it."""

from typing import Annotated

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    target: str = shared.TARGET,
    name: Annotated[str, Argument(metavar="NAME", help="The tensor.")],
    part: Annotated[
        str | None,
        Option("--slice", metavar="0:4,:8", help="Print this part, as NumPy indexes it."),
    ] = None,
    dequantize: bool = shared.DEQUANTIZE,
    selection: shared.Selection,
    as_json: bool = shared.JSON,
) -> None:
    """Print one tensor's values.

    \b
    Examples:
      ckptscope show model.gguf token_embd.weight
      ckptscope show model.safetensors wte.weight --slice 0:4,:8
    """
    from ckptscope.views.text.show import print_excerpt

    session = new_session()
    options = selection.keywords(session)
    excerpt = ckptscope.show(target, name, slice=part, dequantize=dequantize, **options)
    finish(
        excerpt,
        session,
        as_json,
        lambda screen: print_excerpt(screen, excerpt),
        aside=excerpt.manifest.findings,
    )
