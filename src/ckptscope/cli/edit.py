"""Declares the flags of `ckptscope edit`, and runs it."""

from typing import Annotated, Any

from typer import Argument, Option
from typer._click.types import Tuple  # typer's own types can't repeat a flag of two values

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish, new_session

_PAIR = Tuple([str, str])


def command(
    *,
    target: Annotated[
        str, Argument(metavar="TARGET", help="A GGUF, a safetensors file, or a model's folder.")
    ],
    assignments: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Set a key. KEY=@FILE reads the value from a file."
        ),
    ] = None,
    unset: Annotated[list[str] | None, Option(metavar="KEY", help="Remove a key.")] = None,
    copies: Annotated[
        list[Any] | None,
        Option("--from", click_type=_PAIR, metavar="SOURCE KEY", help="Copy another model's key."),
    ] = None,
    rename: Annotated[
        list[Any] | None,
        Option(click_type=_PAIR, metavar="FILE NAME", help="Rename a file of the folder."),
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="FILE", help="Remove a text file of the folder.")
    ] = None,
    output: Annotated[
        str | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Write an edited copy there.",
            rich_help_panel=Heading.OUTPUT,
        ),
    ] = None,
    in_place: Annotated[
        bool,
        Option(
            "--in-place", help="Change TARGET itself, atomically.", rich_help_panel=Heading.OUTPUT
        ),
    ] = False,
    force: bool = shared.FORCE,
    as_json: bool = shared.JSON,
) -> None:
    """Change a model's template, stop token or other metadata.

    You can repeat the flags that make a change. A KEY is one of the format's own keys, or a
    setting's name in transformers, which changes that setting wherever it is stored.

    \b
    Examples:
      ckptscope edit model.gguf --set chat_template=@chat.jinja -o fixed.gguf
      ckptscope edit release/ --set eos_token_id=[2,7] --in-place
      ckptscope edit model.gguf --from base/ rope_theta --in-place
    """
    from ckptscope.views.text.edit import print_edit

    session = new_session()
    result = ckptscope.edit(
        target,
        output,
        set=assignments or (),
        unset=unset or (),
        from_=copies or (),
        rename=rename or (),
        remove=remove or (),
        in_place=in_place,
        force=force,
        session=session,
    )
    finish(result, session, as_json, lambda screen: print_edit(screen, result))
