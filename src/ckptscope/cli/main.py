"""The command line. Each command is a module with a `command` function, loaded when asked for."""

import os
import signal
import sys
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer

import ckptscope
from ckptscope.cli.help import COMMANDS_BY_TASK, CommandsByTask, FlagsByTask
from ckptscope.cli.output import guarded
from ckptscope.cli.streams import prepare_streams
from ckptscope.core.formatting import without_secrets
from ckptscope.views.text.screen import text_of

COMMANDS = tuple(name for names in COMMANDS_BY_TASK.values() for name in names)
_OWN_OPTIONS = ("--help", "-h", "--version", "--install-completion", "--show-completion")


class _DiscreetGroup(CommandsByTask):
    """A usage error quotes arguments, which may be signed URLs or a stranger's file names."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = text_of(without_secrets(error.message))
            raise


def run_as_process() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # unused, and slow to start
    for name in (
        "SIGTERM",
        "SIGHUP",
    ):  # these end it as Ctrl-C does, so temporary files are removed
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), signal.default_int_handler)
    prepare_streams()
    try:
        run(sys.argv[1:])
    except KeyboardInterrupt:
        os._exit(130)  # without waiting for threads that are stuck on the network
    except SystemExit as ending:
        # Freeing a large manifest object by object takes a tenth of the time of reading it.
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(int(ending.code or 0))


def run(arguments: list[str]) -> None:
    if arguments and arguments[0] not in (*COMMANDS, *_OWN_OPTIONS) and not _is_typo(arguments[0]):
        arguments = ["inspect", *arguments]
    asked = arguments[:1] if arguments and arguments[0] in COMMANDS else None
    app = typer.Typer(
        cls=_DiscreetGroup,
        callback=_root,
        add_completion=not asked,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    for name in asked or COMMANDS:
        app.command(name, cls=FlagsByTask)(
            guarded(import_module(f"{__package__}.{name.replace('-', '_')}").command)
        )
    app(arguments, prog_name="ckptscope")


def _is_typo(word: str) -> bool:
    from difflib import get_close_matches

    is_word = word.replace("-", "").replace("_", "").isalpha() and not word.startswith("-")
    return is_word and not os.path.lexists(word) and bool(get_close_matches(word, COMMANDS))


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

    Reads PyTorch, safetensors, ONNX and GGUF, from files, folders, URLs and hf://owner/repo.
    Nothing in a checkpoint is ever run.

    \b
    Examples:
      ckptscope model.ckpt
      ckptscope check downloads/
      ckptscope diff base/ finetuned/
      ckptscope history run/
      ckptscope convert last.ckpt -o model.safetensors

    Exits with 0 when all is well, 1 when the answer is no, and 2 when it could not run.
    """
