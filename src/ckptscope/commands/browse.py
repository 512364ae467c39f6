"""Answers the questions that the command `browse` asks of an open model, one at a time.

What reads values is imported on first use, so that the first screen doesn't wait for NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from ckptscope.commands.tree import shown_tensors
from ckptscope.core.tensors import Tensor
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.loading.options import Options, session_of
from ckptscope.model import derive
from ckptscope.model.hierarchy import Node, build_tree
from ckptscope.sources.session import Session, Target

if TYPE_CHECKING:
    from ckptscope.commands.check.results import Check
    from ckptscope.commands.diff.comparison import Comparison
    from ckptscope.scan.moments import Stats
    from ckptscope.scan.tiles import Tiles
    from ckptscope.values.numbers import Array


@dataclass(frozen=True)
class Profile:
    """What the browser shows of one tensor's values.

    Attributes:
        stats: Their range, mean and spread.
        histogram: Their counts in equal bins, if any of them is finite.
        tiles: A coarse picture of them, for a tensor of two axes or more.
    """

    stats: "Stats"
    histogram: Sequence[int] = ()
    tiles: "Tiles | None" = None


class Explorer:
    """An open model, which any thread may query.

    Each slow question takes a session of its own, whose progress hook may raise to cancel it.

    Attributes:
        checkpoint: The model.
        manifest: Its selected tensors.
        tensors: Those of them that the tree shows.
        against: The model to compare it with.
        session: The one that it was opened with.
        is_remote: Whether its values must be fetched from another machine.
    """

    def __init__(
        self, checkpoint: Checkpoint, target: Target, against: Target | None, options: Options
    ) -> None:
        self.checkpoint = checkpoint
        self.manifest = checkpoint.manifest
        self.tensors = shown_tensors(self.manifest, options)
        self.against = against
        self.session = session_of(options)
        self.is_remote = checkpoint.files.is_remote
        self._options = options
        self._target = target

    def tree(self, collapse: bool) -> Node:
        """Return the hierarchy of its names."""
        return build_tree(self.manifest, self.tensors, None, collapse)

    def matching(self, text: str) -> list[Tensor]:
        """Return the tensors whose names hold every word of a search, in any case."""
        found = self.tensors
        for word in text.lower().split():
            found = [tensor for tensor in found if word in tensor.label.lower()]
        return found

    def decoded(self, tensor: Tensor) -> Tensor:
        """Return a tensor as floats if it is a quantized weight that can be decoded, else as is."""
        floats = self.checkpoint.find(tensor.name, dequantize=True).values
        if derive.is_unknowable(floats):
            return tensor
        return floats

    def matrix(self, tensor: Tensor) -> Tensor:
        """Return a tensor's values as its first axis by all the others. A vector is one column."""
        values = self.decoded(tensor)
        shape = values.value_shape
        return derive.reshaped(values, prod(shape[:1]), prod(shape[1:]))

    def check(self, quick: bool, session: Session) -> "Check":
        """Run `check` on the model."""
        from ckptscope.commands.check.command import check

        trust_config = self._options.get("trust_config", False)
        opened = self.checkpoint.location or self._target  # and not all else in its folder
        return check(opened, quick=quick, trust_config=trust_config, session=session)

    def compare(self, session: Session) -> "Comparison":
        """Run `diff`, with the other model as A and this one as B."""
        from ckptscope.commands.diff.command import diff

        options = self._options.copy()
        options["session"] = session
        return diff(self.against or self._target, self._target, **options)

    def profile(self, tensor: Tensor, session: Session) -> Profile:
        """Measure one tensor's values."""
        from ckptscope.scan import statistics
        from ckptscope.scan.moments import Stats
        from ckptscope.scan.passes import Input, measure_one
        from ckptscope.scan.tiles import no_tiles, tiles

        matrix = Input(self.matrix(tensor), self.checkpoint.store)
        stats = measure_one(statistics.measure, matrix, Stats(), session)
        if stats.min is None or stats.max is None:
            return Profile(stats)

        count_in_bins = partial(statistics.histogram, low=stats.min, high=stats.max)
        histogram = measure_one(count_in_bins, matrix, statistics.Histogram(), session)
        shape = matrix.tensor.shape
        if min(shape) <= 1:
            return Profile(stats, histogram.counts)
        picture = measure_one(tiles, matrix, no_tiles(shape), session)
        return Profile(stats, histogram.counts, picture)

    def excerpt(self, tensor: Tensor, rows: range, columns: range) -> "Array":
        """Read some rows and columns of a tensor's `matrix`."""
        from ckptscope.values.decode import open_values
        from ckptscope.values.numbers import to_numbers

        values = open_values(self.matrix(tensor), self.checkpoint.store)
        bits = values.read_box((rows, columns))
        return to_numbers(bits.flatten(), values.dtype).reshape(bits.shape)
