"""Checks a folder's files against a record, a checksum list or the hub, for `verify`."""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum

from ckptscope.commands.references import Hashes, describe_mismatch, find_hashes
from ckptscope.core.arguments import checked_arguments
from ckptscope.core.documents import Json, document
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import natural_order
from ckptscope.core.showing import viewable
from ckptscope.layouts.discovery import claims_to_be_weights
from ckptscope.layouts.indexed_shards import shards_listed
from ckptscope.layouts.names import shard_series
from ckptscope.loading.targets import locate
from ckptscope.scan.digests import DigestTask, digest_all
from ckptscope.sources.location import Location, PathKind
from ckptscope.sources.session import Session, Target
from ckptscope.userfiles.checksum_lists import Expected

_GRAPH_DATA = re.compile(r"(?P<graph>.*\.onnx)[._]data(_\d+)?")


class FileStatus(StrEnum):
    """How a file compares with what is listed."""

    OK = "ok"
    MISSING = "missing"
    MISMATCH = "mismatch"
    EXTRA = "extra"  # it is there, and is not listed
    NOT_DOWNLOADED = "not-downloaded"  # the hub has it, and what is there doesn't need it


@dataclass(frozen=True)
class Verified:
    """One file's status, with the reason for it where that isn't plain."""

    path: str
    status: FileStatus
    reason: str | None = None

    @property
    def fails(self) -> bool:
        """Whether it makes the folder fail."""
        return self.status in (FileStatus.MISSING, FileStatus.MISMATCH)


@viewable
@dataclass(frozen=True)
class Verification:
    """The result of `verify`.

    Attributes:
        folder: The folder that was checked.
        against: Where the hashes came from.
        revision: The commit or the label that they belong to, if they state one.
        files: Each file that is listed or present, in natural order.
    """

    folder: str
    against: str
    revision: str | None
    files: list[Verified]

    @property
    def ok(self) -> bool:
        """Whether no file is missing or has other content."""
        return not any(file.fails for file in self.files)

    @property
    def tally(self) -> Counter[FileStatus]:
        """The number of files that have each status."""
        return Counter(file.status for file in self.files)

    def to_json(self) -> Json:
        """Return what `--json` prints."""
        return document(**asdict(self), ok=self.ok)


@checked_arguments
def verify(
    folder: Target = ".", *, against: Target | None = None, session: Session | None = None
) -> Verification:
    """Check that a folder's files have the hashes that are listed for them.

    Args:
        folder: The model's folder.
        against: The expected hashes, as a record that `hash` wrote, a checksum list, or
            `hf://owner/repo`. By default they are in the folder's own SHA256SUMS.
        session: The `Session` whose threads, messages and connections to use.

    Returns:
        The status of each file. The result is not `ok` if a file is missing or has other content.
        An extra file is not a failure.

    Raises:
        AccessError: The folder, one of its files or the hashes can't be read.
        UsageError: `folder` is a file, or `against` holds no hashes.
    """
    session = session or Session()
    root, kind = locate(folder, session)
    if kind is not PathKind.FOLDER:
        raise UsageError(f"{root} is not a folder", "name the folder; a list goes after --against")
    present = _present_files(root, session)
    hashes = find_hashes(root, against, session)
    expected = _expected_files(hashes, present)
    for key, entry in expected.items():
        if key not in present and root.child(entry.path).exists():
            present[key] = entry.path  # it is in a folder that the walk skips

    found = [key for key in expected if key in present]
    files = list(_compare([(expected[key], root.child(present[key])) for key in found], session))

    absent = [entry.path for key, entry in expected.items() if key not in present]
    if hashes.is_from_hub:
        files += _judge_not_downloaded(absent, found, root)
    else:
        files += [Verified(path, FileStatus.MISSING) for path in absent]

    for key, path in present.items():
        is_the_list = str(root.child(path)) == str(hashes.source)
        if key not in expected and not is_the_list:
            files.append(Verified(path, FileStatus.EXTRA))

    files.sort(key=lambda file: natural_order(file.path))
    return Verification(str(root), str(hashes.source), hashes.revision, files)


def _key_of(path: str) -> str:
    """Return a path as it is compared: macOS may store an accented letter as two code points."""
    return unicodedata.normalize("NFC", path)


def _present_files(root: Location, session: Session) -> dict[str, str]:
    """Return the path of each file under a folder, by its key."""
    paths, unreadable = root.walk()
    for error in unreadable:  # a listed file in such a subfolder raises when it is read
        session.notify(error.message)
    return {_key_of(path): path for path in paths}


def _expected_files(hashes: Hashes, present: Mapping[str, str]) -> dict[str, Expected]:
    """Return each listed file by its key, in the spelling under which it is present, if any."""
    entries = [entry.as_spelled_in(present) for entry in hashes.files]
    return {_key_of(entry.path): entry for entry in entries}


def _compare(files: Sequence[tuple[Expected, Location]], session: Session) -> Iterator[Verified]:
    """Hash files that are both listed and present, and yield the status of each."""
    tasks = [DigestTask(location, expected.is_git_blob) for expected, location in files]
    for (expected, location), digest in zip(files, digest_all(tasks, session), strict=True):
        reason = describe_mismatch(expected, digest, location)
        if reason:
            yield Verified(expected.path, FileStatus.MISMATCH, reason)
        else:
            yield Verified(expected.path, FileStatus.OK)


def _judge_not_downloaded(
    absent: Sequence[str], downloaded: Sequence[str], root: Location
) -> Iterator[Verified]:
    """Yield the status of each file that a repository on the hub has, and the folder lacks.

    Nobody downloads every format of a model, but what was begun must be whole.
    """
    indexed_shards = shards_listed(root, downloaded)
    series_begun = set(filter(None, map(shard_series, downloaded)))
    graphs_lacking_data = {found["graph"] for found in map(_GRAPH_DATA.fullmatch, absent) if found}
    graphs_begun = tuple(graphs_lacking_data.intersection(downloaded))
    has_weights = any(_is_weights(path) for path in downloaded if path not in graphs_lacking_data)
    # Where no name says which files are the weights, an empty folder lacks them all the same.
    needs_any_file = not downloaded and not any(map(_is_weights, absent))

    for path in absent:
        if path in indexed_shards or shard_series(path) in series_begun:
            yield Verified(path, FileStatus.MISSING, "a shard of a checkpoint that is present")
        elif path.startswith(graphs_begun):
            yield Verified(path, FileStatus.MISSING, "the external data of a graph that is present")
        elif not has_weights and (_is_weights(path) or needs_any_file):
            yield Verified(path, FileStatus.MISSING, "no weights are present at all")
        else:
            yield Verified(path, FileStatus.NOT_DOWNLOADED)


def _is_weights(path: str) -> bool:
    return claims_to_be_weights(posixpath.basename(path))
