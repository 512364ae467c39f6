from typing import Annotated

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish


def command(
    target: shared.Target,
    name: Annotated[str, Argument(metavar="NAME", help="The tensor.")],
    part: Annotated[
        str | None,
        Option("--slice", metavar="0:4,:8", help="Print this part, as NumPy indexes it."),
    ] = None,
    dequantize: shared.Dequantize = False,
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    as_json: shared.AsJson = False,
) -> None:
    """Print one tensor's values.

    \b
    Examples:
      ckptscope show model.gguf token_embd.weight
      ckptscope show model.safetensors wte.weight --slice 0:4,:8
    """
    from ckptscope.views.text.show import print_excerpt

    options = shared.selection(state_key, everything, include, exclude)
    excerpt = ckptscope.show(target, name, slice=part, dequantize=dequantize, **options)
    finish(
        excerpt,
        options["session"],
        as_json,
        lambda screen: print_excerpt(screen, excerpt),
        aside=excerpt.manifest.findings,
    )
