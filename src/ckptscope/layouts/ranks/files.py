"""Reads the files of a save's ranks, and reports those that are lost or don't belong."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise

from ckptscope.core.errors import DamageError, damage, over_limit
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import clip, plural, some_of
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import REMOTE_READS, format_named
from ckptscope.layouts.layout import Reading
from ckptscope.layouts.shards import MOST_SHARDS
from ckptscope.sources.location import Location
from ckptscope.sources.threads import in_parallel

_TRAINERS_MODULES = (
    "torch.", "deepspeed.", "megatron.", "argparse.", "builtins.", "collections.", "pathlib.",
)  # fmt: skip

ByRank = Mapping[int, Contents]


def files_by_rank(
    folder: Location, names: Iterable[str], pattern: re.Pattern[str]
) -> dict[int, Location]:
    """Return the files that match a pattern, in the order of its group `rank`."""
    matches = filter(None, map(pattern.fullmatch, names))
    files = {int(match["rank"]): folder.child(match[0]) for match in matches}
    return dict(sorted(files.items()))


def read_ranks(files: Mapping[int, Location], reading: Reading, merged: Contents) -> ByRank:
    """Read the ranks' headers, and return those whose tensors could all be listed.

    `merged` takes in their bytes and their findings, but no tensors and no metadata.
    """

    def read(rank: int) -> Contents:
        if files[rank] == reading.file:
            return reading.contents
        return reading.files.read(files[rank])

    jobs = REMOTE_READS if reading.file.remote else 1
    ranks = dict(in_parallel(read, files, jobs))
    merged.format = merged.format or format_named(reading.file.name)
    for contents in ranks.values():
        absorb_file(contents, merged)
    _report_renamed(files, ranks, merged)
    return {rank: contents for rank, contents in ranks.items() if not contents.partial}


def absorb_file(contents: Contents, merged: Contents) -> None:
    """Take in one file's bytes, imports and findings. A note that each rank has is kept once."""
    merged.partial |= contents.partial
    merged.files += contents.files
    merged.openers |= contents.openers
    merged.checksums += contents.checksums
    if imports := contents.details.get("imports"):
        merged.details["imports"] = list(dict.fromkeys(merged.details.get("imports", []) + imports))
    for item in contents.findings:
        if item.severity is not Severity.NOTE or not merged.has(item.code):
            merged.findings.append(item)


def _report_renamed(files: Mapping[int, Location], ranks: ByRank, merged: Contents) -> None:
    """Report a file that was saved under another rank's name, which torch keeps in its archive."""
    stems = {rank: posixpath.splitext(file.name)[0] for rank, file in files.items()}
    all_stems = set(stems.values())
    for rank, contents in ranks.items():
        members = (address.member for address in contents.openers if address.member)
        saved_as, _, _ = next(members, "").partition("/")
        if saved_as != stems[rank] and saved_as in all_stems:
            message = f"{contents.label} was saved as {saved_as}, and so is another rank's file"
            merged.report("mixed-ranks", message, "give each rank its own file")


def report_lost(
    present: Collection[int], count: int, merged: Contents, kind: str = "file", first: int = 0
) -> None:
    """Report the ranks of `count` that have no file, and the files that no rank wrote.

    Raises:
        DamageError: There are more ranks than any real save has.
    """
    if count > MOST_SHARDS:
        raise over_limit(merged.label, f"more than {MOST_SHARDS:,} ranks")
    expected = range(first, first + count)
    if lost := [str(rank) for rank in expected if rank not in present]:
        which = f"{'ranks' if len(lost) > 1 else 'rank'} {some_of(lost, 8)}"
        message = f"{merged.label} lacks the {kind} of {which}, of {plural(count, 'rank')}"
        merged.report("missing-shard", message, "copy it from the machine that the rank ran on")
    if surplus := [str(rank) for rank in present if rank not in expected]:
        message = (
            f"{merged.label} was saved by {plural(count, 'rank')}, and also has the {kind} of "
            f"rank {some_of(surplus)}, from another run"
        )
        merged.report("mixed-ranks", message, "remove what the other run left")


def refuse_mixed(ranks: Sequence[tuple[Contents, Mapping[str, object]]]) -> None:
    """Raise DamageError if ranks differ in something that they all record alike in one save.

    Args:
        ranks: Each one's file, and what it records, under the names to use in a message.
    """
    for (one, expected), (other, facts) in pairwise(ranks):
        for name, value in facts.items():
            earlier = expected.get(name)
            if value == earlier or repr(value) == repr(earlier):  # NaN is unequal to itself
                continue
            difference = f"they differ in their {name}"
            if isinstance(value, int | float | str):
                difference += f" ({clip(str(earlier), 40)} and {clip(str(value), 40)})"
            raise mixed_ranks(one, other, difference)


def mixed_ranks(one: Contents, other: Contents, difference: str) -> DamageError:
    """Return the error for two files that can't be from the same save."""
    files = f"{one.label} and {other.label}"
    return damage("mixed-ranks", f"{files} are from different steps or runs: {difference}")


def unknown_layout(merged: Contents, reason: str, hint: str = "") -> DamageError:
    """Return the error for ranks that may be sound, and that can't be put together."""
    return damage("unknown-layout", f"{merged.label} can't be put together: {reason}", hint)


def record_ranks(merged: Contents, layout: str, ranks: int) -> None:
    """Put a save's layout and its number of ranks among its details."""
    merged.details = {"layout": layout, "ranks": ranks} | merged.details


def drop_note_on_own_classes(merged: Contents) -> None:
    """Drop the note on a pickle's imports, if they are only those that any such save has."""
    if all(name.startswith(_TRAINERS_MODULES) for name in merged.details.get("imports", ())):
        merged.findings = [item for item in merged.findings if item.code != "foreign-class"]
