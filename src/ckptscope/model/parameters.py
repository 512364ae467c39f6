"""From stored elements to parameters, one explained step at a time."""

from collections.abc import Mapping, Sequence

from ckptscope.core.manifest import Adjustment, Recount, RecountKind, Totals
from ckptscope.core.tensors import Role, Tensor, elements_in, stored_bytes
from ckptscope.formats.unread import UNREAD
from ckptscope.model.quantization.records import Quantization, Quantized
from ckptscope.model.roles import looks_like_buffer

_DESCRIPTIONS = {
    RecountKind.TIED: "tied weights, counted once",
    RecountKind.BUFFER: "buffers",
    RecountKind.QUANTIZATION: "quantization scales and bookkeeping",
    RecountKind.PLUMBING: "graph plumbing",
    RecountKind.OPTIMIZER: "optimizer state",
    RecountKind.EMA: "averaged (EMA) copies",
}
_STILL_PACKED = "counted as stored: their bits are not known, so the total may be too low"
_COUNTED_ROLES = (Role.WEIGHT, Role.CONSTANT)


def recount(tensors: Sequence[Tensor], quantization: Quantization) -> dict[str, Recount]:
    """By name, each tensor whose elements are not one parameter each, ties and trainers aside."""
    packed = {weight.packed.name: weight for weight in quantization.weights}
    recounts = {}
    for tensor in tensors:
        if tensor.name in quantization.state:
            recounts[tensor.name] = Recount(RecountKind.QUANTIZATION, 0, inferred=True)
        elif found := _by_itself(tensor) or (
            tensor.name in packed and _unpacked(packed[tensor.name])
        ):
            recounts[tensor.name] = found
    return recounts


def _unpacked(weight: Quantized) -> Recount | None:
    stored, inferred = weight.packed.elements, weight.packed.graph is None
    if weight.parameters is None:
        return Recount(
            RecountKind.PACKED,
            stored,
            True,
            f"{weight.scheme} weights, {_STILL_PACKED}",
            exact=False,
        )
    if weight.parameters == stored:
        return None
    return Recount(
        RecountKind.PACKED, weight.parameters, inferred, f"{weight.scheme} weights, unpacked"
    )


def _by_itself(tensor: Tensor) -> Recount | None:
    """What can be told without a look at other tensors."""
    if tensor.dtype == UNREAD:
        return Recount(RecountKind.PACKED, 0, False, "data that was not read", exact=False)
    if tensor.role not in _COUNTED_ROLES:
        return Recount(RecountKind(tensor.role), 0, inferred=tensor.graph is not None)
    if tensor.graph and tensor.graph.is_copy:
        return Recount(RecountKind.TIED, 0, inferred=True)
    if tensor.dtype == "float4_e2m1fn_x2":
        return Recount(RecountKind.PACKED, 2 * tensor.elements, False, "float4 pairs, unpacked")
    return Recount(RecountKind.BUFFER, 0, inferred=True) if looks_like_buffer(tensor) else None


def recounts_among(
    selected: Sequence[Tensor],
    prefix: str,
    recounts: Mapping[str, Recount],
    trainer_state: Mapping[str, RecountKind],
) -> dict[str, Recount]:
    """The recounts of a selection, whose names lack the `prefix` that those of the tables have."""
    found = {}
    for tensor in selected:
        name = prefix + tensor.name
        if tensor.alias_of is not None:
            found[tensor.name] = Recount(RecountKind.TIED, 0, inferred=False)
        elif name in trainer_state:
            found[tensor.name] = Recount(trainer_state[name], 0, inferred=True)
        elif name in recounts:
            found[tensor.name] = recounts[name]
    return found


def total(tensors: Sequence[Tensor], recounts: Mapping[str, Recount], partial: bool) -> Totals:
    steps: dict[Recount, list[int]] = {}
    for tensor in tensors if recounts else ():
        if found := recounts.get(tensor.name):
            steps.setdefault(found._replace(parameters=0), []).append(
                found.parameters - tensor.elements
            )
    adjustments = tuple(
        Adjustment(
            step.kind,
            step.description or _DESCRIPTIONS[step.kind],
            sum(changes),
            len(changes),
            step.inferred,
        )
        for step, changes in steps.items()
    )
    elements = elements_in(tensors)
    parameters = elements + sum(step.elements for step in adjustments)
    partial |= not all(step.exact for step in steps)
    return Totals(len(tensors), elements, stored_bytes(tensors), parameters, adjustments, partial)
