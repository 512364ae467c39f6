"""Finds what a model's class makes of stored tensors: its buffers, its ties, and any misfit."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptscope.architectures.architecture import Architecture, Shapes
from ckptscope.architectures.errors import NotKnownError, RefusedError
from ckptscope.architectures.fitting import fit
from ckptscope.core.tensors import Tensor


class Placement(NamedTuple):
    """What a class makes of some stored tensors, by their whole paths.

    Attributes:
        is_buffer: Whether it is a buffer, for each tensor that was in question and has a place.
        ties: Each set of two or more that the loader makes one, with the original first.
    """

    is_buffer: Mapping[str, bool]
    ties: list[list[str]]


def place(
    tensors: Sequence[Tensor],
    prefix: str,
    architecture: Architecture,
    groups: list[list[str]],
    supposed_buffers: set[str],
) -> Placement:
    """Return which tensors are buffers, and which are tied.

    Following the loader's renamings takes time, so only tensors of a likely shape are followed.

    Args:
        tensors: All that a checkpoint holds.
        prefix: What the paths of the model's own tensors start with.
        architecture: Its class, built with its config.
        groups: The sets of the class's tensors that are one.
        supposed_buffers: The paths of the tensors that are named like buffers.
    """
    expected = architecture.tensors
    buffer_shapes = {own.shape for own in expected.values() if own.is_buffer}
    shapes = buffer_shapes | {expected[name].shape for group in groups for name in group}
    likely = [own for own in tensors if own.shape in shapes or own.name in supposed_buffers]
    if None in shapes:  # the tables lack the shape of one, so it may be any
        likely = list(tensors)
    if len(likely) < 2 and not (buffer_shapes or supposed_buffers):  # a tie takes two
        return Placement({}, [])

    inside = (tensor for tensor in likely if tensor.name.startswith(prefix))
    try:
        arrived, _ = architecture.arrivals(
            {tensor.name.removeprefix(prefix): tensor.shape for tensor in inside}
        )
    except (NotKnownError, RefusedError):
        return Placement({}, [])
    paths = {
        name: prefix + arrival.stored[0]
        for name, arrival in arrived.items()
        if len(arrival.stored) == 1
        and name in expected
        and expected[name].shape in (None, arrival.shape)
    }
    stored_groups = ([paths[name] for name in group if name in paths] for group in groups)
    return Placement(
        is_buffer={path: expected[name].is_buffer for name, path in paths.items()},
        ties=[group for group in stored_groups if len(group) > 1],
    )


def has_misshapen(architecture: Architecture, stored: Shapes) -> bool:
    """Return whether a stored tensor is known to have another shape than its class gives it."""
    try:
        return bool(fit(architecture, stored).misshapen)
    except (NotKnownError, RefusedError):
        return False
