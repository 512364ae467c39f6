"""Declares the flags of `ckptscope meta`, and runs it."""

from typing import Annotated

from typer import Argument

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


def command(
    *,
    target: str = shared.OPTIONAL_TARGET,
    key: Annotated[
        str | None, Argument(metavar="[KEY]", help="Print only this value, in full.")
    ] = None,
    trust_config: bool = shared.TRUST_CONFIG,
    as_json: bool = shared.JSON,
) -> None:
    """Print metadata, hyper-parameters and other entries.

    \b
    Examples:
      ckptscope meta last.ckpt
      ckptscope meta last.ckpt hyper_parameters.lr
      ckptscope meta model.gguf tokenizer.chat_template > template.jinja
    """
    from ckptscope.views.text.meta import print_metadata

    session = new_session()
    metadata = ckptscope.meta(target, key, trust_config=trust_config, session=session)
    finish(
        metadata,
        session,
        as_json,
        lambda screen: print_metadata(screen, metadata),
        aside=metadata.manifest.findings,
    )
