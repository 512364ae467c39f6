"""Gathers what a checkpoint shows of its batch norms: their epsilon, and what comes before them.

A state dict states neither. A pickled module, a graph or a config may record them, and a norm's
running statistics show much of the rest.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model.weights import Weight
from ckptscope.transforms.batch_norms.activations import show_activation
from ckptscope.transforms.batch_norms.epsilons import USUAL_EPSILON, as_epsilon, epsilon_in
from ckptscope.transforms.batch_norms.norms import (
    BatchNorm,
    Weights,
    find_batch_norms,
    find_layers,
    namesakes,
    siblings,
)
from ckptscope.transforms.batch_norms.statistics import CLEAR_LEAD, RunningStatistics
from ckptscope.values.store import Store

_NAME_OF_TRANSPOSED = re.compile(r"deconv|conv_?t|transpose|upconv|upsampl", re.I)
_TORCH_CLASSES = ("torch.nn.", "__torch__.torch.nn.")  # the second are TorchScript's
_IDLE_IN_EVALUATION = re.compile(r".*\.(Identity|\w*Dropout\w*)")
_MOST_RIVALS = 8
_RIVALS_FACTOR = 3  # by which another layer's fit must exceed that of the norm's namesake


@dataclass(frozen=True)
class Objection:
    """A reason not to fuse a norm into a layer.

    Attributes:
        reason: In words.
        is_proof: Whether it is recorded. Otherwise it is a sign, and leaves the fusion in doubt.
        is_of_order: Whether it says that the norm follows another layer. The same is then
            assumed of the matching norms in other blocks.
    """

    reason: str
    is_proof: bool = False
    is_of_order: bool = False


_GOES_ELSEWHERE = Objection("in the graph, the layer's output goes elsewhere", is_proof=True)
_MODULE_BETWEEN = Objection("another module lies between the layer and the norm", is_proof=True)
_ACTIVATION_BETWEEN = Objection("the module defines an activation between the layer and the norm")
_SHOWS_ACTIVATION = Objection("the running statistics are like those after an activation")
_MOST_SHOW_ACTIVATION = Objection("most of the model's norms seem to come after an activation")
_SAVED_BEFORE = Objection(
    "the file has the norm before the layer, as a pre-activation network does", is_of_order=True
)
_FITS_ANOTHER = Objection(
    "the running statistics follow another layer, as in a pre-activation network", is_of_order=True
)


class NormEvidence:
    """Answers questions on the batch norms among one checkpoint's weights.

    A layer is given by its module's name, such as `conv1`.

    Attributes:
        weights: The norms' and the layers' weights, by name.
        statistics: Reads their values.
    """

    def __init__(self, checkpoint: Checkpoint, weights: Weights, store: Store) -> None:
        self._checkpoint = checkpoint
        self.weights = weights
        self.statistics = RunningStatistics(store)

    def epsilon(self, norm: BatchNorm) -> float | None:
        """Return the epsilon that is recorded for a norm, or None if none is."""
        pickled = as_epsilon(self._pickled(norm.module).get("eps"))
        if pickled is not None:
            return pickled
        exported = self._checkpoint.contents.read_epsilons()
        if norm.variance.stored.name in exported:
            return as_epsilon(exported[norm.variance.stored.name])
        nodes = [use for use in norm.variance.stored.uses if use.op == "BatchNormalization"]
        stated = {dict(node.attributes).get("epsilon", USUAL_EPSILON) for node in nodes}
        if len(stated) == 1:  # an exporter stores equal statistics once, for several nodes
            return as_epsilon(stated.pop())
        return epsilon_in(self._checkpoint.model.config, norm.module)

    def output_axis(self, norm: BatchNorm, layer: str, copy: Weight | None = None) -> int | None:
        """Return the axis of a layer's weight along which its outputs lie.

        Args:
            norm: The norm that is taken to follow the layer.
            layer: The layer.
            copy: Its weight in another checkpoint, whose graph may show what kind of layer it is.

        Returns:
            1 for a transposed convolution, else 0; or None where it may well be either.
        """
        weight = self.weights[f"{layer}.weight"]
        is_transposed = self._is_recorded_as_transposed(layer, weight, copy)
        if is_transposed is not None:
            return int(is_transposed)
        rows, columns, *kernel = weight.shape
        if rows != columns or rows != norm.channels:
            return 0 if rows == norm.channels else 1
        if not kernel:
            return 0

        lead = self._fit(norm, layer, axis=0) - self._fit(norm, layer, axis=1)
        if abs(lead) > CLEAR_LEAD:
            return 0 if lead > 0 else 1
        # A convolution that keeps its channels has an odd kernel, unless it changes the resolution.
        has_even_kernel = any(size % 2 == 0 for size in kernel)
        if has_even_kernel or is_named_transposed(layer):
            return None
        return 0

    def objection(self, norm: BatchNorm, layer: str, axis: int = 0) -> Objection | None:
        """Return what shows that a norm doesn't come straight after a layer, if anything does."""
        statistic = norm.variance.stored.graph
        nodes = _nodes_of(self.weights[f"{layer}.weight"])
        if statistic and nodes:
            return None if nodes.issubset(statistic.normalized) else _GOES_ELSEWHERE
        if self._is_saved_before(norm, layer):
            return _SAVED_BEFORE

        between = self._classes_between(layer, norm.module)
        if between is not None and self._is_in_sequential(layer):
            is_direct = all(_IDLE_IN_EVALUATION.fullmatch(name) for name in between)
            return None if is_direct else _MODULE_BETWEEN
        if self._fits_another_layer(norm, layer, axis):  # first, since it covers other blocks too
            return _FITS_ANOTHER
        if self._shows_activation(norm):
            return _SHOWS_ACTIVATION
        if any(".activation." in name for name in between or ()):
            return _ACTIVATION_BETWEEN
        if self._do_most_show_activation:
            return _MOST_SHOW_ACTIVATION
        return None

    def _shows_activation(self, norm: BatchNorm) -> bool:
        read = self.statistics.read
        return show_activation(read(norm.mean.values), read(norm.variance.values))

    @cached_property
    def _do_most_show_activation(self) -> bool:
        """Whether most norms seem to follow an activation, so that the others may do so too."""
        norms = find_batch_norms(self.weights)
        return sum(map(self._shows_activation, norms)) > len(norms) / 2

    def _is_recorded_as_transposed(
        self, layer: str, weight: Weight, copy: Weight | None
    ) -> bool | None:
        """Return whether a layer is a transposed convolution, or None if that isn't recorded."""
        class_name = self._class_of(layer)
        if class_name.startswith(_TORCH_CLASSES):
            return "ConvTranspose" in class_name
        for candidate in (weight, copy):
            if candidate and candidate.stored.uses:
                return any(use.op == "ConvTranspose" for use in candidate.stored.uses)
        return None

    def _fit(self, norm: BatchNorm, layer: str, axis: int) -> float:
        weight, bias = self.weights[f"{layer}.weight"], self.weights.get(f"{layer}.bias")
        return self.statistics.fit(norm, weight, bias, axis)

    def _fits_another_layer(self, norm: BatchNorm, layer: str, axis: int) -> bool:
        """Return whether another layer explains the norm's statistics clearly better."""
        rivals = (
            rival
            for rival in dict.fromkeys([*siblings(norm, self.weights), *self._layers_without_norms])
            if rival != layer and self.weights[f"{rival}.weight"].shape[0] == norm.channels
        )
        fits = [self._fit(norm, rival, axis=0) for rival in islice(rivals, _MOST_RIVALS)]
        best_fit = max(fits, default=0.0)
        if best_fit < CLEAR_LEAD:
            return False
        # Layers that add to one residual sum share the size of each channel, and so fit alike.
        return best_fit > _RIVALS_FACTOR * self._fit(norm, layer, axis)

    @cached_property
    def _layers_without_norms(self) -> list[str]:
        """The layers that no norm is named after, such as a pre-activation network's stem."""
        norms = find_batch_norms(self.weights)
        named = {layer for norm in norms for layer in namesakes(norm, self.weights)}
        return [layer for layer in find_layers(self.weights) if layer not in named]

    def _is_saved_before(self, norm: BatchNorm, layer: str) -> bool:
        """Return whether a file that keeps its modules' order has the norm before the layer."""
        prefix = self._checkpoint.prefix
        norm_at = self._positions.get(f"{prefix}{norm.module}.running_var")
        layer_at = self._positions.get(f"{prefix}{layer}.weight")
        return norm_at is not None and layer_at is not None and norm_at < layer_at

    @cached_property
    def _positions(self) -> dict[str, int]:
        """Each tensor's place in a torch archive. Empty for a file whose tensors may be sorted."""
        contents = self._checkpoint.contents
        names = [tensor.name for tensor in contents.tensors]
        if contents.details.get("container") != "zip" or names == sorted(names):
            return {}
        return {name: position for position, name in enumerate(names)}

    def _classes_between(self, layer: str, norm: str) -> list[str] | None:
        """Return the classes of the children that a pickled module has from a layer to its norm.

        Returns None unless one module is known to hold the two, in that order.
        """
        parent, _, first = layer.rpartition(".")
        norms_parent, _, last = norm.rpartition(".")
        attributes = self._pickled(parent)
        children = [name for name, child in attributes.items() if isinstance(child, dict)]
        if parent != norms_parent or first not in children:
            return None
        later = children[children.index(first) + 1 :]
        if last not in later:
            return None
        return [str(attributes[name].get("__class__")) for name in later[: later.index(last)]]

    def _is_in_sequential(self, layer: str) -> bool:
        """Return whether a layer is one of torch's own, and its output goes to the next child."""
        parent, _, _ = layer.rpartition(".")
        is_plain = self._class_of(layer).startswith(_TORCH_CLASSES)
        return is_plain and self._class_of(parent).endswith(".Sequential")

    def _class_of(self, module: str) -> str:
        return str(self._pickled(module).get("__class__", ""))

    def _pickled(self, module: str) -> Mapping[str, Any]:
        """Return a pickled module's attributes, or none if the file has only its tensors."""
        attributes: Any = self._checkpoint.contents.metadata
        for level in filter(None, (self._checkpoint.prefix + module).split(".")):
            attributes = attributes.get(level)
            if not isinstance(attributes, Mapping):
                return {}
        if "__class__" not in attributes:
            return {}
        return dict(attributes)


def is_named_transposed(layer: str) -> bool:
    """Return whether a layer's name is one that transposed convolutions are given."""
    return _NAME_OF_TRANSPOSED.search(layer) is not None


def _nodes_of(weight: Weight) -> set[str]:
    """Return the names of the nodes that use a weight, or none if one of them has no name."""
    names = {use.node for use in weight.stored.uses}
    if "" in names:
        return set()
    return names
