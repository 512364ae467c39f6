"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

from ckptscope.cli.help import Heading
from ckptscope.cli.output import new_session
from ckptscope.loading.options import Options

_TARGET = "A file, folder, shard index, model config, URL or hf://owner/repo."

Target = Annotated[str, Argument(metavar="TARGET", help=_TARGET)]
OptionalTarget = Annotated[
    str,
    Argument(
        metavar="[TARGET]", help=f"{_TARGET} By default, the current folder.", show_default=False
    ),
]
Targets = Annotated[
    list[str] | None,
    Argument(metavar="[TARGET]...", help=f"{_TARGET} By default, the current folder."),
]

AsJson = Annotated[
    bool, Option("--json", help="Print one JSON document.", rich_help_panel=Heading.OUTPUT)
]
Collapse = Annotated[bool, Option("--collapse", help="Fold repeated layers into one row.")]
Jobs = Annotated[
    int | None,
    Option(
        "--jobs",
        "-j",
        min=1,
        metavar="N",
        help="Cores to use. By default, all.",
        rich_help_panel=Heading.RUNNING,
    ),
]

StateKey = Annotated[
    str | None,
    Option(
        "--state-key",
        metavar="KEY",
        help="The entry that holds the weights; may be a dotted path.",
        rich_help_panel=Heading.SELECTION,
    ),
]
All = Annotated[
    bool,
    Option(
        "--all", help="Every tensor, optimizer and EMA included.", rich_help_panel=Heading.SELECTION
    ),
]
Include = Annotated[
    list[str] | None,
    Option(
        "--include",
        metavar="GLOB",
        help="Only these tensors. Repeatable.",
        rich_help_panel=Heading.SELECTION,
    ),
]
Exclude = Annotated[
    list[str] | None,
    Option(
        "--exclude",
        metavar="GLOB",
        help="Not these tensors. Repeatable.",
        rich_help_panel=Heading.SELECTION,
    ),
]
Dequantize = Annotated[
    bool, Option("--dequantize", help="Decode quantized weights, under their float names.")
]
NameMap = Annotated[
    str | None,
    Option(
        "--map",
        metavar="FILE",
        help="Renames, with steps such as `| transpose`: text, JSON or TOML.",
        rich_help_panel=Heading.PORTING,
    ),
]
TrustConfig = Annotated[
    bool,
    Option(
        "--trust-config",
        help="Let an mmpretrain config run its code.",
        rich_help_panel=Heading.RUNNING,
    ),
]


def selection(
    state_key: str | None,
    everything: bool,
    include: list[str] | None,
    exclude: list[str] | None,
    trust_config: bool = False,
    jobs: int | None = None,
    cluster: str | None = None,
) -> Options:
    return Options(
        state_key=state_key,
        all=everything,
        include=include or (),
        exclude=exclude or (),
        trust_config=trust_config,
        session=new_session(jobs, cluster),
    )


Adapter = Annotated[
    str | None,
    Option(
        "--adapter",
        metavar="TARGET",
        help="A LoRA to apply to the first model.",
        rich_help_panel=Heading.ADAPTERS,
    ),
]
AdapterScale = Annotated[
    float | None,
    Option(
        "--adapter-scale",
        min=0,
        metavar="X",
        help="Multiply its update; where it states no alpha, this is its scale.",
        rich_help_panel=Heading.ADAPTERS,
    ),
]
Force = Annotated[
    bool, Option("--force", help="Replace an existing output.", rich_help_panel=Heading.OUTPUT)
]


Quick = Annotated[bool, Option("--quick", help="Read the headers only.")]


AsMarkdown = Annotated[
    bool,
    Option(
        "--markdown",
        help="Print Markdown, for a pull request or a CI summary.",
        rich_help_panel=Heading.OUTPUT,
    ),
]
Against = Annotated[
    str | None, Option("--against", metavar="TARGET", help="Show how it differs from this model.")
]


Cluster = Annotated[
    str | None,
    Option(
        "--cluster",
        metavar="ADDRESS",
        help="Read values on this Dask cluster.",
        rich_help_panel=Heading.RUNNING,
    ),
]
