"""Declares the arguments and options that several commands take, each with its default."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any, NamedTuple

from typer import Argument, Option

from ckptscope.cli.help import Heading
from ckptscope.loading.options import Options
from ckptscope.sources.session import Session

CURRENT_FOLDER = "."
_TARGET_HELP = "A file, folder, shard index, model config, URL or hf://owner/repo."
_OPTIONAL_TARGET_HELP = f"{_TARGET_HELP} By default, the current folder."

TARGET = Argument(metavar="TARGET", help=_TARGET_HELP)
OPTIONAL_TARGET = Argument(
    CURRENT_FOLDER, metavar="[TARGET]", help=_OPTIONAL_TARGET_HELP, show_default=False
)
TARGETS = Argument(
    [CURRENT_FOLDER], metavar="[TARGET]...", help=_OPTIONAL_TARGET_HELP, show_default=False
)

AGAINST = Option(None, "--against", metavar="TARGET", help="Show how it differs from this model.")
ALLOW = Option(
    None,
    "--allow",
    metavar="NAME",
    help="Accept a finding's code, a rule's id or a setting's name; in diff, `quantization` too.",
)
CONTEXT = Option(
    None,
    min=1,
    metavar="N",
    help="Estimate the memory for this many tokens.",
    rich_help_panel=Heading.MEMORY,
)
COLLAPSE = Option(False, "--collapse", help="Show repeated layers as one row.")
DEQUANTIZE = Option(False, "--dequantize", help="Decode quantized weights to floats.")
QUICK = Option(False, "--quick", help="Read the headers only.")

ADAPTER = Option(
    None,
    "--adapter",
    metavar="TARGET",
    help="A LoRA to apply to the first model.",
    rich_help_panel=Heading.ADAPTERS,
)
ADAPTER_SCALE = Option(
    None,
    "--adapter-scale",
    min=0,
    metavar="X",
    help="Multiply the adapter's update by this. Needed if it states no alpha.",
    rich_help_panel=Heading.ADAPTERS,
)
NAME_MAP = Option(
    None,
    "--map",
    metavar="FILE",
    help="Renames, with steps such as `| transpose`: text, JSON or TOML.",
    rich_help_panel=Heading.PORTING,
)
STATE_KEY = Option(
    None,
    "--state-key",
    metavar="KEY",
    help="The entry that holds the weights; may be a dotted path.",
    rich_help_panel=Heading.SELECTION,
)

FORCE = Option(False, "--force", help="Replace an existing output.", rich_help_panel=Heading.OUTPUT)
JSON = Option(False, "--json", help="Print one JSON document.", rich_help_panel=Heading.OUTPUT)
MARKDOWN = Option(
    False,
    "--markdown",
    help="Print Markdown, for a pull request or a CI summary.",
    rich_help_panel=Heading.OUTPUT,
)

TRUST_CONFIG = Option(
    False,
    "--trust-config",
    help="Let an mmpretrain config run its code.",
    rich_help_panel=Heading.RUNNING,
)
JOBS = Option(
    None,
    "--jobs",
    "-j",
    min=1,
    metavar="N",
    help="Cores to use. By default, all.",
    rich_help_panel=Heading.RUNNING,
)
CLUSTER = Option(
    None,
    "--cluster",
    metavar="ADDRESS",
    help="Read values on this Dask cluster.",
    rich_help_panel=Heading.RUNNING,
)


class Selection(NamedTuple):
    """The options that choose tensors. A command takes them all as one parameter, `selection`."""

    state_key: str | None = STATE_KEY
    everything: bool = Option(
        False,
        "--all",
        help="Every tensor, optimizer and EMA included.",
        rich_help_panel=Heading.SELECTION,
    )
    include: list[str] | None = Option(
        None,
        metavar="GLOB",
        help="Only these tensors. Repeatable.",
        rich_help_panel=Heading.SELECTION,
    )
    exclude: list[str] | None = Option(
        None,
        metavar="GLOB",
        help="Not these tensors. Repeatable.",
        rich_help_panel=Heading.SELECTION,
    )

    def keywords(self, session: Session, trust_config: bool = False) -> Options:
        """Return the keywords that ask a Python function for this selection."""
        return Options(
            state_key=self.state_key,
            all=self.everything,
            include=self.include or (),
            exclude=self.exclude or (),
            trust_config=trust_config,
            session=session,
        )


def with_selection(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of `Selection`, in place of its `selection` parameter.

    typer has no groups of options, and reads them from a function's signature.
    """
    parameters: list[Parameter] = []
    for parameter in signature(command).parameters.values():
        if parameter.annotation is Selection:
            fields = signature(Selection).parameters.values()
            parameters += [field.replace(kind=Parameter.KEYWORD_ONLY) for field in fields]
        else:
            parameters.append(parameter)

    @wraps(command)
    def run(**arguments: Any) -> None:
        chosen = {name: arguments.pop(name) for name in Selection._fields}
        command(selection=Selection(**chosen), **arguments)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run
