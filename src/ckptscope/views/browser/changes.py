"""Sums up how the tensors of one of the browser's rows differ from the other model's."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckptscope.core.manifest import Manifest
from ckptscope.core.tensors import Tensor
from ckptscope.model.heat import EQUAL

if TYPE_CHECKING:
    from ckptscope.commands.diff.pairs import TensorError


class Change(NamedTuple):
    """How far a row's tensors have moved.

    Attributes:
        rel_l2: The relative L2 error of the counted tensors, taken together.
        counted: How many are counted: the parameters that changed; or if none did, the buffers.
        worst: The label of the counted tensor with the largest error.
        worst_error: That error.
        is_of_counters: Whether nothing but counters changed, whose error means nothing.
    """

    rel_l2: float
    counted: int
    worst: str
    worst_error: "TensorError"
    is_of_counters: bool


def change_of(
    tensors: Sequence[Tensor], errors: "Mapping[str, TensorError]", manifest: Manifest
) -> Change | None:
    """Return how some tensors have changed, or None if they are equal."""
    if not errors:
        return None
    from ckptscope.commands.diff.pairs import overall_error  # the first screen needs no NumPy

    known = (tensor for tensor in tensors if tensor.label in errors)
    changed = [tensor for tensor in known if errors[tensor.label].rel_l2 != EQUAL]
    if not changed:
        return None
    measured = [tensor for tensor in changed if not errors[tensor.label].is_counter]
    parameters = list(filter(manifest.parameters_of, measured))
    counted = {tensor.label: errors[tensor.label] for tensor in parameters or measured or changed}
    worst = max(counted, key=lambda label: counted[label].rel_l2)
    overall = overall_error(list(counted.values()))
    return Change(overall, len(counted), worst, counted[worst], not measured)
