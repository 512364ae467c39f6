"""Declares the flags of `ckptscope tokens`, and runs it."""

from typing import Annotated

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    *,
    target: str = shared.TARGET,
    text: Annotated[
        str | None, Argument(metavar="[TEXT]", help="What to tokenize. By default, a sample.")
    ] = None,
    chat: Annotated[
        bool, Option("--chat", help="Put TEXT in a user's turn, with the generation prompt.")
    ] = False,
    no_special: Annotated[bool, Option("--no-special", help="Add no BOS or EOS.")] = False,
    as_json: bool = shared.JSON,
) -> None:
    """Show the tokens and ids that a model is fed for a text.

    \b
    Examples:
      ckptscope tokens release/ "Hello world"
      ckptscope tokens model.gguf "Hello world" --chat
    """
    from ckptscope.views.text.tokens import print_tokens

    session = new_session()
    tokens = ckptscope.tokens(target, text, chat=chat, no_special=no_special, session=session)
    finish(tokens, session, as_json, lambda screen: print_tokens(screen, tokens))
