"""Finds the tensors that are a trainer's own: optimizer state, and averaged weights."""

import re
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter

from ckptscope.core.manifest import RecountKind
from ckptscope.core.tensors import Role, Tensor, elements_in
from ckptscope.model.selection import prefix_of

# For the last key of a container. A module may have such a name too, but is not a container.
_CONTAINERS = {
    RecountKind.OPTIMIZER: r"(?i)(\w*_)?(opt|optim|optimizers?)(_\w*)?|optimizer\w*|exp_avg\w*",
    RecountKind.EMA: r"(?i)(\w*_)?ema(_\w*)?|swa(_\w*)?"
    r"|averaged?(_?(model|param|state|weight)\w*)?|averaging\w*|current_model_state",
}
_FLAT_COPIES = ("model_ema.", "ema_model.")  # Stable Diffusion keeps these in its state dict
_FLAX_COLLECTIONS = ("params", "batch_stats")  # a train state's model is both, so it has no entry
_FLAX_AVERAGES = ("ema_params.", "params_ema.", "ema_batch_stats.")
_AVERAGED_COUNTER = "n_averaged"
_SLOTS = (".exp_avg", ".exp_avg_sq", ".momentum_buffer", ".square_avg")
_COUNTERS = ("step", "global_step", "iteration", "epoch", "loss")
_LONGEST_KEY = 60
_DEEPEST = 3  # levels, of a container's path
_MOST_PREFIXES = 100


def trainer_state(
    tensors: Sequence[Tensor], entries: Collection[str], weights_entry: str | None
) -> dict[str, RecountKind]:
    """Return OPTIMIZER or EMA for each tensor of a trainer's own, by its whole path.

    Args:
        tensors: All of the file's, under their whole paths.
        entries: The paths that are containers, and not just prefixes of flat names.
        weights_entry: The entry that holds the weights, where the file holds more.
    """
    prefixes = _state_prefixes(entries, weights_entry)
    prefixes[RecountKind.EMA] += _averaged_models(tensors)
    kinds: dict[str, RecountKind] = {}
    for kind in (RecountKind.EMA, RecountKind.OPTIMIZER):  # where both match, the later wins
        starts = tuple(prefixes[kind][:_MOST_PREFIXES])
        if starts:
            kinds |= {tensor.name: kind for tensor in tensors if tensor.name.startswith(starts)}
    if Role.OPTIMIZER in set(map(attrgetter("role"), tensors)):
        kinds |= {own.name: RecountKind.OPTIMIZER for own in tensors if own.role is Role.OPTIMIZER}
    return kinds


def _averaged_models(tensors: Sequence[Tensor]) -> list[str]:
    """Return what the names in each of torch's `AveragedModel`s start with. Each has a counter."""
    ending = f".{_AVERAGED_COUNTER}"
    counters = [tensor.name for tensor in tensors if tensor.name.endswith(ending)]
    modules = [f"{name.removesuffix(_AVERAGED_COUNTER)}module." for name in counters]
    return [*counters, *modules]


def _state_prefixes(
    entries: Collection[str], weights_entry: str | None
) -> dict[RecountKind, list[str]]:
    """Return what the names of optimizer state and of averaged copies start with."""
    inside = prefix_of(weights_entry)
    prefixes = {
        RecountKind.OPTIMIZER: [],
        RecountKind.EMA: [inside + prefix for prefix in _FLAT_COPIES],
    }
    for entry in entries:
        parent, dot, key = entry.rpartition(".")
        if key == "param_groups":  # whatever its name, this is torch's optimizer layout
            prefixes[RecountKind.OPTIMIZER].append(f"{parent}{dot}state.")
        elif entry.count(".") < _DEEPEST and len(key) <= _LONGEST_KEY and not key.isdigit():
            for kind, pattern in _CONTAINERS.items():
                if re.fullmatch(pattern, key):
                    prefixes[kind].append(f"{entry}.")
    return prefixes


def without_lone_averages(
    state: Mapping[str, RecountKind], entry: Sequence[Tensor], prefix: str
) -> Mapping[str, RecountKind]:
    """Return a trainer's state without its averaged copies, if the entry holds little else.

    Those copies are then its weights.

    Args:
        state: What `trainer_state` gave.
        entry: The tensors of the entry that is listed.
        prefix: What turns their names into whole paths.
    """
    if RecountKind.EMA not in state.values():
        return state
    averaged = [tensor for tensor in entry if state.get(prefix + tensor.name) is RecountKind.EMA]
    trained = [tensor for tensor in entry if prefix + tensor.name not in state]
    if 10 * elements_in(trained) >= elements_in(averaged):
        return state
    return {name: kind for name, kind in state.items() if kind is not RecountKind.EMA}


def without_trainer_state(
    entry: Sequence[Tensor], prefix: str, state: Mapping[str, RecountKind], entries: Collection[str]
) -> Sequence[Tensor]:
    """Return an entry's tensors without the optimizers and `AveragedModel`s that lie among them.

    Those are known by what they hold, since a network may well be called `opt_flow` or `ema`. An
    entry that holds nothing else is returned whole.

    Args:
        entry: The tensors of the entry that is listed, or of the file's root.
        prefix: What turns their names into whole paths.
        state: What `trainer_state` gave.
        entries: The paths that are containers, and not just prefixes of flat names.
    """
    if not state:
        return entry
    optimizers = [
        start.removeprefix(prefix)
        for start in _optimizers(state, entries)
        if start.startswith(prefix) and start != prefix
    ]
    apart = (*optimizers, *_averaged_models(entry))
    if not prefix and all(collection in entries for collection in _FLAX_COLLECTIONS):
        apart += _FLAX_AVERAGES
    own = [tensor for tensor in entry if not tensor.name.startswith(apart)]
    own = [tensor for tensor in own if tensor.role is not Role.OPTIMIZER]
    if optimizers and not prefix:
        # A state dict that lies at the root, as torchtitan's does, is in no container.
        flat = [tensor for tensor in own if tensor.name.partition(".")[0] not in entries]
        if any(tensor.name.endswith(".weight") for tensor in flat):
            own = flat
        own = [tensor for tensor in own if tensor.name not in _COUNTERS or tensor.elements > 1]
    if any(tensor.dtype.holds_reals and tensor.elements > 1 for tensor in own):
        return own
    return entry


def _optimizers(state: Mapping[str, RecountKind], entries: Collection[str]) -> list[str]:
    """Return the prefix of each container that has an optimizer's groups or its slots."""
    slots = [name for name in state if name.endswith(_SLOTS)]
    return [
        start
        for start in _state_prefixes(entries, None)[RecountKind.OPTIMIZER][:_MOST_PREFIXES]
        if f"{start.removesuffix('state.')}param_groups" in entries
        or any(name.startswith(start) for name in slots)
    ]
