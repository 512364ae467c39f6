"""Counts parameters, and explains each step by which the count differs from the elements."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckptscope.core.dtypes import UNREAD
from ckptscope.core.manifest import Adjustment, Recount, RecountKind, Totals
from ckptscope.core.tensors import Role, Tensor, elements_in, stored_bytes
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
_SUPPOSED_BUFFER = Recount(RecountKind.BUFFER, 0, inferred=True)
_SCALE = Recount(RecountKind.QUANTIZATION, 0, inferred=True)
KNOWN_BUFFER = Recount(RecountKind.BUFFER, 0, inferred=False)


def recount(tensors: Sequence[Tensor], quantization: Quantization) -> dict[str, Recount]:
    """Return, by name, each tensor whose elements are not one parameter each.

    Ties and a trainer's state depend on the selection, so `recounts_among` adds those.
    """
    packed = {weight.packed.name: weight for weight in quantization.weights}
    recounts = {}
    for tensor in tensors:
        if tensor.name in quantization.state:
            recounts[tensor.name] = _SCALE
            continue
        found = _recount_alone(tensor)
        if found is None and tensor.name in packed:
            found = _recount_packed(packed[tensor.name])
        if found is not None:
            recounts[tensor.name] = found
    return recounts


def _recount_alone(tensor: Tensor) -> Recount | None:
    """Return a tensor's recount, if that doesn't depend on any other tensor."""
    if tensor.dtype == UNREAD:
        description = "data that was not read"
        return Recount(RecountKind.PACKED, 0, inferred=False, description=description, exact=False)
    if tensor.role not in _COUNTED_ROLES:
        return Recount(RecountKind(tensor.role), 0, inferred=tensor.is_in_graph)
    if tensor.graph and tensor.graph.is_copy:  # a property would cost a call for every tensor
        return Recount(RecountKind.TIED, 0, inferred=True)
    if tensor.dtype == "float4_e2m1fn_x2":
        description = "float4 pairs, unpacked"
        return Recount(
            RecountKind.PACKED, 2 * tensor.elements, inferred=False, description=description
        )
    if looks_like_buffer(tensor):
        return _SUPPOSED_BUFFER
    return None


def _recount_packed(weight: Quantized) -> Recount | None:
    """Return how many parameters a quantized weight's codes stand for, if not one each."""
    stored = weight.packed.elements
    if weight.parameters == stored:
        return None
    if weight.parameters is None:
        description = f"{weight.scheme} weights, {_STILL_PACKED}"
        return Recount(
            RecountKind.PACKED, stored, inferred=True, description=description, exact=False
        )
    inferred = not weight.packed.is_in_graph  # a graph's node states the bits
    description = f"{weight.scheme} weights, unpacked"
    return Recount(RecountKind.PACKED, weight.parameters, inferred, description)


def supposed_buffers(recounts: Mapping[str, Recount]) -> set[str]:
    """Return the tensors that are taken for buffers only because of their names and shapes."""
    return {name for name, found in recounts.items() if found == _SUPPOSED_BUFFER}


def with_known_buffers(
    recounts: Mapping[str, Recount], is_buffer: Mapping[str, bool]
) -> dict[str, Recount]:
    """Return the recounts, corrected by what a model's class says of some tensors."""
    corrected = dict(recounts)
    for name, is_one in is_buffer.items():
        if corrected.get(name) == _SUPPOSED_BUFFER:
            del corrected[name]
        if is_one:
            corrected.setdefault(name, KNOWN_BUFFER)
    return corrected


def recounts_among(
    selected: Sequence[Tensor],
    prefix: str,
    recounts: Mapping[str, Recount],
    trainer_state: Mapping[str, RecountKind],
    ties: Sequence[Sequence[str]],
) -> dict[str, Recount]:
    """Return the recounts of a selection, by its own names.

    Args:
        selected: The tensors, with their aliases marked.
        prefix: What turns their names into whole paths.
        recounts: What `recount` gave, by whole path.
        trainer_state: What each of a trainer's own tensors is, by whole path.
        ties: The sets of tensors that the model's class makes one, by whole path.
    """
    found = {}
    for tensor in selected:
        name = prefix + tensor.name
        if tensor.alias_of is not None:
            found[tensor.name] = Recount(RecountKind.TIED, 0, inferred=False)
        elif name in trainer_state:
            found[tensor.name] = Recount(trainer_state[name], 0, inferred=True)
        elif name in recounts:
            found[tensor.name] = recounts[name]
    if ties:
        counted = {prefix + tensor.name for tensor in selected if tensor.name not in found}
        for group in ties:
            copies = [path.removeprefix(prefix) for path in group if path in counted][1:]
            found |= dict.fromkeys(copies, Recount(RecountKind.TIED, 0, inferred=True))
    return found


def total(tensors: Sequence[Tensor], recounts: Mapping[str, Recount], partial: bool) -> Totals:
    """Return the totals of these tensors. `partial` says that some could not be listed."""
    changes = _changes_by_reason(tensors, recounts)
    adjustments = tuple(_adjustment(reason, by_tensor) for reason, by_tensor in changes.items())
    elements = elements_in(tensors)
    return Totals(
        tensors=len(tensors),
        elements=elements,
        bytes=stored_bytes(tensors),
        parameters=elements + sum(adjustment.elements for adjustment in adjustments),
        adjustments=adjustments,
        partial=partial or not all(reason.exact for reason in changes),
    )


def _changes_by_reason(
    tensors: Sequence[Tensor], recounts: Mapping[str, Recount]
) -> dict[Recount, list[int]]:
    """Return how each recounted tensor changes the total. A reason is a recount with no count."""
    changes: dict[Recount, list[int]] = defaultdict(list)
    if not recounts:
        return changes
    for tensor in tensors:
        if found := recounts.get(tensor.name):
            reason = found._replace(parameters=0)
            changes[reason].append(found.parameters - tensor.elements)
    return changes


def _adjustment(reason: Recount, changes: list[int]) -> Adjustment:
    description = reason.description or _DESCRIPTIONS[reason.kind]
    return Adjustment(reason.kind, description, sum(changes), len(changes), reason.inferred)
