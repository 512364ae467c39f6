"""Flax's convention: a tree of collections, with kernels whose outputs come last."""

from collections.abc import Collection, Sequence

from ckptscope.core.tensors import Role, Tensor
from ckptscope.model.conventions.channels_last import ChannelsLast
from ckptscope.model.training.trainer_state import trainer_state


class Flax(ChannelsLast):
    """A tree that Flax or Orbax saved."""

    def weights_entry(self, tensors: Sequence[Tensor], entries: Collection[str]) -> str | None:
        """Return the usual entry, or the one around it if the model has tensors outside it.

        Each module is an entry here, so `model` may be only the body, beside `lm_head`.
        """
        entry = super().weights_entry(tensors, entries)
        if entry is None:
            return None
        parent, dot, key = entry.rpartition(".")
        trainers = trainer_state(tensors, entries, entry)
        beside = [
            own
            for own in tensors
            if not own.name.startswith(f"{entry}.") and own.name not in trainers
        ]
        statistics = f"{parent}{dot}batch_stats."
        has_statistics = any(own.name.startswith(statistics) for own in beside)
        has_other_modules = key != "params" and any(map(_is_weight, beside))
        if has_statistics or has_other_modules:
            return parent or None
        return entry


def _is_weight(tensor: Tensor) -> bool:
    return tensor.role is Role.WEIGHT and tensor.dtype.holds_reals and tensor.elements > 1


CONVENTION = Flax()
