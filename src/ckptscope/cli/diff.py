"""Declares the flags of `ckptscope diff`, and runs it."""

from typing import Annotated

from typer import Argument, Option

import ckptscope
from ckptscope.cli import options as shared
from ckptscope.cli.help import Heading
from ckptscope.cli.output import finish, new_session


@shared.with_selection
def command(
    *,
    a: Annotated[str, Argument(metavar="A", help="The reference: any target.")],
    b: Annotated[str, Argument(metavar="B", help="What to compare with it.")],
    structure: Annotated[
        bool,
        Option("--structure", help="Compare names, shapes and dtypes, from the headers alone."),
    ] = False,
    tolerance: Annotated[
        float, Option(min=0, metavar="X", help="The relative L2 error that still counts as equal.")
    ] = 0,
    strict: Annotated[bool, Option("--strict", help="Exit 0 only if they are identical.")] = False,
    expect_same: Annotated[
        list[str] | None,
        Option(
            metavar="GLOB",
            help="Exit 0 if these tensors are unchanged, whatever else is. Repeatable.",
        ),
    ] = None,
    expect_same_settings: Annotated[
        bool, Option("--expect-same-settings", help="Exit 1 if a setting differs or is lost.")
    ] = False,
    allow: list[str] | None = shared.ALLOW,
    adapter: str | None = shared.ADAPTER,
    adapter_scale: float | None = shared.ADAPTER_SCALE,
    by_content: Annotated[
        bool,
        Option(
            "--by-content",
            help="Also pair tensors by their values.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = False,
    write_map: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="Write the map from A to B. Implies --by-content.",
            rich_help_panel=Heading.PORTING,
        ),
    ] = None,
    force: bool = shared.FORCE,
    name_map: str | None = shared.NAME_MAP,
    state_key_a: Annotated[
        str | None,
        Option(metavar="KEY", help="--state-key, for A alone.", rich_help_panel=Heading.SELECTION),
    ] = None,
    state_key_b: Annotated[
        str | None,
        Option(metavar="KEY", help="--state-key, for B alone.", rich_help_panel=Heading.SELECTION),
    ] = None,
    selection: shared.Selection,
    trust_config: bool = shared.TRUST_CONFIG,
    jobs: int | None = shared.JOBS,
    cluster: str | None = shared.CLUSTER,
    as_json: bool = shared.JSON,
    as_markdown: bool = shared.MARKDOWN,
) -> None:
    """Compare two checkpoints of any formats, and name the cause.

    \b
    Examples:
      ckptscope diff config.json model.ckpt
      ckptscope diff base/ finetuned/ --expect-same 'encoder.*'
      ckptscope diff model.safetensors Q4_K_M.gguf
      ckptscope diff base/ merged/ --adapter lora/
      ckptscope diff original.pt port/ --write-map port.map
      ckptscope diff last.ckpt last.ckpt --state-key-b ema_state_dict
    """
    from ckptscope.views.text.diff import print_comparison

    session = new_session(jobs, cluster, has_heading=not as_json)
    options = selection.keywords(session, trust_config)
    comparison = ckptscope.diff(
        a,
        b,
        structure=structure,
        tolerance=tolerance,
        strict=strict,
        expect_same=expect_same or (),
        name_map=name_map,
        state_key_a=state_key_a,
        state_key_b=state_key_b,
        adapter=adapter,
        adapter_scale=adapter_scale,
        by_content=by_content,
        write_map=write_map,
        force=force,
        expect_same_settings=expect_same_settings,
        allow=allow or (),
        **options,
    )
    finish(
        comparison,
        session,
        as_json,
        lambda screen: print_comparison(screen, comparison),
        as_markdown=as_markdown,
    )
