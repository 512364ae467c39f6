"""Declares the flags of `ckptscope manifest`, and runs it."""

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
    targets: list[str] = shared.TARGETS,
    collapse: bool = shared.COLLAPSE,
    expect: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Fail unless this file is present. Repeatable."),
    ] = None,
    sort: Annotated[
        Literal["name", "size", "file"], Option(help="The order of the rows.")
    ] = "file",
    ops: Annotated[bool, Option("--ops", help="Show the ONNX node that uses each weight.")] = False,
    as_csv: Annotated[
        bool, Option("--csv", help="Print CSV.", rich_help_panel=Heading.OUTPUT)
    ] = False,
    selection: shared.Selection,
    trust_config: bool = shared.TRUST_CONFIG,
    as_json: bool = shared.JSON,
) -> None:
    """List the tensors of files and folders.

    \b
    Examples:
      ckptscope manifest model.safetensors --sort size
      ckptscope manifest models/ --collapse --expect conds.pt
      ckptscope manifest last.ckpt --all --csv
    """
    from ckptscope.views.manifest_csv import print_csv
    from ckptscope.views.manifest_json import json_pieces
    from ckptscope.views.text.manifest import print_listing

    if as_csv and as_json:
        raise both_given("--csv", "--json")
    session = new_session()
    options = selection.keywords(session, trust_config)
    listing = ckptscope.manifest(
        targets, collapse=collapse, expect=expect or (), sort=sort, ops=ops, **options
    )

    def show(screen: Screen) -> None:
        if as_csv:
            print_csv(screen, listing, collapse)
        else:
            print_listing(screen, listing, selection.everything)

    aside = []
    if as_csv:
        aside = [item for listed in listing.checkpoints for item in listed.manifest.findings]
    pieces = None
    if not ops:  # the quick writer doesn't know of them
        pieces = json_pieces(listing)
    finish(
        listing, session, as_json, show, aside=aside, failures=listing.failures, json_pieces=pieces
    )
