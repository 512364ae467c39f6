"""Runs the command line. Each command is a module with a `command` function, loaded on demand."""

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
    """A group that makes usage errors safe to show.

    They quote arguments, which may be signed URLs or a stranger's file names.
    """

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:
            error.message = text_of(without_secrets(error.message))
            raise


def run_as_process() -> None:
    """Run the command in `sys.argv`, and end the process."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # unused, and slow to start
    _treat_as_interrupt("SIGTERM")
    _treat_as_interrupt("SIGHUP")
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
    """Run the command that the arguments name, or else `inspect`. End by raising SystemExit."""
    if arguments and _is_for_inspect(arguments[0]):
        arguments = ["inspect", *arguments]
    names = COMMANDS
    if arguments and arguments[0] in COMMANDS:
        names = (arguments[0],)
    _app_with(names)(arguments, prog_name="ckptscope")


def _app_with(names: tuple[str, ...]) -> typer.Typer:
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


def _treat_as_interrupt(signal_name: str) -> None:
    """Make a signal end the process as Ctrl-C does, so that temporary files are removed."""
    number = getattr(signal, signal_name, None)
    if number is not None and signal.getsignal(number) != signal.SIG_IGN:
        signal.signal(number, signal.default_int_handler)


def _is_for_inspect(first_argument: str) -> bool:
    if first_argument in COMMANDS or first_argument in _OWN_OPTIONS:
        return False
    return not _is_typo(first_argument)


def _is_typo(word: str) -> bool:
    """Return whether a word is more likely a misspelt command than a target."""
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
