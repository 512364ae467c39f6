"""Makes one tensor of the pieces that ranks hold. Nothing is read until values are asked for."""

from collections.abc import Iterable, Sequence
from math import prod

from ckptscope.core.dtypes import DType
from ckptscope.core.ranks import Replica, Tile
from ckptscope.core.recipes import Chained
from ckptscope.core.shapes import Shape, form_grid
from ckptscope.core.tensors import Address, Derived, Storage, Tensor, Tiled
from ckptscope.formats.contents import Contents


def chained(name: str, dtype: DType, shape: Shape, parts: Iterable[Tensor]) -> Tensor:
    """Return the tensor that the parts' elements fill, one part after another."""
    # Tied weights are known by being equal in all but their names, so the parts have none.
    nameless = tuple(part._replace(name="") if part.name else part for part in parts)
    return Tensor(name, dtype, shape, assembly=Derived(Chained(), nameless))


def lost(name: str, dtype: DType, shape: Shape, save: Contents) -> Tensor:
    """Return a tensor that a save lacks a part of. It is listed, and reading it raises."""
    size = dtype.bytes_for(prod(shape))
    return Tensor(name, dtype, shape, Storage(Address(save.label, name), 0, size, missing=size))


def add_tiled(
    name: str,
    dtype: DType,
    shape: Shape,
    tiles: Iterable[Tile],
    merged: Contents,
    are_copies: bool = True,
) -> None:
    """Add the tensor that tiles make up. Of two in one place, the later is a replica.

    `are_copies` says whether the files record that, or it is only presumed.
    """
    by_box: dict[tuple[Shape, Shape], Tile] = {}
    for tile in tiles:
        first = by_box.setdefault((tile.origin, tile.tensor.shape), tile)
        if first is not tile:
            file = file_of(tile.tensor)
            merged.replicas.append(Replica(name, file, first.tensor, tile.tensor, are_copies))
    distinct = [by_box[box] for box in sorted(by_box)]

    is_short = sum(tile.tensor.elements for tile in distinct) < prod(shape)
    if not is_short and _cover_exactly(distinct, dtype, shape):
        merged.add(_of_tiles(name, dtype, shape, distinct))
        return
    merged.add(lost(name, dtype, shape, merged))
    if not is_short:
        merged.flag("mixed-ranks", "pieces that don't fit together", name)
    elif not any(item.is_damage for item in merged.findings):  # which would explain it
        merged.flag("missing-shard", "parts that no rank's file holds", name)


def _cover_exactly(tiles: Sequence[Tile], dtype: DType, shape: Shape) -> bool:
    """Return whether distinct tiles have the tensor's dtype, and cover each element once."""
    if not prod(shape):
        return not tiles
    if any(tile.tensor.dtype != dtype for tile in tiles):
        return False
    return form_grid([(tile.origin, tile.tensor.shape) for tile in tiles], shape)


def _of_tiles(name: str, dtype: DType, shape: Shape, tiles: Sequence[Tile]) -> Tensor:
    parts = tuple(tile.tensor._replace(name="") for tile in tiles)
    if all(part.shape[1:] == shape[1:] for part in parts):  # whole rows need no copying
        return chained(name, dtype, shape, parts)
    return Tensor(name, dtype, shape, assembly=Tiled(parts, tuple(tile.origin for tile in tiles)))


def add_replicated(
    name: str, copies: Sequence[Tensor], merged: Contents, is_recorded: bool
) -> None:
    """Add a tensor that each rank holds whole. The first rank's values are the ones taken."""
    original, *others = copies
    merged.add(original._replace(name=name))
    merged.replicas += [
        Replica(name, file_of(copy), original, copy, is_recorded)
        for copy in others
        if copy.storages
    ]


def file_of(tensor: Tensor) -> str:
    """Return the file that holds one rank's tensor."""
    return tensor.storages[0].address.file
