"""Gathers what is wrong with a run, so that every failure is listed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

from ckptscope.core.errors import CkptscopeError
from ckptscope.model.collapsing import as_ranges, ranges_text
from ckptscope.sources.local import LocalPath

Subject = Literal["model", "input", "log", "exit", "audio", "text"]


class Failure(NamedTuple):
    check: Subject
    message: str


class Ledger:
    """The failures and warnings so far, and the files that were read."""

    def __init__(self) -> None:
        self.failures: list[Failure] = []
        self.warnings: list[str] = []

    def fail(self, check: Subject, message: str) -> None:
        self.failures.append(Failure(check, message))

    @contextmanager
    def checking(self, check: Subject) -> Iterator[None]:
        """A file that can't be read fails this check, and the others go on."""
        try:
            yield
        except CkptscopeError as error:
            self.fail(check, error.message)

    def read(self, location: LocalPath) -> bytes:
        return location.read()


class Chunks(NamedTuple):
    """The files that fit a template, by number. Anything else beside them is passed over."""

    folder: LocalPath
    files: dict[int, LocalPath]


def find_chunks(
    root: LocalPath, template: str, round_number: int, check: Subject, ledger: Ledger
) -> Chunks:
    before, after = (
        template.replace("\\", "/").replace("{round}", f"{round_number:03}").split("{n}")
    )
    parent, _, prefix = before.rpartition("/")
    folder = root.child(parent) if parent else root
    pattern = re.compile(f"{re.escape(prefix)}([0-9]{{1,9}}){re.escape(after)}")
    files: dict[int, LocalPath] = {}
    with ledger.checking(check):
        names = set(folder.files())
        if "/" in after:  # a chunk's folder promises its file
            inner = after[after.index("/") :]
            names |= {path.name + inner for path in Path(folder.path).iterdir() if path.is_dir()}
        for found in filter(None, map(pattern.fullmatch, sorted(names))):
            if int(found[1]) in files:
                ledger.fail(check, f"{folder} has two chunks numbered {int(found[1])}")
            files[int(found[1])] = folder.child(found[0])
        if not files:
            ledger.fail(check, f"{folder} holds no {check} chunks ({prefix}N{after})")
    return Chunks(folder, dict(sorted(files.items())))


def check_sequence(chunks: Chunks, first: int, check: Subject, ledger: Ledger) -> None:
    runs = as_ranges(chunks.files)
    if runs and runs[0][0] != first:
        ledger.fail(
            check, f"the {check} chunks in {chunks.folder} start at {runs[0][0]}, not {first}"
        )
    if gaps := [(before[1] + 1, after[0] - 1) for before, after in pairwise(runs)]:
        ledger.fail(
            check,
            f"the {check} chunks in {chunks.folder} have a gap: {ranges_text(gaps)} is missing",
        )
