"""How every command ends: its result, its messages and its exit code."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, NoReturn, ParamSpec, Protocol

import typer

from ckptscope.core.errors import CkptscopeError, UsageError, from_os_error
from ckptscope.core.findings import Finding, Severity
from ckptscope.core.formatting import plural, size_text
from ckptscope.sources.session import Session, no_progress
from ckptscope.views.text.screen import Screen, dim

P = ParamSpec("P")
YES, NO, COULD_NOT_RUN = 0, 1, 2


class Result(Protocol):
    @property
    def ok(self) -> bool: ...

    def to_json(self) -> dict[str, Any]: ...


def new_session(jobs: int | None = None, cluster: str | None = None) -> Session:
    progress = no_progress
    if sys.stderr.isatty():
        from ckptscope.views.text.progress import progress_bar

        progress = progress_bar
    return Session(jobs, progress, _remark, cluster)


def finish(
    result: Result,
    session: Session,
    as_json: bool,
    show: Callable[[Screen], None],
    *,
    aside: Iterable[Finding] = (),
    failures: Sequence[CkptscopeError] = (),
    json_pieces: Iterable[str] | None = None,
    as_markdown: bool = False,
) -> NoReturn:
    """`aside` are findings for stderr, where stdout is data for another program.

    `json_pieces` is the result's JSON as a stream, for one that may be large.
    """
    if as_json and as_markdown:
        raise UsageError("both --markdown and --json were given", "give one of them")
    try:
        if as_json:
            _print_json(result, json_pieces)
        elif as_markdown:
            from ckptscope.views.document import document_for
            from ckptscope.views.markdown import markdown

            show(document := document_for(result))
            sys.stdout.buffer.write(markdown(document.blocks).encode())
        else:
            show(Screen(sys.stdout))
        sys.stdout.flush()
    except OSError as error:
        # What is still buffered must not fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise from_os_error(error, "the output", "write") from None
    if not as_json and (serious := [item for item in aside if item.severity is not Severity.NOTE]):
        from ckptscope.views.text.common import print_findings

        print_findings(Screen(sys.stderr), serious)
    for failure in failures:
        _print_error(failure.message, failure.hint)
    requests, fetched = session.traffic
    if requests:
        _remark(f"fetched {size_text(fetched)} in {plural(requests, 'request')}")
    raise typer.Exit(COULD_NOT_RUN if failures else YES if result.ok else NO)


def guarded(command: Callable[P, None]) -> Callable[P, None]:
    """No failure of a command reaches the user as a traceback."""

    @wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            return command(*args, **kwargs)
        except typer.Exit:
            raise
        except CkptscopeError as error:
            _print_error(error.message, error.hint)
        except MemoryError:
            _print_error("out of memory", "select fewer tensors, or lower --jobs")
        except Exception as error:
            if os.environ.get("CKPTSCOPE_TRACEBACK"):
                raise
            hint = "this is a bug in ckptscope; CKPTSCOPE_TRACEBACK=1 shows where"
            _print_error(f"unexpected {type(error).__name__}: {error}", hint)
        raise typer.Exit(COULD_NOT_RUN)

    return run


def _print_json(result: Result, pieces: Iterable[str] | None) -> None:
    indent = 2 if sys.stdout.isatty() else None
    if indent or pieces is None:
        pieces = [json.dumps(result.to_json(), indent=indent, allow_nan=False)]
    sys.stdout.writelines(pieces)
    print()


def _remark(message: str) -> None:
    Screen(sys.stderr).text(dim(message))


def _print_error(message: str, hint: str) -> None:
    from ckptscope.views.text.common import print_message

    print_message(Screen(sys.stderr), Severity.ERROR, message, hint)
