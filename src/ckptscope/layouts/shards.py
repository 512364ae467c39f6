"""Shards are one checkpoint, whichever of its files is named."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from ckptscope.core.errors import (
    DamageError,
    ForbiddenError,
    NotFoundError,
    malformed,
    over_limit,
    too_many_tensors,
)
from ckptscope.core.findings import Finding
from ckptscope.core.formatting import natural_order, plural, some_of
from ckptscope.core.limits import MAX_TENSORS
from ckptscope.core.manifest import File
from ckptscope.core.tensors import Address, Tensor, stored_bytes
from ckptscope.formats.contents import Contents
from ckptscope.formats.jsontext import bounded, json_object
from ckptscope.formats.registry import claimed_by_name
from ckptscope.layouts.companions import encoding_findings
from ckptscope.layouts.files import OpenFiles, names_beside
from ckptscope.sources.base import Memory
from ckptscope.sources.inputs import not_recording_inputs
from ckptscope.sources.location import Location
from ckptscope.sources.threads import in_parallel

NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<extension>\.\w+)")
INDEX_NAME = re.compile(r".*\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json")
_MOST_SHARDS = 20_000
_REMOTE_READS = 8


class ShardIndex(NamedTuple):
    weight_map: dict[str, str]
    metadata: dict[str, Any]
    size: int
    findings: list[Finding]


def read_index(location: Location) -> ShardIndex:
    data = location.read()
    if len(data) > 8 * MAX_TENSORS and data.count(b'":') > MAX_TENSORS + _MOST_SHARDS:
        raise too_many_tensors(location)
    try:
        document = json_object(data, location)
    except DamageError as error:
        from ckptscope.formats.lookalikes import stand_in

        impostor = stand_in(Memory(Address(str(location)), data))
        raise impostor.error(location) if impostor else error from None
    weight_map, metadata = document.get("weight_map"), document.get("metadata")
    if (
        not isinstance(weight_map, dict)
        or not weight_map
        or set(map(type, weight_map.values())) != {str}
    ):
        raise malformed(location, "it has no weight_map from tensor names to files")
    return ShardIndex(
        weight_map,
        bounded(metadata, location) if isinstance(metadata, dict) else {},
        len(data),
        encoding_findings(data, location),
    )


@not_recording_inputs()  # an index that lists other files is no input
def index_of(shard: Location) -> Location | None:
    """The index beside a file that lists it."""
    numbered = NUMBERED.fullmatch(shard.name)
    if (claimed := claimed_by_name(shard.name)) and not claimed.has_shard_index:
        return None
    if shard.listable:
        names = list(filter(INDEX_NAME.fullmatch, names_beside(shard)))
    else:
        names = [f"{numbered['stem']}{numbered['extension']}.index.json"] if numbered else []
    for index in map(shard.parent.child, sorted(names)):
        with suppress(NotFoundError, ForbiddenError, DamageError):
            if shard.name in read_index(index).weight_map.values():
                return index
    return None


def read_indexed(location: Location, files: OpenFiles) -> Contents:
    merged = Contents(str(location))
    with merged.surviving_damage():
        index = read_index(location)
        merged.files.append(File(str(location), index.size))
        merged.metadata |= index.metadata
        merged.has_index = True
        listed: dict[str, list[str]] = {}
        order = cache(natural_order)
        for tensor, name in sorted(index.weight_map.items(), key=lambda item: order(item[1])):
            listed.setdefault(name, []).append(tensor)
        shards = _read_shards(location, listed, files, merged)
        claimed = claimed_by_name(next(iter(listed))) or claimed_by_name(".pt")
        merged.format = merged.format or (claimed and claimed.name)
        for name, shard in shards.items():
            _compare_with_index(set(listed[name]), shard, merged)
        present = {tensor.name for tensor in merged.tensors}
        merged.promised = [
            tensor for name in shards for tensor in listed[name] if tensor not in present
        ]
        _compare_total_size(index, merged)
        merged.findings += index.findings
    return merged


def read_numbered(location: Location, numbered: re.Match[str], files: OpenFiles) -> Contents:
    """`model-00002-of-00003.gguf` and its kin, which need no index."""
    stem, _, count, extension = numbered.groups()
    names = [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]
    if location.name not in names:
        return files.read(location)
    merged = Contents(str(location))
    with merged.surviving_damage():
        shards = _read_shards(location, {name: [] for name in names}, files, merged)
        for number, name in enumerate(names):
            stated = shards[name].metadata.get("split.no", number) if name in shards else number
            if stated != number:
                merged.report(
                    "index-mismatch",
                    f"{shards[name].label} says that it is another part of the split",
                )
        expected = merged.metadata.get("split.tensors.count", len(merged.tensors))
        if not merged.partial and expected != len(merged.tensors):
            message = f"{location}: the split has {len(merged.tensors)} tensors, not {expected}"
            merged.report("index-mismatch", message)
    return merged


def report_lone_split(contents: Contents) -> None:
    if (count := contents.parts) > 1:
        contents.partial = True
        message = (
            f"{contents.label} is one of {count} parts, and its name doesn't lead to the others"
        )
        contents.report(
            "missing-shard", message, f"name the parts NAME-00001-of-{count:05}.gguf and so on"
        )


def _read_shards(
    location: Location, expected: dict[str, list[str]], files: OpenFiles, merged: Contents
) -> dict[str, Contents]:
    """Merges the shards, and gives those whose tensors could all be listed."""
    if len(expected) > _MOST_SHARDS:
        raise over_limit(location, f"more than {_MOST_SHARDS:,} shards")

    def read(name: str) -> Contents | DamageError | None:
        try:
            return files.read(location.beside(name))
        except NotFoundError:
            return None
        except DamageError as error:
            return error

    whole, missing = {}, []
    held: list[tuple[Tensor, bool]] = []
    for name, shard in in_parallel(read, expected, _REMOTE_READS if location.remote else 1):
        if shard is None or (isinstance(shard, Contents) and shard.has("missing-file")):
            missing.append(name)
        elif isinstance(shard, DamageError):
            merged.findings.append(shard.finding)
        else:
            merged.absorb(shard)
            listed = set(expected[name])
            held += [(tensor, tensor.name in listed) for tensor in shard.tensors]
            if not shard.partial:
                whole[name] = shard
    _add_tensors(held, merged)
    merged.partial |= len(whole) < len(expected)
    merged.details["shards"] = len(expected)
    if missing:
        lost = [tensor for name in missing for tensor in expected[name]]
        shards = plural(len(expected), "shard")
        message = f"{location} lacks {len(missing):,} of {shards} ({some_of(missing)})"
        message += f", with {plural(len(lost), 'tensor')}" if lost else ""
        merged.report("missing-shard", message + "; the totals are partial", tensors=lost)
    merged.finish()
    return whole


def _add_tensors(held: list[tuple[Tensor, bool]], merged: Contents) -> None:
    """Of a name that two shards use, the copy that the index lists is the one that keeps it."""
    listed = {tensor.name for tensor, is_listed in held if is_listed}
    strays = [tensor for tensor, is_listed in held if not is_listed and tensor.name in listed]
    first = [tensor for tensor, is_listed in held if is_listed or tensor.name not in listed]
    for tensor in first + strays:
        if merged.add(tensor) is not tensor:
            merged.flag("index-mismatch", "a name that two shards use", tensor.name)


def _compare_with_index(listed: set[str], shard: Contents, merged: Contents) -> None:
    held = {tensor.name for tensor in shard.tensors}

    def report(names: Iterable[str], problem: str) -> None:
        if found := sorted(names):
            message = f"{shard.label} {problem}: {some_of(found)}"
            merged.report("index-mismatch", message, tensors=found)

    report(listed - held, "lacks tensors that the index puts in it")
    report(held - listed, "has tensors that the index doesn't put in it")


def _compare_total_size(index: ShardIndex, merged: Contents) -> None:
    stated = index.metadata.get("total_size")
    if type(stated) is not int or merged.partial or merged.has("index-mismatch"):
        return
    # Writers differ in whether ties count twice, and whether headers count.
    actual = stored_bytes(merged.tensors)
    by_name = sum(tensor.bytes for tensor in merged.tensors)
    if stated not in (0, actual, by_name, sum(file.bytes for file in merged.files[1:])):
        message = (
            f"{merged.label} gives a total_size of {stated:,} bytes, and the shards hold {actual:,}"
        )
        merged.report("index-mismatch", message)
