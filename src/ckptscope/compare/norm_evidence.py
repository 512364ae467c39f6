"""What a checkpoint shows of its batch norms: their epsilon, and what comes before them.

A state dict has neither. A pickled module, a graph or a config may record them, and a norm's own
statistics show most activations.
"""

import tomllib
from collections.abc import Mapping
from functools import cache, cached_property
from math import sqrt
from pathlib import Path
from typing import Any

from ckptscope.compare.norms import USUAL_EPSILON, BatchNorm, Tensors
from ckptscope.core.tensors import Tensor
from ckptscope.model.model import Model
from ckptscope.model.quantization.weight import table_in

_EPSILON_KEYS = ("batch_norm_eps", "batch_norm_epsilon", "bn_eps", "bn_epsilon")
# Straight after a layer, a third or more of the running means' total size is negative. After ReLU
# none is, and after GELU, SiLU or a leaky ReLU under a tenth. Few channels may lean so by chance.
_LEAST_NEGATIVE_SHARE = 0.1
_ENOUGH_CHANNELS = 16


class NormEvidence:
    """Answers questions on the batch norms of one checkpoint.

    Args:
        model: The checkpoint's.
        prefix: The path from the file's root to the tensors that are asked about.
    """

    def __init__(self, model: Model, prefix: str) -> None:
        self._model, self._prefix = model, prefix
        self._contents, self._read = model.contents, model.read_scalars

    def epsilon(self, norm: BatchNorm, tensors: Tensors) -> float | None:
        """Return the epsilon that is recorded for a norm, or None if none is."""
        if (pickled := _number(self._pickled(norm.module).get("eps"))) is not None:
            return pickled
        if graph := tensors[f"{norm.module}.running_var"].graph:
            stated = {
                dict(use.attributes).get("epsilon", USUAL_EPSILON)  # ONNX has torch's default
                for use in graph.uses
                if use.op == "BatchNormalization"
            }
            if len(stated) == 1:  # an exporter stores equal statistics once, for several nodes
                return _number(stated.pop())
        return epsilon_in(self._model.config, norm.module)

    def is_transposed(self, layer: str, weight: Tensor) -> bool | None:
        """Return whether a layer is a transposed convolution, or None if that isn't recorded."""
        if weight.graph and weight.graph.uses:
            return any(use.op == "ConvTranspose" for use in weight.graph.uses)
        class_name = str(self._pickled(layer).get("__class__"))
        if class_name.startswith(("torch.nn.", "__torch__.torch.nn.")):
            return "ConvTranspose" in class_name
        return None

    def is_saved_before(self, norm: BatchNorm, layer: str) -> bool:
        """Return whether a file that keeps its modules' order has the norm before the layer."""
        names = (f"{norm.module}.running_var", f"{layer}.weight")
        norm_at, layer_at = (self._positions.get(self._prefix + name) for name in names)
        return norm_at is not None and layer_at is not None and norm_at < layer_at

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Empty unless the file is a torch archive, whose tensors nobody has sorted."""
        names = [tensor.name for tensor in self._contents.tensors]
        if self._contents.details.get("container") != "zip" or names == sorted(names):
            return {}
        return {name: position for position, name in enumerate(names)}

    def sign_of_activation(
        self, norm: BatchNorm, layer: str, weight: Tensor, tensors: Tensors
    ) -> str | None:
        """Return what shows that a norm doesn't come straight after a layer, if anything does."""
        statistic = tensors[f"{norm.module}.running_var"].graph
        if statistic and (nodes := _nodes_of(weight)):
            is_direct = nodes.issubset(statistic.normalized)
            return None if is_direct else "in the graph, the layer's output goes elsewhere"
        if self._are_neighbours(layer, norm.module):
            return None
        if self._has_one_sided_means(norm, tensors):
            return "the running means are nearly all positive, as they are after an activation"
        return None

    def _has_one_sided_means(self, norm: BatchNorm, tensors: Tensors) -> bool:
        means = self._read(tensors[f"{norm.module}.running_mean"]) or []
        variances = self._read(tensors[f"{norm.module}.running_var"]) or []
        scores = [
            mean / sqrt(abs(variance) + USUAL_EPSILON)
            for mean, variance in zip(means, variances, strict=False)
        ]
        total = sum(map(abs, scores))
        if not total:  # it was never trained, and shows nothing
            return False
        negative_share = sum(-score for score in scores if score < 0) / total
        if norm.channels < _ENOUGH_CHANNELS:
            return negative_share == 0
        return negative_share < _LEAST_NEGATIVE_SHARE

    def _are_neighbours(self, layer: str, norm: str) -> bool:
        """Return whether a pickled Sequential has the norm straight after a plain layer."""
        parent, _, first = layer.rpartition(".")
        container = self._pickled(parent)
        if not str(container.get("__class__")).endswith(".Sequential"):
            return False
        if not str(self._pickled(layer).get("__class__")).startswith("torch.nn."):
            return False
        children = [name for name, child in container.items() if isinstance(child, dict)]
        following = children[children.index(first) + 1 :][:1]
        return following == [norm.removeprefix(f"{parent}.")]

    def _pickled(self, module: str) -> Mapping[str, Any]:
        """Return a pickled module's attributes, or none if the file has only its tensors."""
        attributes: Mapping[str, Any] = self._contents.metadata
        for level in filter(None, (self._prefix + module).split(".")):
            attributes = table_in(attributes, level)
        return attributes if "__class__" in attributes else {}


def _nodes_of(weight: Tensor) -> set[str]:
    """Return the names of the nodes that use a weight, or none if one of them has no name."""
    names = {use.node for use in weight.graph.uses} if weight.graph else set()
    return set() if "" in names else names


def epsilon_in(config: Mapping[str, Any], module: str) -> float | None:
    """Return the epsilon that a config gives a batch norm, or None if it gives none."""
    if known := _known_epsilons().get(str(config.get("model_type"))):
        if module.partition(".")[0] in known.get("except", ()):
            return USUAL_EPSILON
        return _number(config.get(known.get("key"), known["default"]))
    if any(isinstance(part, dict) and "model_type" in part for part in config.values()):
        return None  # a part with a config of its own, such as a backbone, has its own epsilon
    tables = (config, table_in(config, "model_args"))  # the second is timm's
    stated = (_number(table.get(key)) for table in tables for key in _EPSILON_KEYS)
    return next((epsilon for epsilon in stated if epsilon is not None), None)


@cache
def _known_epsilons() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("norm_epsilons.toml").read_text())


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and 0 <= value < 1 else None
