"""The layout of shards with a JSON index, such as `model.safetensors.index.json`."""

import posixpath
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from ckptscope.core.errors import (
    AccessError,
    DamageError,
    ForbiddenError,
    NotFoundError,
    malformed,
    too_many_tensors,
)
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import natural_order, some_of
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.manifest import File
from ckptscope.core.tensors import stored_bytes
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.registry import claimed_by_name, declared
from ckptscope.layouts.companions import encoding_findings, refuse_stand_in
from ckptscope.layouts.files import OpenFiles, format_named, names_beside
from ckptscope.layouts.layout import Layout, Reading
from ckptscope.layouts.names import (
    INDEX_NAME,
    NUMBERED,
    PORTED_INDEXES,
    index_names_for,
    is_named_as_index,
    loader_name,
    shard_series,
)
from ckptscope.layouts.shards import MOST_SHARDS, merge_shards
from ckptscope.sources.inputs import not_recording_inputs
from ckptscope.sources.location import Location


class IndexedShards(Layout):
    """An index and its shards, whichever of those files is named."""

    def claims_name(self, name: str) -> bool:
        """Return whether a file is named as an index."""
        return INDEX_NAME.fullmatch(name) is not None

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return the shards that the folder's indexes list, and the indexes that are stale."""
        secondary = set()
        for index, shards in _shards_by_index(folder, names).items():
            secondary |= {index} if _is_stale(index, shards, names) else shards
            if index.endswith(".h5.index.json"):  # transformers may leave an empty first shard
                series = set(map(shard_series, shards)) - {None}
                secondary |= {name for name in names if shard_series(name) in series}
        return secondary

    def read(self, reading: Reading) -> Contents | None:
        """Read all the shards, given their index or one of them; None for any other file."""
        if is_named_as_index(reading.file.name):
            return _read_shards(reading.file, reading.files)
        if reading.was_discovered:
            return None
        index = _index_that_lists(reading.file)
        if index is None:
            return None
        return _read_shards(index, reading.files)


class _Index(NamedTuple):
    weight_map: dict[str, str]  # each tensor's file
    metadata: dict[str, Any] | None
    size: int
    findings: list[Finding]


def shards_listed(folder: Location, names: Iterable[str]) -> set[str]:
    """Return the paths of the shards that the indexes among a folder's files list."""
    return set().union(*_shards_by_index(folder, names).values())


def stale_indexes(folder: Location, names: Collection[str]) -> set[str]:
    """Return the paths of the indexes among a folder's files that are left from another save."""
    listed = _shards_by_index(folder, names)
    return {index for index, shards in listed.items() if _is_stale(index, shards, names)}


def _is_stale(index: str, shards: set[str], names: Collection[str]) -> bool:
    """Return whether none of an index's shards exists, and a loader takes other weights.

    That happens when the model is saved again under the same name, or when a download skips the
    `.bin` shards or another framework's.
    """
    if not shards.isdisjoint(names):
        return False
    folder, name = posixpath.split(index)
    beside = (posixpath.basename(path) for path in names if posixpath.dirname(path) == folder)
    loaded = list(filter(None, map(loader_name, beside)))
    if name in PORTED_INDEXES:
        return bool(loaded)
    own = loader_name(name)
    if own is None:
        return False
    others = (other for other in loaded if other.family == own.family)
    is_outranked = own.is_bin and not all(other.is_bin for other in others)
    return is_outranked or any(index in index_names_for(path) for path in names)


def _shards_by_index(folder: Location, names: Iterable[str]) -> dict[str, set[str]]:
    listed = {}
    for name in filter(INDEX_NAME.fullmatch, names):
        try:
            index = _read_index(folder.child(name))
        except (AccessError, DamageError):
            continue  # opening it will say why
        parent = posixpath.dirname(name)
        shards = set(index.weight_map.values())
        listed[name] = {posixpath.normpath(posixpath.join(parent, shard)) for shard in shards}
    return listed


def _read_index(location: Location) -> _Index:
    data = location.read()
    has_room_for_too_many = len(data) > 8 * MAX_TENSORS  # counting the keys takes time
    if has_room_for_too_many and data.count(b'":') > MAX_TENSORS + MOST_SHARDS:
        raise too_many_tensors(location)
    try:
        document = json_object(data, location)
    except DamageError:
        refuse_stand_in(data, location)
        raise

    weight_map = document.get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise malformed(location, "it has no weight_map from tensor names to files")
    metadata = document.get("metadata")
    if not isinstance(metadata, dict):
        metadata = None
    findings = encoding_findings(data, location)
    return _Index(weight_map, bounded(metadata, location), len(data), findings)


@not_recording_inputs()  # an index that lists other files is not an input
def _index_that_lists(shard: Location) -> Location | None:
    for name in sorted(_possible_indexes(shard)):
        location = shard.parent.child(name)
        try:
            index = _read_index(location)
        except (NotFoundError, ForbiddenError, DamageError):
            continue
        if shard.name in index.weight_map.values():
            return location
    return None


def _possible_indexes(shard: Location) -> list[str]:
    """Return the names of the indexes that may be in a file's folder."""
    claimed = claimed_by_name(shard.name)
    if claimed and not claimed.has_shard_index:
        return []
    if shard.listable:
        return list(filter(INDEX_NAME.fullmatch, names_beside(shard)))
    # A guess costs a request, so it is made only for a file that is named as a shard.
    if not NUMBERED.fullmatch(shard.name):
        return []
    return index_names_for(shard.name)


def _read_shards(location: Location, files: OpenFiles) -> Contents:
    """Read an index's shards as one checkpoint, and report where they disagree with it."""
    merged = Contents(str(location))
    with merged.surviving_damage():
        index = _read_index(location)
        merged.files.append(File(str(location), index.size))
        merged.metadata |= index.metadata or {}
        merged.index_has_metadata = index.metadata is not None
        merged.has_index = True
        listed = _tensors_by_shard(index)
        shards = merge_shards(location, listed, files, merged)
        if merged.format is None:  # no shard could be read
            merged.format = format_named(next(iter(listed))) or format_named(".pt")

        present = {tensor.name for tensor in merged.tensors}
        for name, shard in shards.items():
            _compare_with_index(set(listed[name]), shard, merged)
            merged.promised += [tensor for tensor in listed[name] if tensor not in present]
        _compare_total_size(index, merged)
        merged.findings += index.findings
    return merged


def _tensors_by_shard(index: _Index) -> dict[str, list[str]]:
    """Return the names of each shard's tensors, with the shards in natural order."""
    listed: dict[str, list[str]] = {}
    for tensor, shard in index.weight_map.items():
        listed.setdefault(shard, []).append(tensor)
    return {
        shard: list(map(declared(format_named(shard)).name_for_indexed, listed[shard]))
        for shard in sorted(listed, key=natural_order)
    }


def _compare_with_index(listed: set[str], shard: Contents, merged: Contents) -> None:
    held = {tensor.name for tensor in shard.tensors}

    def report(names: Collection[str], problem: str) -> None:
        if names:
            in_order = sorted(names)
            message = f"{shard.label} {problem}: {some_of(in_order)}"
            merged.report("index-mismatch", message, tensors=in_order)

    report(listed - held, "lacks tensors that the index puts in it")
    report(held - listed, "has tensors that the index doesn't put in it")


def _compare_total_size(index: _Index, merged: Contents) -> None:
    stated = (index.metadata or {}).get("total_size")
    if type(stated) is not int or merged.partial or merged.has("index-mismatch"):
        return
    # Writers differ in whether ties count twice, and whether headers count.
    stored = stored_bytes(merged.tensors)
    with_ties = sum(tensor.bytes for tensor in merged.tensors)
    with_headers = sum(file.bytes for file in merged.files[1:])
    if stated in (0, stored, with_ties, with_headers):
        return
    message = (
        f"{merged.label} gives a total_size of {stated:,} bytes, and the shards hold {stored:,}"
    )
    merged.report("index-mismatch", message)


LAYOUT = IndexedShards()
