"""Runs the command line."""

import os
import signal
import sys
from contextlib import suppress
from functools import partial

from ckptscope.cli.names import COMMANDS
from ckptscope.cli.output import finish, guarded, new_session
from ckptscope.cli.streams import prepare_streams

_OWN_OPTIONS = ("--help", "-h", "--version", "--install-completion", "--show-completion")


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
    match arguments:
        case ["inspect", target] if not target.startswith("-"):
            # With no flag to parse, importing typer would be a quarter of the work.
            _inspect(target)
        case [name, *_] if name in COMMANDS:
            _parse_and_run(arguments, (name,))
        case _:
            _parse_and_run(arguments, COMMANDS)


@guarded
def _inspect(target: str) -> None:
    from ckptscope.commands.inspect import inspect
    from ckptscope.views.text.inspect import print_inspection

    session = new_session(has_heading=True)
    inspection = inspect(target, session=session)
    show = partial(print_inspection, inspection=inspection, show_voice=False)
    finish(inspection, session, as_json=False, show=show)


def _parse_and_run(arguments: list[str], names: tuple[str, ...]) -> None:
    from ckptscope.cli.application import app_with

    app_with(names)(arguments, prog_name="ckptscope")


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
    is_word = word.replace("-", "").replace("_", "").isalpha() and not word.startswith("-")
    if not is_word or os.path.lexists(word):
        return False
    from difflib import get_close_matches

    return bool(get_close_matches(word, COMMANDS))
