"""Flax's convention: a tree of collections, with kernels whose outputs come last."""

from collections.abc import Collection, Sequence

from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.conventions.channels_last import ChannelsLast


class Flax(ChannelsLast):
    """A tree that Flax or Orbax saved."""

    def weights_entry(self, tensors: Sequence[Tensor], entries: Collection[str]) -> str | None:
        """Return the entry with `params` alone, unless the model's `batch_stats` lie beside it."""
        entry = super().weights_entry(tensors, entries)
        parent, dot, _ = (entry or "").rpartition(".")
        statistics = f"{parent}{dot}batch_stats."
        if any(own.role is Role.BUFFER and own.name.startswith(statistics) for own in tensors):
            return parent or None
        return entry


CONVENTION = Flax()
