"""The layout of shards that are named like `model-00002-of-00003.gguf`, and need no index."""

from collections.abc import Mapping, Sequence

from ckptscope.formats.contents import Contents
from ckptscope.layouts.layout import Layout, Reading, all_but_first
from ckptscope.layouts.names import NUMBERED, shard_series
from ckptscope.layouts.shards import merge_shards
from ckptscope.sources.location import Location


class NumberedShards(Layout):
    """A GGUF's splits, or any other shards that no index lists."""

    def secondary_files(self, folder: Location, names: Sequence[str]) -> set[str]:
        """Return all but the first shard of each series."""
        return all_but_first(names, shard_series)

    def read(self, reading: Reading) -> Contents | None:
        """Read the whole series that a numbered shard belongs to; None for any other file."""
        file = reading.file
        numbered = NUMBERED.fullmatch(file.name)
        if numbered is None:
            return None
        stem, _, count, extension = numbered.groups()
        names = [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]
        if file.name not in names:  # such as one that counts from 0
            return None

        merged = Contents(str(file))
        with merged.surviving_damage():
            shards = merge_shards(file, dict.fromkeys(names, ()), reading.files, merged)
            _check_order(names, shards, merged)
            _check_tensor_count(merged)
        return merged


def _check_order(names: Sequence[str], shards: Mapping[str, Contents], merged: Contents) -> None:
    """Report each of a GGUF's splits that states another number than its name has."""
    for number, name in enumerate(names):
        shard = shards.get(name)
        if shard and shard.metadata.get("split.no", number) != number:
            message = f"{shard.label} says that it is another part of the split"
            merged.report("index-mismatch", message)


def _check_tensor_count(merged: Contents) -> None:
    found = len(merged.tensors)
    stated = merged.metadata.get("split.tensors.count", found)
    if stated != found and not merged.partial:
        message = f"{merged.label}: the split has {found} tensors, not {stated}"
        merged.report("index-mismatch", message)


LAYOUT = NumberedShards()
