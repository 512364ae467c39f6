"""Builds typer's application. Each command is a module with a `command`, loaded on demand."""

from importlib import import_module
from typing import Annotated, Any

import typer

import ckptscope
from ckptscope.cli.help import CommandsByTask, FlagsByTask
from ckptscope.cli.names import COMMANDS
from ckptscope.cli.output import guarded
from ckptscope.core.formatting import without_secrets
from ckptscope.views.text.screen import text_of


class _DiscreetGroup(CommandsByTask):
    """A group that makes usage errors safe to show.

    They quote arguments, which may be signed URLs or a stranger's file names.
    """

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = text_of(without_secrets(error.message))
            raise


def app_with(names: tuple[str, ...]) -> typer.Typer:
    """Return the application, with only these commands loaded."""
    app = typer.Typer(
        cls=_DiscreetGroup,
        callback=_root,
        add_completion=names == COMMANDS,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in names:
        module = import_module(f"{__package__}.{name.replace('-', '_')}")
        register = app.command(name, cls=FlagsByTask)
        register(guarded(module.command))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ckptscope {ckptscope.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """See what is in a model checkpoint, whether it is sound, and how it differs from another.

    Reads PyTorch, safetensors, ONNX, GGUF, Flax, Orbax, Keras, TensorFlow and TFLite, from files,
    folders, URLs and hf://owner/repo. Nothing in a checkpoint is ever run.

    \b
    Examples:
      ckptscope model.ckpt
      ckptscope check release/ --like base/
      ckptscope diff base/ finetuned/
      ckptscope history run/
      ckptscope convert last.ckpt -o model.safetensors

    Exits with 0 when all is well, 1 when the answer is no, and 2 when it could not run.
    """
