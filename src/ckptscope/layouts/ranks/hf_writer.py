"""The layout of torch's `HuggingFaceStorageWriter`, when each rank writes its own safetensors.

Each file's header has its tensors' offsets. None has their whole shapes, or the number of ranks.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ckptscope.core.errors import malformed
from ckptscope.core.formatting import some_of
from ckptscope.core.ranks import Tile
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import Contents, checked_shape
from ckptscope.formats.jsontext import json_object
from ckptscope.layouts.layout import Reading
from ckptscope.layouts.ranks.files import files_by_rank, read_ranks, record_ranks, report_lost
from ckptscope.layouts.ranks.joining import add_tiled
from ckptscope.layouts.ranks.layout import RankLayout, report_one_rank
from ckptscope.layouts.ranks.splits import is_embedding, norm_widths
from ckptscope.sources.location import Location

_NAME = re.compile(r"shard-(?P<rank>\d{5})-(?P<part>model-\d{5}-of-(?P<parts>\d{5})\.safetensors)")
_OFFSETS = "DCP_SHARDING_INFO"
_LAYOUT = "HuggingFaceStorageWriter"


class HuggingFaceWriter(RankLayout):
    """The files `shard-RANK-model-PART-of-PARTS.safetensors` of one folder."""

    def save_of(self, file: Location) -> Location | None:
        """Return the pattern of those names."""
        if _NAME.fullmatch(file.name) is None:
            return None
        return file.parent.child("shard-*.safetensors")

    def report_part(self, reading: Reading) -> None:
        """Say that any of the file's tensors may be a piece."""
        contents = reading.contents
        if _OFFSETS in contents.metadata:
            names = [tensor.name for tensor in contents.tensors]
            report_one_rank(contents, f"a save by torch's {_LAYOUT}", reading.file.parent, names)

    def gather(self, reading: Reading, merged: Contents) -> None:
        """Put each tensor together from its boxes, which show how far it reaches."""
        folder = reading.file.parent
        names = list(filter(None, map(_NAME.fullmatch, folder.files(recursive=False))))
        count = max(int(name["rank"]) for name in names)
        record_ranks(merged, _LAYOUT, count)
        _report_lost_parts(names, merged)

        tiles: dict[str, list[Tile]] = defaultdict(list)
        for part in sorted({name["part"] for name in names}):
            pattern = re.compile(rf"shard-(?P<rank>\d+)-{re.escape(part)}")
            files = files_by_rank(folder, (name[0] for name in names), pattern)
            for contents in read_ranks(files, reading, merged).values():
                merged.metadata |= contents.metadata
                for name, tile in _tiles_in(contents):
                    tiles[name].append(tile)
            report_lost(files, count, merged, part, first=1)
        merged.metadata.pop(_OFFSETS, None)
        merged.partial |= merged.has("missing-shard")  # the shapes may be too small

        for name, own in tiles.items():
            filled = [tile for tile in own if tile.tensor.elements]
            add_tiled(name, own[0].tensor.dtype, _reach(filled or own), filled, merged)
        merged.may_lack_last_rank = not _ends_unevenly(tiles.values())
        if merged.may_lack_last_rank and not merged.partial:
            _report_short_norms(merged.tensors, merged)


def _report_lost_parts(names: Sequence[re.Match[str]], merged: Contents) -> None:
    """Report the numbered parts of the model that no rank has."""
    present = {name["part"] for name in names}
    count = max(int(name["parts"]) for name in names)
    parts = (f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))
    if lost := [part for part in parts if part not in present]:
        merged.report("missing-shard", f"{merged.label} lacks every rank's {some_of(lost)}")


def _tiles_in(contents: Contents) -> Iterable[tuple[str, Tile]]:
    offsets = json_object(str(contents.metadata.get(_OFFSETS, "{}")).encode(), contents.label)
    for tensor in contents.tensors:
        entry = offsets.get(tensor.name)
        if not isinstance(entry, Mapping):
            raise malformed(contents.label, f"its {_OFFSETS} doesn't place {tensor.name}")
        origin = checked_shape(entry.get("saved_offsets"), contents.label)
        if len(origin) != len(tensor.shape):
            raise malformed(contents.label, f"the offsets of {tensor.name} don't fit its axes")
        yield tensor.name, Tile(origin, tensor)


def _reach(tiles: Sequence[Tile]) -> Shape:
    """Return the smallest shape that holds these tiles."""
    ends = [map(sum, zip(tile.origin, tile.tensor.shape, strict=True)) for tile in tiles]
    return tuple(map(max, zip(*ends, strict=False)))


def _ends_unevenly(tensors: Iterable[Sequence[Tile]]) -> bool:
    """Return whether, on a mesh of one axis, the last rank is known by its shorter pieces."""
    by_rows = []
    for tiles in tensors:
        if any(any(tile.origin[1:]) for tile in tiles):
            return False
        by_rows.append([tile.tensor.shape[0] for tile in tiles if tile.origin])
    ranks = max(map(len, by_rows), default=0)
    # A tensor with very few rows ends early, on a rank that is not the last.
    return any(len(rows) == ranks > 1 and ranks < rows[-1] < rows[0] for rows in by_rows)


def _report_short_norms(tensors: Sequence[Tensor], merged: Contents) -> None:
    """Report a model whose norms, which are split, are shorter than its embedding is wide."""
    widest = max(norm_widths(tensors), default=0)
    for embedding in filter(is_embedding, tensors):
        if 0 < widest < embedding.shape[1]:
            message = (
                f"{merged.label} lacks its last rank, or more: its norms have {widest:,} elements, "
                f"and {embedding.name} is {embedding.shape[1]:,} wide"
            )
            merged.report("missing-shard", message, "copy every rank's files into one folder")
            merged.partial = True
            return


LAYOUT = HuggingFaceWriter()
