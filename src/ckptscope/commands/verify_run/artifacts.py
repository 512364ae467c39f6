"""The model's files: present, sound, and the ones expected."""

from collections import Counter
from contextlib import closing
from fnmatch import fnmatchcase

from ckptscope.commands.verify import find_reference, mismatch
from ckptscope.commands.verify_run.ledger import Ledger
from ckptscope.core.documents import Json
from ckptscope.core.findings import Severity
from ckptscope.core.formatting import some_of
from ckptscope.formats.declaration import ConventionName
from ckptscope.formats.lookalikes import is_failed_download
from ckptscope.formats.probe import HEAD_BYTES
from ckptscope.formats.registry import claimed_by_name
from ckptscope.layouts.files import OpenFiles
from ckptscope.layouts.single_file import report_lone_split
from ckptscope.scan.digests import Digest, DigestTask, digest_all
from ckptscope.sources.inputs import record_input
from ckptscope.sources.local import LocalPath
from ckptscope.sources.session import Session, Target


def check_artifacts(
    folder: LocalPath,
    wanted: list[str],
    against: Target | None,
    revision: str,
    ledger: Ledger,
    session: Session,
) -> Json:
    source, reference, _ = (
        find_reference(folder, against, session) if against else (None, None, False)
    )
    expected = {entry.path: entry for entry in reference.files} if reference else {}
    if reference and reference.revision not in (None, revision):
        ledger.warnings.append(f"{source} is of revision {reference.revision}, not {revision}")
    paths = _resolve(folder, wanted, ledger)
    artifacts = {}
    for path, digest in zip(
        paths, digest_all([DigestTask(folder.child(path)) for path in paths], session), strict=True
    ):
        location = folder.child(path)
        record_input(location.path)  # a cluster may be the one to open it
        with ledger.checking("model"):
            if not isinstance(digest, Digest):
                raise digest
            artifacts[path] = {"bytes": digest.bytes, "sha256": digest.hex}
            if (
                claimed := claimed_by_name(path)
            ) and claimed.convention is ConventionName.LLAMA_CPP:
                artifacts[path] |= _describe(location, ledger)
            if reference and path not in expected:
                ledger.fail("model", f"{source} has no hash for {path}")
            elif reference and (reason := mismatch(expected[path], digest, location)):
                ledger.fail("model", f"{location} does not match {source}: {reason}")
    return artifacts


def _resolve(folder: LocalPath, wanted: list[str], ledger: Ledger) -> list[str]:
    present: list[str] = []
    with ledger.checking("model"):
        present = folder.files()
    paths = []
    for alternatives in (entry.split("|") for entry in wanted):
        found = [[path for path in present if fnmatchcase(path, name)] for name in alternatives]
        if unique := next((matches for matches in found if len(matches) == 1), None):
            paths += unique
        else:
            rivals = f", and several could stand for it: {some_of(found[-1])}" if found[-1] else ""
            ledger.fail("model", f"{folder.child(alternatives[0])} is missing{rivals}")
    return paths


def _describe(location: LocalPath, ledger: Ledger) -> Json:
    """Some converters write headers of their own kind, so only a sure loss is a failure."""
    files = OpenFiles()
    try:
        contents = files.read(location)
    finally:
        files.close()
    report_lone_split(contents)
    has_odd_types = contents.has("unknown-dtype") or contents.has("malformed")
    # Under another numbering sizes may be wrong, but offsets and the two float types are not.
    is_surely_cut = not has_odd_types or any(
        tensor.storage.offset >= contents.files[0].bytes or tensor.dtype in ("float32", "float16")
        for tensor in contents.tensors
        if tensor.storage and not tensor.complete
    )
    for item in contents.findings:
        is_cut = (item.code == "truncated" and is_surely_cut) or contents.files[0].bytes < 4
        is_absent = item.code in ("lfs-pointer", "html-page", "missing-shard")
        if is_cut or is_absent or (item.code == "unknown-format" and _is_failed_download(location)):
            ledger.fail("model", item.message)
        elif item.severity is not Severity.NOTE:
            ledger.warnings.append(item.message)
    sizes = Counter[str]()
    for tensor in contents.tensors:
        sizes[tensor.dtype] += tensor.bytes
    return {
        "architecture": contents.details.get("architecture"),
        "quantization": contents.details.get("quantization")
        or max(sizes, key=sizes.__getitem__, default=None),
        "tensor_count": None if contents.partial else len(contents.tensors),
    }


def _is_failed_download(location: LocalPath) -> bool:
    with closing(location.open()) as source:
        return is_failed_download(source.read_some(0, HEAD_BYTES))
