"""Describes a save that several ranks made: each rank's pieces, and the copies among them."""

from typing import NamedTuple

from ckptscope.core.dtypes import DType
from ckptscope.core.shapes import Shape
from ckptscope.core.tensors import Tensor


class Tile(NamedTuple):
    """A box of a larger tensor, and where in that its first element lies."""

    origin: Shape
    tensor: Tensor


class Piece(NamedTuple):
    """What one rank's file holds of a tensor that says how it is sharded.

    Attributes:
        kind: Its class: `DTensor` or `ShardedTensor`.
        dtype: The whole tensor's dtype.
        shape: The whole tensor's shape.
        tiles: The boxes that this rank holds.
        rank: This rank's number, where the file records it.
        ranks: How many ranks the file knows of.
        holders: How many of them share this tensor.
        sharding: How it is shared out, which is the same in each rank of one save.
        doubt: Why it isn't known where this rank's values lie, if it isn't.
    """

    kind: str
    dtype: DType
    shape: Shape
    tiles: tuple[Tile, ...]
    rank: int | None
    ranks: int
    holders: int
    sharding: object
    doubt: str = ""

    @property
    def is_whole(self) -> bool:
        """Whether this rank holds all of the tensor."""
        return [tile.tensor.shape for tile in self.tiles] == [self.shape]


class Replica(NamedTuple):
    """Values that a second file of a save holds too.

    Attributes:
        name: The whole path of the tensor that they belong to.
        file: The file that holds the copy.
        original: The values in the first file that has them.
        copy: What should be the same values.
        is_recorded: Whether the files say that it is a copy. If not, it may be another piece.
    """

    name: str
    file: str
    original: Tensor
    copy: Tensor
    is_recorded: bool = True
