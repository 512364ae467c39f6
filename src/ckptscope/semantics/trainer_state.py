"""Which tensors are a trainer's own: optimizer state, and averaged copies of the weights."""

import re
from collections.abc import Collection, Sequence

from ckptscope.model.tensors import Tensor, elements_in

# For the last key of a container. A module may have such a name too, but is no container.
_CONTAINERS = {
    "optimizer": r"(?i)(\w*_)?(opt|optim|optimizers?)(_\w*)?|optimizer\w*|exp_avg\w*",
    "ema": r"(?i)(\w*_)?ema(_\w*)?|swa(_\w*)?"
    r"|averaged?(_?(model|param|state|weight)\w*)?|averaging\w*|current_model_state",
}
_FLAT_COPIES = ("model_ema.", "ema_model.")  # Stable Diffusion keeps these in its state dict
_LONGEST_KEY = 60


def trainer_state(
    tensors: Sequence[Tensor], entries: Collection[str], weights_entry: str | None
) -> dict[str, str]:
    """`optimizer` or `ema`, by each such tensor's name from the file's root."""
    inside = f"{weights_entry}." if weights_entry else ""
    prefixes = {"optimizer": [], "ema": [inside + prefix for prefix in _FLAT_COPIES]}
    for entry in entries:
        parent, dot, key = entry.rpartition(".")
        if key == "param_groups":  # whatever its name, this is torch's optimizer layout
            prefixes["optimizer"].append(f"{parent}{dot}state.")
        elif entry.count(".") < 3 and len(key) <= _LONGEST_KEY and not key.isdigit():
            for part, pattern in _CONTAINERS.items():
                if re.fullmatch(pattern, key):
                    prefixes[part].append(entry + ".")
    parts: dict[str, str] = {}
    for part in ("ema", "optimizer"):
        starts = tuple(prefixes[part][:100])
        parts |= {
            tensor.name: part for tensor in tensors if starts and tensor.name.startswith(starts)
        }
    return parts


def beside_weights(
    tensors: Sequence[Tensor], parts: dict[str, str], entry: str | None
) -> dict[str, str]:
    """The same for tensors named relative to an entry. Averages alone are the weights."""
    prefix = f"{entry}." if entry else ""
    found = (
        {t.name: parts[prefix + t.name] for t in tensors if prefix + t.name in parts}
        if parts
        else {}
    )
    averaged = (
        elements_in(tensor for tensor in tensors if found.get(tensor.name) == "ema") if found else 0
    )
    if (
        averaged
        and 10 * elements_in(tensor for tensor in tensors if tensor.name not in found) < averaged
    ):
        return {name: part for name, part in found.items() if part != "ema"}
    return found
