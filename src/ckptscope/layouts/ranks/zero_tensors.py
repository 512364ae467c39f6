"""Lists a ZeRO save's weights under `module`, and their optimizer's state under `optimizer`."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from ckptscope.core.dtypes import FLOAT32, DType
from ckptscope.core.errors import malformed
from ckptscope.core.ranks import Replica
from ckptscope.core.recipes import Cast
from ckptscope.core.tensors import Derived, Role, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.layouts.ranks import joining
from ckptscope.layouts.ranks.zero_partitions import Partition, equal_spans
from ckptscope.layouts.ranks.zero_records import MODULE, ModelStates, OptimizerStates

_TRAINING_DTYPES = ("float16", "bfloat16")


def add_weights(
    models: Sequence[ModelStates],
    optimizers: Sequence[OptimizerStates],
    partitions: Mapping[str, Partition],
    merged: Contents,
) -> None:
    """Add the model's state dict, with the master weights in place of the trained parameters."""
    model = models[0]
    weights = dict(model.module)
    if optimizers[0].stage == 3:
        weights |= {name: _frozen(name, models) for name in model.frozen_shapes}
    for name, partition in partitions.items():
        flats = [own.masters[partition.group] for own in optimizers]
        weights[name] = _cut(flats, partition)
        merged.replicas += _replicas_in_module(name, model, weights[name], flats, partition)
    for name in model.module.keys() & set(map(str, model.buffers)):
        original, *copies = (own.module[name] for own in models)
        weights[name] = original._replace(role=Role.BUFFER)
        for own, copy in zip(models[1:], copies, strict=True):
            merged.replicas.append(Replica(MODULE + name, own.contents.label, original, copy))

    if all(flat.dtype == FLOAT32 for flat in optimizers[0].masters):
        weights = _widened(weights)
    for alias, source in model.shared.items():
        if source in weights and alias not in partitions:
            weights[alias] = weights[source]
        elif alias in weights and not weights[alias].elements:
            del weights[alias]  # it is tied to a frozen parameter that the save leaves out
    for name, tensor in weights.items():
        merged.add(tensor._replace(name=MODULE + name))
    for tensor in model.others:
        merged.add(tensor)


def add_lost_weights(model: ModelStates, merged: Contents) -> None:
    """List the weights of a save that lacks a rank, with their shapes and without values."""
    weights = dict(model.module)
    for shapes in (*model.groups, model.frozen_shapes):
        for name, shape in shapes.items():
            weights[name] = joining.lost(MODULE + name, FLOAT32, shape, merged)
    for alias, source in model.shared.items():
        if source in weights:
            weights[alias] = weights[source]
    for name, tensor in weights.items():
        if tensor.elements:  # only the first rank says which of the empty ones are shared
            merged.add(tensor._replace(name=MODULE + name))


def _cut(flats: Sequence[Tensor], partition: Partition) -> Tensor:
    """Return the parameter that is spread over these flat tensors, one from each rank."""
    parts = (flats[rank].narrowed(0, start, length) for rank, start, length in partition.spans)
    return joining.chained("", flats[0].dtype, partition.shape, parts)


def _frozen(name: str, models: Sequence[ModelStates]) -> Tensor:
    """Return a frozen parameter of stage 3, whose pieces are in the model files."""
    shape = models[0].frozen_shapes[name]
    spans = equal_spans(prod(shape), len(models), 0)
    piece = models[0].frozen.get(name)  # the others are known to have its shape
    if piece is None or len(piece.shape) != 1 or (spans and piece.elements < spans[0].length):
        raise malformed(models[0].contents.label, f"it lacks its piece of {name}")
    return _cut([own.frozen[name] for own in models], Partition(0, shape, spans))


def _replicas_in_module(
    name: str, model: ModelStates, master: Tensor, flats: Sequence[Tensor], partition: Partition
) -> Iterator[Replica]:
    """Yield each rank's span of a parameter that the model file holds too, in its training dtype.

    Comparing the two reveals a rank from another run, which nothing else in its file does.
    """
    trained = model.module.get(name)
    if trained is None or trained.shape != master.shape or trained.strides or trained.assembly:
        return
    flat = trained._replace(shape=(trained.elements,))
    position = 0
    for rank, start, length in partition.spans:
        copy = _cast(flats[rank].narrowed(0, start, length), trained.dtype)
        original = flat.narrowed(0, position, length)
        yield Replica(MODULE + name, joining.file_of(flats[rank]), original, copy)
        position += length


def _widened(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights with frozen parameters and buffers in float32 too, which is exact."""
    # bitsandbytes may keep a weight's codes in a float type, with its scales under its name.
    quantized = {name.rpartition(".")[0] for name in weights}
    widened = dict(weights)
    for name, tensor in weights.items():
        if tensor.dtype in _TRAINING_DTYPES and name not in quantized:
            widened[name] = _cast(tensor, FLOAT32)
    return widened


def _cast(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor.dtype == dtype or not (tensor.dtype.holds_reals and dtype.holds_reals):
        return tensor
    assembly = Derived(Cast(), (tensor._replace(name=""),))
    return Tensor("", dtype, tensor.shape, role=tensor.role, assembly=assembly)


def add_optimizer_state(
    optimizers: Sequence[OptimizerStates], partitions: Mapping[str, Partition], merged: Contents
) -> None:
    """Add the state as `optimizer.state.NAME.exp_avg`, and the rest as `optimizer.rank_N`."""
    flats_by_slot = {group: _flat_slots(optimizers, group) for group in optimizers[0].slots}
    for name, partition in partitions.items():
        prefix = f"optimizer.state.{name}."
        if step := optimizers[0].slots.get(partition.group, {}).get("step"):
            merged.add(step._replace(name=f"{prefix}step"))
        for slot, flats in flats_by_slot.get(partition.group, {}).items():
            merged.add(_cut(flats, partition)._replace(name=prefix + slot))

    for rank, own in enumerate(optimizers):
        listed = {flat.name for flat in own.masters}
        for group, slots in own.slots.items():
            cut_up = {"step", *flats_by_slot.get(group, ())}
            listed |= {tensor.name for slot, tensor in slots.items() if slot in cut_up}
        for tensor in own.contents.tensors:
            if tensor.name not in listed:
                _, _, path = tensor.name.partition(".")
                merged.add(tensor._replace(name=f"optimizer.rank_{rank}.{path}"))


def _flat_slots(optimizers: Sequence[OptimizerStates], group: int) -> dict[str, list[Tensor]]:
    """Return each rank's tensor, for the slots that have a float for each of the masters'."""
    found = {}
    for slot, first in optimizers[0].slots[group].items():
        flats = [own.slots.get(group, {}).get(slot) for own in optimizers]
        fitting = [
            flat
            for flat, own in zip(flats, optimizers, strict=True)
            if flat and flat.dtype == first.dtype and _is_laid_out_like_masters(flat, own, group)
        ]
        if slot != "step" and len(fitting) == len(optimizers):
            found[slot] = fitting
    return found


def _is_laid_out_like_masters(flat: Tensor, rank: OptimizerStates, group: int) -> bool:
    if len(flat.shape) != 1 or flat.assembly or not flat.dtype.holds_reals:
        return False
    if group >= len(rank.masters):
        return False
    padding = flat.elements - rank.masters[group].elements
    return 0 <= padding < 2 * max(rank.partition_counts)
