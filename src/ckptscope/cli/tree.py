"""Declares the flags of `ckptscope tree`, and runs it."""

from typing import Annotated

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    target: str = shared.OPTIONAL_TARGET,
    depth: Annotated[
        int | None, Option(min=0, metavar="N", help="Levels below the node; 0 prints it alone.")
    ] = None,
    node: Annotated[str | None, Option(metavar="A.B", help="Start from this subtree.")] = None,
    shape: Annotated[bool, Option("--shape", help="Add each tensor's shape.")] = False,
    full_name: Annotated[
        bool, Option("--full-name", help="Print dotted names from the root.")
    ] = False,
    number: Annotated[bool, Option("--number", help="Number the displayed leaves from 0.")] = False,
    collapse: bool = shared.COLLAPSE,
    selection: shared.Selection,
    trust_config: bool = shared.TRUST_CONFIG,
    as_json: bool = shared.JSON,
) -> None:
    """Draw a checkpoint's names as a tree.

    \b
    Examples:
      ckptscope tree --depth 3 --node backbone.layers
      ckptscope tree model.gguf --collapse --shape
      ckptscope tree resnet18.py --trust-config
    """
    from ckptscope.views.text.tree import TreeStyle, print_tree

    session = new_session(has_heading=not as_json)
    options = selection.keywords(session, trust_config)
    tree = ckptscope.tree(target, depth=depth, node=node, collapse=collapse, **options)
    style = TreeStyle(shape, full_name, number)
    finish(
        tree,
        session,
        as_json,
        lambda screen: print_tree(screen, tree, style),
        aside=tree.manifest.findings,
    )
