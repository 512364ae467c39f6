"""Lists the leaves of a JAX tree, as Flax and Orbax save one, and tells what each is for."""

from collections.abc import Collection, Mapping

from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.contents import Contents

Path = tuple[str, ...]  # the keys from the root to a leaf

BOX = "value"  # the last key of each variable of Flax NNX
_OPTIMIZER_KEYS = frozenset({"opt_state", "opt_states", "optimizer_state", "param_states"})
_STATE_KEYS = frozenset({"batch_stats", "rngs"})
_STATISTICS = ("mean", "var")


def add_leaves(leaves: Mapping[Path, Tensor], contents: Contents) -> None:
    """List arrays under their dotted paths, each with its role."""
    for path, tensor in leaves.items():
        contents.entries.update(".".join(path[:depth]) for depth in range(1, len(path)))
        contents.add(tensor._replace(name=".".join(path), role=_role_of(path, tensor, leaves)))


def _role_of(path: Path, tensor: Tensor, paths: Collection[Path]) -> Role:
    if not _OPTIMIZER_KEYS.isdisjoint(path):
        return Role.OPTIMIZER
    is_counter = tensor.shape == () and not tensor.dtype.holds_reals
    if is_counter and path[:1] == ("step",):
        return Role.OPTIMIZER
    if is_counter or not _STATE_KEYS.isdisjoint(path) or _is_statistic(path, paths):
        return Role.BUFFER
    return tensor.role


def _is_statistic(path: Path, paths: Collection[Path]) -> bool:
    """Return whether a leaf is a batch norm's mean or variance, which NNX keeps among weights."""
    box: Path = (BOX,) if path[-1:] == (BOX,) else ()
    layer = path[: -1 - len(box)]
    statistics = [(*layer, name, *box) for name in _STATISTICS]
    is_learned = "params" in path
    return path in statistics and all(own in paths for own in statistics) and not is_learned
