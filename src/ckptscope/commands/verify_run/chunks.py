"""Finds the numbered files in which a run wrote its reply, and checks that none is missing."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from ckptscope.commands.verify_run.ledger import Ledger, Subject
from ckptscope.model.collapsing import as_ranges, ranges_text
from ckptscope.sources.local import LocalPath


@dataclass(frozen=True)
class Chunks:
    """A folder's files that fit a template, by their numbers and in that order."""

    folder: LocalPath
    files: dict[int, LocalPath]


def find_chunks(
    root: LocalPath, template: str, round_number: int, check: Subject, ledger: Ledger
) -> Chunks:
    """Return a round's chunks, given their path from `root` with `{round}` and `{n}` in it."""
    path = template.replace("\\", "/").replace("{round}", f"{round_number:03}")
    before, suffix = path.split("{n}")
    parent, _, prefix = before.rpartition("/")
    folder = root.child(parent) if parent else root
    pattern = re.compile(f"{re.escape(prefix)}([0-9]{{1,9}}){re.escape(suffix)}")

    files: dict[int, LocalPath] = {}
    with ledger.checking(check):
        for name in sorted(_names_in(folder, suffix)):
            found = pattern.fullmatch(name)
            if found is None:
                continue
            number = int(found[1])
            if number in files:
                ledger.fail(check, f"{folder} has two chunks numbered {number}")
            files[number] = folder.child(name)
        if not files:
            ledger.fail(check, f"{folder} holds no {check} chunks ({prefix}N{suffix})")
    return Chunks(folder, dict(sorted(files.items())))


def check_sequence(chunks: Chunks, first: int, check: Subject, ledger: Ledger) -> None:
    """Fail unless the chunks' numbers count up from `first`, with no gap."""
    if not chunks.files:
        return
    subject = f"the {check} chunks in {chunks.folder}"
    lowest = min(chunks.files)
    if lowest != first:
        ledger.fail(check, f"{subject} start at {lowest}, not {first}")
    runs = as_ranges(chunks.files)
    gaps = [(end + 1, start - 1) for (_, end), (start, _) in pairwise(runs)]
    if gaps:
        ledger.fail(check, f"{subject} have a gap: {ranges_text(gaps)} is missing")


def check_text(root: LocalPath, template: str, round_number: int, ledger: Ledger) -> str:
    """Check a round's chunks of text, and return them joined."""
    chunks = find_chunks(root, template, round_number, "text", ledger)
    first = 0
    if round_number > 0:  # only the first round is known to count its text from 0
        first = min(chunks.files, default=0)
    check_sequence(chunks, first, "text", ledger)

    text = ""
    with ledger.checking("text"):
        # They are joined as bytes, since a chunk may end in the middle of a character.
        data = b"".join(file.read() for file in chunks.files.values())
        text = data.decode(errors="replace").strip()
        if chunks.files and not text:
            ledger.fail("text", f"the text chunks in {chunks.folder} are empty")
    return text


def _names_in(folder: LocalPath, suffix: str) -> set[str]:
    """Return a folder's files. Where each chunk has a subfolder, that promises its file too."""
    names = set(folder.files())
    _, slash, inner_path = suffix.partition("/")
    if slash:
        subfolders = [path.name for path in Path(folder.path).iterdir() if path.is_dir()]
        names.update(f"{subfolder}/{inner_path}" for subfolder in subfolders)
    return names
