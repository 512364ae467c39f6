"""From stored elements to parameters, one explained step at a time."""

from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

from ckptscope.model.manifest import Adjustment, Recount, Totals
from ckptscope.model.tensors import Role, Tensor, elements_in, storages_of
from ckptscope.semantics.quantization.schemes import Packed, ReadScalars, packed_weights
from ckptscope.semantics.roles import looks_like_buffer

_DESCRIPTIONS = {
    "tied": "tied weights, counted once",
    "buffer": "buffers",
    "quantization": "quantization scales and bookkeeping",
    "plumbing": "graph plumbing",
    "optimizer": "optimizer state",
    "ema": "averaged (EMA) copies",
}
_STILL_PACKED = "counted as stored: no config.json gives their bits"


def recount(
    tensors: Sequence[Tensor],
    config: Mapping[str, Any],
    read: ReadScalars,
    trainers: Mapping[str, str],
) -> dict[str, Recount]:
    """`trainers` gives the kind of each tensor that is a trainer's own."""
    schemes = list(packed_weights(tensors, config, read))
    packed = {scheme.name: scheme for scheme in schemes if scheme.name}
    companions = {name for scheme in schemes for name in scheme.companions}
    recounts = {}
    for tensor in tensors if trainers or schemes else _unusual(tensors):
        if tensor.alias_of is not None:
            recounts[tensor.name] = Recount("tied", 0, inferred=False)
        elif tensor.name in trainers:
            recounts[tensor.name] = Recount(trainers[tensor.name], 0, inferred=True)
        elif tensor.name in companions:
            recounts[tensor.name] = Recount("quantization", 0, inferred=True)
        else:
            scheme = packed.get(tensor.name)
            if found := _unpacked(tensor, scheme) if scheme else _alone(tensor):
                recounts[tensor.name] = found
    return recounts


def _unusual(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Passes quickly over what are plainly ordinary weights, as most tensors are."""
    weight = Role.WEIGHT
    return [
        tensor
        for tensor in tensors
        if not tensor.name.endswith(".weight")
        or "rope_" in tensor.name
        or tensor.role is not weight
        or tensor.alias_of is not None
        or tensor.graph
        or tensor.dtype == "float4_e2m1fn_x2"
    ]


def _unpacked(tensor: Tensor, packed: Packed) -> Recount | None:
    if packed.parameters is None:
        return Recount("packed", tensor.elements, True, f"{packed.scheme} weights, {_STILL_PACKED}")
    if packed.parameters == tensor.elements:
        return None
    return Recount("packed", packed.parameters, True, f"{packed.scheme} weights, unpacked")


def _alone(tensor: Tensor) -> Recount | None:
    """What can be told without a look at other tensors."""
    if tensor.role not in (Role.WEIGHT, Role.CONSTANT):
        return Recount(tensor.role.value, 0, inferred=tensor.graph is not None)
    if tensor.graph and tensor.graph.is_copy:
        return Recount("tied", 0, inferred=True)
    if tensor.graph and tensor.graph.unpacked:
        return Recount("packed", tensor.graph.unpacked, False, "MatMulNBits weights, unpacked")
    if tensor.dtype == "float4_e2m1fn_x2":
        return Recount("packed", 2 * tensor.elements, False, "float4 pairs, unpacked")
    return Recount("buffer", 0, inferred=True) if looks_like_buffer(tensor) else None


def total(tensors: Sequence[Tensor], recounts: Mapping[str, Recount], partial: bool) -> Totals:
    steps: dict[Recount, list[int]] = {}
    for tensor in tensors if recounts else ():
        if found := recounts.get(tensor.name):
            steps.setdefault(found._replace(parameters=0), []).append(
                found.parameters - tensor.elements
            )
    adjustments = tuple(
        Adjustment(kind, description or _DESCRIPTIONS[kind], sum(changes), len(changes), inferred)
        for (kind, _, inferred, description), changes in steps.items()
    )
    elements = elements_in(tensors)
    parameters = elements + sum(step.elements for step in adjustments)
    return Totals(len(tensors), elements, stored_bytes(tensors), parameters, adjustments, partial)


def stored_bytes(tensors: Collection[Tensor]) -> int:
    return sum(map(attrgetter("size"), storages_of(tensors)))
