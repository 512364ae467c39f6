"""Checks the model files that a run used: that they are present, sound, and the expected ones."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from fnmatch import fnmatchcase

from ckptscope.commands.references import Hashes, describe_mismatch, find_hashes
from ckptscope.commands.verify_run.ledger import Ledger
from ckptscope.core.documents import Json
from ckptscope.core.errors import CkptscopeError
from ckptscope.core.findings import Finding, Severity
from ckptscope.core.formatting import some_of
from ckptscope.formats.contents import Contents
from ckptscope.formats.lookalikes import is_failed_download
from ckptscope.formats.probe import HEAD_BYTES
from ckptscope.layouts.files import read_headers
from ckptscope.layouts.names import extension_of
from ckptscope.layouts.single_file import report_lone_split
from ckptscope.scan.digests import Digest, DigestTask, digest_all
from ckptscope.sources.inputs import record_input
from ckptscope.sources.local import LocalPath
from ckptscope.sources.session import Session, Target

_CODES_OF_ABSENCE = ("lfs-pointer", "html-page", "missing-shard")
_MAGIC_BYTES = 4


def check_artifacts(
    folder: LocalPath,
    wanted: Sequence[str],
    against: Target | None,
    revision: str,
    ledger: Ledger,
    session: Session,
) -> Json:
    """Check a model's files, and return what the report says of each.

    Args:
        folder: The model's folder.
        wanted: A glob for each file. `a|b` takes the first of those that matches exactly one.
        against: The hashes that they must have, if any.
        revision: The one that the run is said to have used.
        ledger: Takes the failures and warnings.
        session: The threads and connections to use.
    """
    hashes = None
    if against:
        hashes = find_hashes(folder, against, session)
        if hashes.revision not in (None, revision):
            ledger.warn(f"{hashes.source} is of revision {hashes.revision}, not {revision}")

    paths = _find_files(folder, wanted, ledger)
    digests = digest_all([DigestTask(folder.child(path)) for path in paths], session)
    artifacts = {}
    for path, digest in zip(paths, digests, strict=True):
        file = folder.child(path)
        record_input(file.path)  # a cluster may be the one to open it
        with ledger.checking("model"):
            if not isinstance(digest, Digest):
                raise digest
            artifacts[path] = {"bytes": digest.bytes, "sha256": digest.hex}
            if extension_of(path) == ".gguf":
                artifacts[path] |= _check_gguf(file, ledger)
            if hashes:
                _check_hash(path, file, digest, hashes, ledger, session)
    return artifacts


def _find_files(folder: LocalPath, wanted: Sequence[str], ledger: Ledger) -> list[str]:
    """Return the path of each wanted file, and fail for those that aren't there."""
    present: list[str] = []
    with ledger.checking("model"):
        present = folder.files()
    paths = []
    for entry in wanted:
        globs = entry.split("|")
        for glob in globs:
            matches = [path for path in present if fnmatchcase(path, glob)]
            if len(matches) == 1:
                paths += matches
                break
        else:
            message = f"{folder.child(globs[0])} is missing"
            if matches:
                message += f", and several could stand for it: {some_of(matches)}"
            ledger.fail("model", message)
    return paths


def _check_hash(
    path: str, file: LocalPath, sha256: Digest, hashes: Hashes, ledger: Ledger, session: Session
) -> None:
    expected = next((entry for entry in hashes.files if entry.path == path), None)
    if expected is None:
        ledger.fail("model", f"{hashes.source} has no hash for {path}")
        return
    digest: Digest | CkptscopeError = sha256
    if expected.is_git_blob:  # as the hub has for a small file
        (digest,) = digest_all([DigestTask(file, as_git_blob=True)], session)
    reason = describe_mismatch(expected, digest, file)
    if reason:
        ledger.fail("model", f"{file} does not match {hashes.source}: {reason}")


def _check_gguf(file: LocalPath, ledger: Ledger) -> Json:
    """Check a GGUF's header, and return what the report says of it.

    Some converters write headers of their own kind, so only a sure loss is a failure.
    """
    contents = read_headers(file)
    report_lone_split(contents)
    for item in contents.findings:
        if _is_sure_loss(item, contents, file):
            ledger.fail("model", item.message)
        elif item.severity is not Severity.NOTE:
            ledger.warn(item.message)
    return {
        "architecture": contents.details.get("architecture"),
        "quantization": contents.details.get("quantization") or _main_dtype(contents),
        "tensor_count": None if contents.partial else len(contents.tensors),
    }


def _is_sure_loss(item: Finding, contents: Contents, file: LocalPath) -> bool:
    """Return whether a finding proves that some of a file is not there."""
    if item.code in _CODES_OF_ABSENCE or contents.files[0].bytes < _MAGIC_BYTES:
        return True
    if item.code == "truncated":
        return _is_surely_truncated(contents)
    if item.code == "unknown-format":
        with closing(file.open()) as source:
            return is_failed_download(source.read_some(0, HEAD_BYTES))
    return False


def _is_surely_truncated(contents: Contents) -> bool:
    """Return whether a file is too short even if its writer numbers the types in another way.

    Sizes may then be wrong, but offsets and the two float types are not.
    """
    has_odd_types = contents.has("unknown-dtype") or contents.has("malformed")
    if not has_odd_types:
        return True
    for tensor in contents.tensors:
        if tensor.storage is None or tensor.complete:
            continue
        starts_past_the_end = tensor.storage.offset >= contents.files[0].bytes
        if starts_past_the_end or tensor.dtype in ("float32", "float16"):
            return True
    return False


def _main_dtype(contents: Contents) -> str | None:
    """Return the dtype that takes up the most bytes."""
    sizes: Counter[str] = Counter()
    for tensor in contents.tensors:
        sizes[tensor.dtype] += tensor.bytes
    return max(sizes, key=lambda dtype: sizes[dtype], default=None)
