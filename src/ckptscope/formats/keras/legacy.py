"""Lists the weights of a legacy `.h5`, in which each layer's group names its variables."""

from collections.abc import Sequence
from itertools import count, takewhile

from ckptscope.core.formatting import plural, some_of
from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.keras import without_output_index
from ckptscope.formats.keras.hdf5 import Group
from ckptscope.formats.keras.listing import add_dataset
from ckptscope.formats.keras.variables import BUFFERS

_OPTIMIZER = "optimizer_weights"
_OWN_WEIGHTS = "top_level_model_weights"


def is_legacy(root: Group) -> bool:
    """Return whether a file's root has the attributes of a whole model, or of its weights."""
    return not root.attributes.keys().isdisjoint({"model_config", "layer_names", "layer_names0"})


def add_weights(groups: Sequence[Group], contents: Contents, is_whole: bool) -> None:
    """List the variables in the model's order.

    Args:
        groups: The file's, starting with the root.
        contents: Where they go.
        is_whole: Whether the file was read to its end, so that what isn't there is lost.
    """
    by_path = {"/".join(group.path): group for group in groups}
    datasets = {
        "/".join((*group.path, key)): tensor
        for group in groups
        for key, tensor in group.datasets.items()
    }
    model = by_path.get("model_weights", groups[0])
    prefix = "model_weights/" if model.path else ""

    lost = []
    for path in [*(prefix + name for name in _names_in(model, "layer_names")), _OPTIMIZER]:
        if path in by_path:
            lost += _add_layer(by_path[path], datasets, contents)
        elif path in datasets:  # a shard of transformers' has each variable as a layer
            _add(path, datasets.pop(path), contents)
        elif path != _OPTIMIZER:
            lost.append(path)
    if own := by_path.get(prefix + _OWN_WEIGHTS):
        lost += _add_layer(own, datasets, contents)
    for path, tensor in datasets.items():  # which no attribute names
        _add(path.removeprefix(prefix), tensor, contents)

    if lost and is_whole:
        contents.partial = True
        message = f"{contents.label} names {plural(len(lost), 'variable or layer')} that it lacks"
        contents.report("malformed", f"{message}: {some_of(lost)}", tensors=lost)


def _add_layer(layer: Group, datasets: dict[str, Tensor | None], contents: Contents) -> list[str]:
    """List a layer's variables, take them from `datasets`, and return the names of lost ones."""
    lost = []
    scope = layer.path[-1]
    role = Role.OPTIMIZER if scope == _OPTIMIZER else None
    for name in _names_in(layer, "weight_names"):
        path = "/".join((*layer.path, name))
        if path not in datasets:
            lost.append(name)
            continue
        is_scoped = "/" in name or scope in (_OWN_WEIGHTS, without_output_index(name))
        _add(name if is_scoped else f"{scope}/{name}", datasets.pop(path), contents, role)
    return lost


def _add(name: str, tensor: Tensor | None, contents: Contents, role: Role | None = None) -> None:
    name = without_output_index(name)
    if role is None and name.rpartition("/")[2] in BUFFERS:
        role = Role.BUFFER
    add_dataset(name, tensor, role, contents)


def _names_in(group: Group, attribute: str) -> list[str]:
    """Return a list of names. A long one is split over `NAME0`, `NAME1` and so on."""
    numbered = (f"{attribute}{number}" for number in count())
    keys = [attribute, *takewhile(group.attributes.__contains__, numbered)]
    lists = (group.attributes.get(key) for key in keys)
    return [name for names in lists if isinstance(names, list) for name in names]
