"""Reads where a rank's values lie in a DTensor or a ShardedTensor that `torch.save` wrote."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from ckptscope.core.ranks import Piece, Tile
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor
from ckptscope.formats.contents import checked_shape
from ckptscope.formats.pytorch.records import attributes_of, state_fields
from ckptscope.formats.pytorch.storages import checked_count, dimensions_of

_MOST_BLOCKS = 1024  # of a strided shard, which has one for each rank of another mesh axis

# Makes the tensor that a value of the pickle stands for.
Rebuild = Callable[[Any], Tensor]
Runs = list[range]  # the indexes that a rank holds along one axis, in its own order


class _Placement(NamedTuple):
    """What one axis of a device mesh does to a tensor.

    Attributes:
        kind: Its class in torch, such as `Shard`.
        axis: The tensor's axis that it splits, if it does.
        blocks: The number of blocks, each of which it splits separately: torch's `split_factor`.
    """

    kind: str
    axis: int | None
    blocks: int


def dtensor_piece(whole: Tensor, state: Any, rebuild: Rebuild) -> tuple[Tensor, Piece]:
    """Return a DTensor's local tensor, and where it lies. Raise one of `STRUCTURE_ERRORS`."""
    fields = state_fields(state)
    local = rebuild(fields["_local_tensor"])
    spec = attributes_of(fields["_spec"])
    mesh = attributes_of(spec["mesh"])
    mesh_shape = _mesh_shape(mesh, rebuild)
    placements = tuple(_placement(record, len(whole.shape)) for record in spec["placements"])
    # A mesh that was cut from a larger one may still list all of that one's ranks.
    ranks = max(prod(mesh_shape), len(mesh.get("_flatten_rank_map", ())))
    rank = mesh.get("_rank")
    if rank is not None:
        rank = checked_count(rank)
    sharding = (mesh_shape, placements)
    piece = Piece("DTensor", whole.dtype, whole.shape, (), rank, ranks, prod(mesh_shape), sharding)

    coordinate = mesh["_coordinate_on_dim"]
    if coordinate is None:  # this rank is not in the mesh
        return local, piece
    if doubt := _why_not_placed(placements, spec):
        return local, piece._replace(doubt=doubt)
    runs = [[range(size)] for size in whole.shape]
    for placement, count, position in zip(placements, mesh_shape, coordinate, strict=True):
        if placement.axis is not None:
            runs[placement.axis] = _shard(runs[placement.axis], placement.blocks, count, position)
    if tuple(map(_length, runs)) != local.shape and local.elements:
        return local, piece._replace(doubt="its local shape is not what its placements give")
    return local, piece._replace(tiles=tuple(_tiles(local, runs)))


def _mesh_shape(mesh: dict[str, Any], rebuild: Rebuild) -> Shape:
    """Return a device mesh's shape, which releases of torch have kept in three ways."""
    if "_layout" not in mesh:
        return rebuild(mesh["mesh"]).shape
    layout = attributes_of(mesh["_layout"])
    if "axes" in layout:
        sizes = [attributes_of(axis)["shape"] for axis in layout["axes"]]
    else:
        sizes = _as_tuple(layout["shape"])
    return tuple(prod(map(checked_count, _as_tuple(size))) for size in sizes)


def _as_tuple(value: Any) -> Any:
    return (value,) if type(value) is int else value


def _placement(record: Any, axes: int) -> _Placement:
    kind = record.name.rpartition(".")[2]
    if kind not in ("Shard", "_StridedShard"):
        return _Placement(kind, None, 1)
    fields = attributes_of(record)
    blocks = checked_count(fields.get("split_factor", 1))
    if not 0 < blocks <= _MOST_BLOCKS:
        raise ValueError("an impossible strided shard")
    return _Placement(kind, range(axes)[fields["dim"]], blocks)


def _why_not_placed(placements: Sequence[_Placement], spec: dict[str, Any]) -> str | None:
    """Return why a rank's values are not plain boxes of the whole, if they aren't."""
    for placement in placements:
        if placement.axis is None and placement.kind != "Replicate":
            return f"its placement is {placement.kind}"
    if all(placement.blocks == 1 for placement in placements):
        for entry in spec.get("shard_order") or ():
            _, mesh_axes = entry.args
            if list(mesh_axes) != sorted(mesh_axes):
                return "it is sharded in another order than that of its mesh"
    return None


def _shard(runs: Runs, blocks: int, count: int, position: int) -> Runs:
    """Return what one of `count` ranks gets, where each of several blocks is shared out."""
    if not 0 <= position < count or len(runs) * blocks > _MOST_BLOCKS:
        raise ValueError("an impossible place in its mesh")
    own = []
    for block in range(blocks):
        own += _chunk(_chunk(runs, blocks, block), count, position)
    return own


def _chunk(runs: Runs, count: int, position: int) -> Runs:
    """Return one of the chunks that `torch.chunk` makes, of which the last may be short or none."""
    size = -(-_length(runs) // count)
    start, stop = position * size, (position + 1) * size
    chunk = []
    for run in runs:
        chunk.append(run[max(start, 0) : max(stop, 0)])
        start -= len(run)
        stop -= len(run)
    return [run for run in chunk if run]


def _length(runs: Runs) -> int:
    return sum(map(len, runs))


def _tiles(local: Tensor, runs: Sequence[Runs]) -> Iterator[Tile]:
    """Yield a local tensor's boxes: one for each combination of its axes' runs."""
    if not local.elements:
        return
    if prod(map(len, runs)) > _MOST_BLOCKS:
        raise ValueError("an impossible strided shard")
    for choice in product(*(range(len(own)) for own in runs)):
        box = local
        origin = []
        for axis, number in enumerate(choice):
            run = runs[axis][number]
            box = box.narrowed(axis, _length(runs[axis][:number]), len(run))
            origin.append(run.start)
        yield Tile(tuple(origin), box)


def sharded_tensor_piece(whole: Tensor, state: Any, rebuild: Rebuild) -> tuple[Tensor, Piece]:
    """Return a ShardedTensor's first local shard, and where all of its local shards lie."""
    local_shards, metadata, process_group, *_ = state
    tiles = []
    for shard in map(attributes_of, local_shards):
        offsets = attributes_of(shard["metadata"])["shard_offsets"]
        tile = Tile(checked_shape(dimensions_of(offsets), whole.name), rebuild(shard["tensor"]))
        if not len(tile.origin) == len(tile.tensor.shape) == len(whole.shape):
            raise ValueError("a shard with other axes than its tensor")
        if tile.tensor.elements:
            tiles.append(tile)

    group = attributes_of(process_group)
    rank = checked_count(group["global_rank"])
    ranks = checked_count(group["global_world_size"])
    holders = checked_count(group["local_world_size"])
    shards = len(attributes_of(metadata)["shards_metadata"])
    piece = Piece(
        "ShardedTensor", whole.dtype, whole.shape, tuple(tiles), rank, ranks, holders, shards
    )
    if not tiles:
        return Tensor("", whole.dtype, (0, *whole.shape[1:])), piece
    return tiles[0].tensor, piece


PIECE_READERS = {"DTensor": dtensor_piece, "ShardedTensor": sharded_tensor_piece}
