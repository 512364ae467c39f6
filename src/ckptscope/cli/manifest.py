from typing import Annotated, Literal

from typer import Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish
from ckptscope.core.errors import UsageError


def command(
    targets: shared.Targets = None,
    collapse: shared.Collapse = False,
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
    state_key: shared.StateKey = None,
    everything: shared.All = False,
    include: shared.Include = None,
    exclude: shared.Exclude = None,
    trust_config: shared.TrustConfig = False,
    as_json: shared.AsJson = False,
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
        raise UsageError("both --csv and --json were given", "give one of them")
    options = shared.selection(state_key, everything, include, exclude, trust_config)
    listing = ckptscope.manifest(
        targets or ".", collapse=collapse, expect=expect or (), sort=sort, ops=ops, **options
    )
    finish(
        listing,
        options["session"],
        as_json,
        lambda screen: (
            print_csv(screen, listing, collapse)
            if as_csv
            else print_listing(screen, listing, everything)
        ),
        aside=[
            item for listed in listing.checkpoints if as_csv for item in listed.manifest.findings
        ],
        failures=listing.failures,
        json_pieces=None if ops else json_pieces(listing),
    )
