"""Declares the flags of `ckptscope browse`, and runs it."""

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    target: str = shared.OPTIONAL_TARGET,
    against: str | None = shared.AGAINST,
    selection: shared.Selection,
    trust_config: bool = shared.TRUST_CONFIG,
    jobs: int | None = shared.JOBS,
    as_json: bool = shared.JSON,
) -> None:
    """Move through a model's tensors and values in the terminal.

    Arrows or hjkl move, and Enter opens a branch or a tensor's values. The footer has the other
    keys. With --json it prints the collapsed tree instead.

    \b
    Examples:
      ckptscope browse model.gguf
      ckptscope browse finetuned/ --against base/
    """
    session = new_session(jobs, has_heading=True)
    options = selection.keywords(session, trust_config)
    if as_json:
        tree = ckptscope.tree(target, collapse=True, **options)
        finish(tree, session, as_json, lambda screen: None)
    ckptscope.browse(target, against=against, **options)
