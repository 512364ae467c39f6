"""Pairs a config's tensors with stored ones that its loader takes under other names."""

from collections.abc import Iterable

from ckptscope.architectures.architecture import Architecture
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.pairing import Pairing
from ckptscope.model.weights import Weight


def pair_by_class(pairing: Pairing) -> None:
    """Pair the weights that a config's class loads into one place, such as `gamma` and `weight`."""
    for direction in pairing.directions():
        own, other = direction.own, direction.other
        if own.checkpoint.format.has_values or not own.model.architecture:
            continue
        described = _by_place(own.unpaired.values(), own.model.architecture)
        stored = _by_place(other.unpaired.values(), own.model.architecture)
        places = (place for place in described if place in stored)
        direction.take([Match(described[at], stored[at], (PairedBy.LOADER_NAME,)) for at in places])


def _by_place(weights: Iterable[Weight], architecture: Architecture) -> dict[str, Weight]:
    """Return the weights that are loaded as they are, by the model's tensor that each fills."""
    by_name = {weight.name: weight for weight in weights}
    try:
        arrived, _ = architecture.arrivals({name: own.shape for name, own in by_name.items()})
    except (NotKnownError, RefusedError):
        return {}
    return {
        place: by_name[arrival.stored[0]]
        for place, arrival in arrived.items()
        if not arrival.is_converted
    }
