"""Which tensors are a trainer's own: optimizer state, and averaged copies of the weights."""

import re
from collections.abc import Collection, Mapping, Sequence

from ckptscope.core.manifest import RecountKind
from ckptscope.core.tensors import Tensor, elements_in

# For the last key of a container. A module may have such a name too, but is no container.
_CONTAINERS = {
    RecountKind.OPTIMIZER: r"(?i)(\w*_)?(opt|optim|optimizers?)(_\w*)?|optimizer\w*|exp_avg\w*",
    RecountKind.EMA: r"(?i)(\w*_)?ema(_\w*)?|swa(_\w*)?"
    r"|averaged?(_?(model|param|state|weight)\w*)?|averaging\w*|current_model_state",
}
_FLAT_COPIES = ("model_ema.", "ema_model.")  # Stable Diffusion keeps these in its state dict
_LONGEST_KEY = 60


def trainer_state(
    tensors: Sequence[Tensor], entries: Collection[str], weights_entry: str | None
) -> dict[str, RecountKind]:
    """OPTIMIZER or EMA for each tensor of a trainer's own, by its name from the file's root."""
    inside = f"{weights_entry}." if weights_entry else ""
    prefixes = {
        RecountKind.OPTIMIZER: [],
        RecountKind.EMA: [inside + prefix for prefix in _FLAT_COPIES],
    }
    for entry in entries:
        parent, dot, key = entry.rpartition(".")
        if key == "param_groups":  # whatever its name, this is torch's optimizer layout
            prefixes[RecountKind.OPTIMIZER].append(f"{parent}{dot}state.")
        elif entry.count(".") < 3 and len(key) <= _LONGEST_KEY and not key.isdigit():
            for part, pattern in _CONTAINERS.items():
                if re.fullmatch(pattern, key):
                    prefixes[part].append(entry + ".")
    parts: dict[str, RecountKind] = {}
    for part in (RecountKind.EMA, RecountKind.OPTIMIZER):
        starts = tuple(prefixes[part][:100])
        parts |= {
            tensor.name: part for tensor in tensors if starts and tensor.name.startswith(starts)
        }
    return parts


def without_lone_averages(
    state: Mapping[str, RecountKind], entry: Sequence[Tensor], prefix: str
) -> Mapping[str, RecountKind]:
    """Where an entry holds little but averaged copies, those are its weights.

    The names of the entry's tensors lack the `prefix` that those in `state` have.
    """
    if RecountKind.EMA not in state.values():
        return state
    averaged = elements_in(t for t in entry if state.get(prefix + t.name) is RecountKind.EMA)
    trained = elements_in(t for t in entry if prefix + t.name not in state)
    if 10 * trained >= averaged:
        return state
    return {name: kind for name, kind in state.items() if kind is not RecountKind.EMA}
