"""Merges shards into one checkpoint, for the layouts in which each file has some whole tensors."""

from collections.abc import Mapping, Sequence

from ckptscope.core.errors import DamageError, NotFoundError, over_limit
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.files import REMOTE_READS, OpenFiles
from ckptscope.sources.location import Location
from ckptscope.sources.threads import in_parallel

MOST_SHARDS = 20_000

# For each shard's file name, the tensors that it should hold, as far as that is known.
ExpectedTensors = Mapping[str, Sequence[str]]


def merge_shards(
    location: Location, expected: ExpectedTensors, files: OpenFiles, merged: Contents
) -> dict[str, Contents]:
    """Read the shards beside a file into `merged`, and report those that are missing.

    Returns:
        By file name, the shards whose tensors could all be listed.

    Raises:
        DamageError: There are more shards than any real checkpoint has.
    """
    if len(expected) > MOST_SHARDS:
        raise over_limit(location, f"more than {MOST_SHARDS:,} shards")

    def read(name: str) -> Contents | DamageError | None:
        try:
            shard = files.read(location.beside(name))
        except NotFoundError:
            return None
        except DamageError as error:
            return error
        if shard.has("missing-file"):  # a broken link
            return None
        return shard

    shards: dict[str, Contents] = {}
    missing = []
    jobs = REMOTE_READS if location.remote else 1
    for name, result in in_parallel(read, expected, jobs):
        if result is None:
            missing.append(name)
        elif isinstance(result, DamageError):
            merged.findings.append(result.finding)
        else:
            merged.absorb(result)
            shards[name] = result

    _add_tensors(shards, expected, merged)
    whole = {name: shard for name, shard in shards.items() if not shard.partial}
    merged.partial |= len(whole) < len(expected)
    merged.details["shards"] = len(expected)
    if missing:
        _report_missing(location, missing, expected, merged)
    merged.finish()
    return whole


def _add_tensors(
    shards: Mapping[str, Contents], expected: ExpectedTensors, merged: Contents
) -> None:
    """Add the shards' tensors. Of two with one name, the one that the index lists keeps it."""
    held: list[tuple[Tensor, bool]] = []
    for name, shard in shards.items():
        listed_here = set(expected[name])
        held += [(tensor, tensor.name in listed_here) for tensor in shard.tensors]

    listed = {tensor.name for tensor, is_listed in held if is_listed}
    rightful = [tensor for tensor, is_listed in held if is_listed or tensor.name not in listed]
    strays = [tensor for tensor, is_listed in held if not is_listed and tensor.name in listed]
    for tensor in rightful + strays:
        was_renamed = merged.add(tensor) is not tensor
        if was_renamed:
            merged.flag("index-mismatch", "a name that two shards use", tensor.name)


def _report_missing(
    location: Location, missing: Sequence[str], expected: ExpectedTensors, merged: Contents
) -> None:
    lost = [tensor for name in missing for tensor in expected[name]]
    shards = plural(len(expected), "shard")
    message = f"{location} lacks {len(missing):,} of {shards} ({some_of(missing)})"
    if lost:
        message += f", with {plural(len(lost), 'tensor')}"
    merged.report("missing-shard", message + "; the totals are partial", tensors=lost)
