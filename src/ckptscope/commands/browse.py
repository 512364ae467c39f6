"""`browse`: an open model that answers questions one at a time. Any thread may ask."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.core.tensors import Role, Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, session_of
from ckptscope.model import derive
from ckptscope.model.hierarchy import Node, build_tree
from ckptscope.sources.session import Session, Target

if TYPE_CHECKING:
    from ckptscope.commands.check.command import Check
    from ckptscope.commands.diff.comparison import Comparison
    from ckptscope.scan.moments import Stats
    from ckptscope.scan.tiles import Tiles
    from ckptscope.values.numbers import Array


class Profile(NamedTuple):
    stats: "Stats"
    histogram: Sequence[int]
    tiles: "Tiles | None"  # for a tensor of two axes or more


class Explorer:
    """Each slow question takes a session of its own, whose progress hook may raise to cancel it."""

    def __init__(self, checkpoint: Checkpoint, against: Target | None, options: Options) -> None:
        self.checkpoint, self.manifest = checkpoint, checkpoint.manifest
        self.against, self._options = against, options
        self.session = session_of(options)
        self.tensors = [
            t for t in self.manifest.tensors if t.role is not Role.PLUMBING or options.get("all")
        ]
        self.is_remote = any(place.remote for place in checkpoint.files.locations)
        self._place = checkpoint.location or self.manifest.path

    def tree(self, collapse: bool) -> Node:
        return build_tree(self.manifest, self.tensors, None, collapse)

    def matching(self, text: str) -> list[Tensor]:
        found = self.tensors
        for word in text.lower().split():
            found = [tensor for tensor in found if word in tensor.label.lower()]
        return found

    def decoded(self, tensor: Tensor) -> Tensor:
        """As floats, where it is a quantized weight that we can decode."""
        found, _ = self.checkpoint.find(tensor.name, dequantize=True)
        return tensor if derive.is_unknowable(found) else found

    def matrix(self, tensor: Tensor) -> Tensor:
        """Its first axis by all the others. A vector is one column."""
        values = self.decoded(tensor)
        shape = values.value_shape
        return derive.reshaped(values, prod(shape[:1]), prod(shape[1:]))

    def check(self, quick: bool, session: Session) -> "Check":
        from ckptscope.commands.check.command import check

        return check(
            self._place,
            quick=quick,
            trust_config=self._options.get("trust_config", False),
            session=session,
        )

    def compare(self, session: Session) -> "Comparison":
        from ckptscope.commands.diff.command import diff

        options = self._options.copy()
        options["session"] = session
        return diff(self.against or self._place, self._place, **options)

    def profile(self, tensor: Tensor, session: Session) -> Profile:
        from ckptscope.scan import statistics
        from ckptscope.scan.moments import Stats
        from ckptscope.scan.passes import Input, measure_one
        from ckptscope.scan.tiles import no_tiles, tiles

        matrix = Input(self.matrix(tensor), self.checkpoint.store)
        stats = measure_one(statistics.measure, matrix, Stats(), session)
        if stats.min is None or stats.max is None:
            return Profile(stats, (), None)
        histogram = measure_one(
            partial(statistics.histogram, low=stats.min, high=stats.max),
            matrix,
            statistics.Histogram(),
            session,
        )
        is_matrix = min(matrix.tensor.shape) > 1
        return Profile(
            stats,
            histogram.counts,
            measure_one(tiles, matrix, no_tiles(matrix.tensor.shape), session)
            if is_matrix
            else None,
        )

    def excerpt(self, tensor: Tensor, rows: range, columns: range) -> "Array":
        """Of its matrix."""
        from ckptscope.values.decode import open_values
        from ckptscope.values.numbers import to_numbers

        values = open_values(self.matrix(tensor), self.checkpoint.store)
        bits = values.read_box((rows, columns))
        return to_numbers(bits.flatten(), values.dtype).reshape(bits.shape)
