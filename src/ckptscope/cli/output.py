"""Ends a command: prints its result and its messages, and sets its exit code."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, NoReturn, ParamSpec, Protocol

from ckptscope.core.errors import CkptscopeError, both_given, from_os_error
from ckptscope.core.findings import Finding, Severity
from ckptscope.core.formatting import plural, size_text
from ckptscope.sources.session import Session, no_progress
from ckptscope.views.text.screen import Screen, dim

P = ParamSpec("P")

YES = 0
NO = 1
COULD_NOT_RUN = 2


class Result(Protocol):
    """What every command returns."""

    @property
    def ok(self) -> bool:
        """Whether the answer is yes."""

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""


def new_session(
    jobs: int | None = None, cluster: str | None = None, *, has_heading: bool = False
) -> Session:
    """Return a session that makes its remarks on stderr, and shows progress in a terminal.

    With `has_heading`, the output starts with the file's name, so that no remark need give it.
    """
    progress = no_progress
    if sys.stderr.isatty():
        from ckptscope.views.text.progress import progress_bar

        progress = progress_bar
    remark_once = cache(_remark)  # a command may open its target several times
    session = Session(jobs, progress, remark_once, cluster)
    session.mentions_choice = not has_heading
    return session


def finish(
    result: Result,
    session: Session,
    as_json: bool,
    show: Callable[[Screen], None],
    *,
    aside: Sequence[Finding] = (),
    failures: Sequence[CkptscopeError] = (),
    json_pieces: Iterable[str] | None = None,
    as_markdown: bool = False,
) -> NoReturn:
    """Print a result, then its messages, and exit with its code.

    Args:
        result: What the command returned.
        session: The session that it ran in, whose traffic is reported.
        as_json: Whether to print JSON.
        show: The text view, which also makes the Markdown.
        aside: Findings for stderr, where stdout is data for another program.
        failures: The targets on which it could not run.
        json_pieces: The result's JSON as a stream, for one that may be large.
        as_markdown: Whether to print Markdown.
    """
    if as_json and as_markdown:
        raise both_given("--markdown", "--json")
    with _writing_stdout():
        if as_json:
            _print_json(result, json_pieces)
        elif as_markdown:
            _print_markdown(result, show)
        else:
            show(Screen(sys.stdout))
    if not as_json:
        _print_aside(aside)
    for failure in failures:
        _print_error(failure.message, failure.hint)
    requests, fetched = session.traffic
    if requests:
        _remark(f"fetched {size_text(fetched)} in {plural(requests, 'request')}")

    if failures:
        sys.exit(COULD_NOT_RUN)
    if not result.ok:
        sys.exit(NO)
    sys.exit(YES)


def guarded(command: Callable[P, None]) -> Callable[P, None]:
    """Wrap a command, so that no failure of it reaches the user as a traceback."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            return command(*args, **kwargs)
        except CkptscopeError as error:
            _print_error(error.message, error.hint)
        except MemoryError:
            _print_error("out of memory", "select fewer tensors, or lower --jobs")
        except Exception as error:
            if os.environ.get("CKPTSCOPE_TRACEBACK"):
                raise
            hint = "this is a bug in ckptscope; CKPTSCOPE_TRACEBACK=1 shows where"
            _print_error(f"unexpected {type(error).__name__}: {error}", hint)
        sys.exit(COULD_NOT_RUN)

    return run


@contextmanager
def _writing_stdout() -> Iterator[None]:
    """Flush stdout at the end. A full disk is an error, and a closed pipe is not."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        # What is still buffered must not fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise from_os_error(error, "the output", "write") from None


def _print_json(result: Result, pieces: Iterable[str] | None) -> None:
    if sys.stdout.isatty():
        pieces = [json.dumps(result.to_json(), indent=2, allow_nan=False)]
    elif pieces is None:
        pieces = [json.dumps(result.to_json(), allow_nan=False)]
    sys.stdout.writelines(pieces)
    print()


def _print_markdown(result: Result, show: Callable[[Screen], None]) -> None:
    from ckptscope.views.document import document_for
    from ckptscope.views.markdown import markdown

    document = document_for(result)
    show(document)
    sys.stdout.buffer.write(markdown(document.blocks).encode())


def _print_aside(findings: Sequence[Finding]) -> None:
    """Print the errors and warnings among these findings on stderr."""
    if findings:
        from ckptscope.views.text.findings import print_findings, without_notes

        print_findings(Screen(sys.stderr), without_notes(findings))


def _remark(message: str) -> None:
    Screen(sys.stderr).text(dim(message))


def _print_error(message: str, hint: str) -> None:
    from ckptscope.views.text.findings import print_message

    print_message(Screen(sys.stderr), Severity.ERROR, message, hint)
