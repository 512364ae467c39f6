"""Collects the failures of `verify-run`'s checks, so that one doesn't hide the others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ckptscope.core.errors import CkptscopeError

Subject = Literal["model", "input", "log", "exit", "audio", "text"]


@dataclass(frozen=True)
class Failure:
    """Something that is wrong with a run, and the check that found it."""

    check: Subject
    message: str


class Ledger:
    """The failures and the warnings so far."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self.warnings: list[str] = []

    def fail(self, check: Subject, message: str) -> None:
        """Record a failure."""
        self.failures.append(Failure(check, message))

    def warn(self, message: str) -> None:
        """Record something that doesn't fail the run."""
        self.warnings.append(message)

    @contextmanager
    def checking(self, check: Subject) -> Iterator[None]:
        """Record an error in the block, such as a file that can't be read, as a failure."""
        try:
            yield
        except CkptscopeError as error:
            self.fail(check, error.message)
