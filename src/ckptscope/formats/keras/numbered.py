"""Lists the weights of Keras 3, which saves each layer's variables as `vars/0`, `vars/1`..."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ckptscope.core.formatting import natural_order, plural, some_of
from ckptscope.core.tensors import Role, Tensor
from ckptscope.formats.contents import Contents
from ckptscope.formats.keras.config import ModelConfig
from ckptscope.formats.keras.hdf5 import Group
from ckptscope.formats.keras.listing import add_dataset
from ckptscope.formats.keras.variables import named_variables

VARIABLES = "vars"
_LISTS_OF_LAYERS = ("layers", "_layer_checkpoint_dependencies")  # the second is Keras 2's
_TRAINERS = re.compile(r"\w*optimizer\w*|_?(compile_|compiled_)?metrics")  # what `compile` adds
_METRIC = re.compile(r"\w*_(tracker|metric)")  # an attribute of a model's own
_KNOWN_NAMES = {"optimizer/0": "optimizer/iteration"}

Path = tuple[str, ...]


@dataclass
class Layer:
    """A layer, an optimizer or a metric. Shards may each hold some of its variables."""

    name: str = ""  # as its user gave it; Keras before 3.6 doesn't save that here
    variables: dict[str, Tensor | None] = field(default_factory=dict)


class Layers:
    """All that a model saved, by its path of attributes and classes."""

    def __init__(self) -> None:
        self._layers: dict[Path, Layer] = defaultdict(Layer)

    def take(self, groups: Iterable[Group]) -> None:
        """Take in the groups of a file, or of one more shard."""
        for group in groups:
            # On Windows, Keras 2 joined the levels with backslashes.
            path = tuple(level for key in group.path for level in key.split("\\"))
            if path[-1:] == (VARIABLES,):
                path = path[:-1]
            elif not group.datasets:
                continue
            layer = self._layers[path]
            layer.name = layer.name or str(group.attributes.get("name", ""))
            layer.variables |= group.datasets

    def add_to(self, contents: Contents, config: ModelConfig) -> None:
        """List the variables under the paths that Keras gives them, such as `dense/kernel`."""
        for path, name in config.names_by_path().items():
            if layer := self._layers.get(path):
                layer.name = layer.name or name
        numbered = []
        for path in sorted(self._layers, key=lambda path: natural_order("/".join(path))):
            layer = self._layers[path]
            role = _role_by_path(path)
            scope = list(path if role else self._scope_of(path))
            named = None if role else self._named(path, config)
            if named is not None:
                for tensor in named:
                    contents.add(tensor._replace(name="/".join([*scope, tensor.name])))
                continue
            for key in sorted(layer.variables, key=natural_order):
                name = "/".join([*scope, key])
                add_dataset(_KNOWN_NAMES.get(name, name), layer.variables[key], role, contents)
            if any(layer.variables.values()) and not role:
                numbered.append("/".join(scope))
        if numbered:
            layers = f"{plural(len(numbered), 'layer')} ({some_of(numbered)})"
            message = (
                f"{contents.label}: which variables of {layers} are trained, or what they are "
                "called; only the layer's code knows"
            )
            contents.report("not-checked", message)

    def _named(self, path: Path, config: ModelConfig) -> list[Tensor] | None:
        """Return a layer's variables with their names, or None if those can't be inferred."""
        layer = self._layers[path]
        in_order = [layer.variables.get(str(number)) for number in range(len(layer.variables))]
        variables = [variable for variable in in_order if variable]
        if not variables or len(variables) < len(in_order):
            return None
        # In a list, the key is the class's name. Elsewhere it is an attribute's.
        is_in_list = len(path) > 1 and path[-2] in _LISTS_OF_LAYERS
        labels = [*path[-1:]] if is_in_list else [*path[-1:], layer.name]
        settings, class_name = config.of_layer(layer.name)
        return named_variables(variables, [class_name] if class_name else labels, settings)

    def _scope_of(self, path: Path) -> Iterator[str]:
        """Yield the name of each layer around a path's, and its own."""
        root = self._layers.get(())
        is_functional = ("layers", "input_layer") in self._layers
        if root and root.name and not is_functional:  # a functional model's name is not a scope
            yield root.name
        for depth, key in enumerate(path, 1):
            layer = self._layers.get(path[:depth])
            if layer and layer.name:
                yield layer.name
            elif key not in _LISTS_OF_LAYERS and not (root and root.name):
                yield key


def _role_by_path(path: Path) -> Role | None:
    """Return the role of an optimizer's or a metric's variables, and None for a layer's."""
    if any(map(_TRAINERS.fullmatch, path)):
        return Role.OPTIMIZER
    if any(map(_METRIC.fullmatch, path)):
        return Role.BUFFER
    return None
