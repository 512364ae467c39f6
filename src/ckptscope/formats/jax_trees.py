"""Lists the leaves of a JAX tree, as Flax and Orbax save one, and tells what each is for."""

import re
from collections.abc import Collection, Mapping

from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.contents import Contents

Path = tuple[str, ...]  # the keys from the root to a leaf

BOX = "value"  # the last key of each variable of Flax NNX
OPTIMIZER_KEYS = frozenset({"opt_state", "opt_states", "optimizer_state", "param_states"})
_ADAM_KEYS = ("count", "mu", "nu")  # by which optax's state is known under any other key
_RANDOM_KEY = re.compile(r"(\w*_)?(p?rng|key)s?")
_STATISTICS = ("mean", "var")


def add_leaves(leaves: Mapping[Path, Tensor], contents: Contents) -> None:
    """List arrays under their dotted paths, each with its role."""
    nodes = {path[:depth] for path in leaves for depth in range(1, len(path) + 1)}
    for path, tensor in leaves.items():
        contents.entries.update(".".join(path[:depth]) for depth in range(1, len(path)))
        contents.add(tensor._replace(name=".".join(path), role=_role_of(path, tensor, nodes)))


def _role_of(path: Path, tensor: Tensor, nodes: Collection[Path]) -> Role:
    # Like an optimizer's state, a random key is only for training, and other formats don't have it.
    is_random_key = tensor.dtype == "uint32" and any(map(_RANDOM_KEY.fullmatch, path))
    if tensor.role is Role.OPTIMIZER or is_random_key or _is_optimizers(path, nodes):
        return Role.OPTIMIZER
    is_counter = tensor.shape == () and not tensor.dtype.holds_reals
    if is_counter and path[:1] == ("step",):
        return Role.OPTIMIZER
    if is_counter or "batch_stats" in path or _is_statistic(path, nodes):
        return Role.BUFFER
    return tensor.role


def _is_optimizers(path: Path, nodes: Collection[Path]) -> bool:
    """Return whether a leaf lies under an optimizer's key, or in Adam's state."""
    parents = (path[:depth] for depth, key in enumerate(path) if key in _ADAM_KEYS)
    is_adams = any(all((*parent, key) in nodes for key in _ADAM_KEYS) for parent in parents)
    return is_adams or not OPTIMIZER_KEYS.isdisjoint(path)


def _is_statistic(path: Path, nodes: Collection[Path]) -> bool:
    """Return whether a leaf is a batch norm's mean or variance, which NNX keeps among weights."""
    box: Path = (BOX,) if path[-1:] == (BOX,) else ()
    layer = path[: -1 - len(box)]
    statistics = [(*layer, name, *box) for name in _STATISTICS]
    is_learned = "params" in path
    return path in statistics and all(own in nodes for own in statistics) and not is_learned
