"""Fuses batch norms into the layers before them, where the checkpoint leaves no doubt."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from math import hypot

from ckptscope.commands.convert.outgoing import Change, Outgoing, stored_float
from ckptscope.commands.convert.remarks import Remarks
from ckptscope.core.errors import UsageError
from ckptscope.core.formatting import plural, some_of
from ckptscope.core.recipes import Operation
from ckptscope.core.tensors import Tensor
from ckptscope.model import derive
from ckptscope.model.collapsing import collapsed_names
from ckptscope.transforms.batch_norms.evidence import NormEvidence
from ckptscope.transforms.batch_norms.norms import (
    OTHER_USUAL_EPSILON,
    USUAL_EPSILON,
    BatchNorm,
    foldable,
)
from ckptscope.values.decode import open_values
from ckptscope.values.store import Store

_HARMLESS_GAP = 0.01  # the relative L2 between a layer's weights under the two usual epsilons

Replacements = dict[str, list[Outgoing]]  # by name, what takes each tensor's place


def folded(item: Outgoing, name: str, what: str, values: Tensor) -> Outgoing:
    """Return a tensor with a norm multiplied in. It will be written in the dtype that it had."""
    changed = item.changed(Change.FOLDED, what, values)
    return changed._replace(name=name, dtype=item.dtype or stored_float(item.stored))


class BatchNormFuser:
    """Fuses the batch norms among one model's tensors."""

    def __init__(
        self, items: Mapping[str, Outgoing], evidence: NormEvidence, store: Store, remarks: Remarks
    ) -> None:
        self._items, self._evidence, self._store, self._remarks = items, evidence, store, remarks
        self._tensors = {name: item.values for name, item in items.items()}

    def fused(self, given_epsilon: float | None) -> Replacements:
        """Return what replaces each fused layer and norm.

        Raises:
            UsageError: No epsilon is given or recorded, and the choice matters.
        """
        layers = self._layers_before()
        epsilons = self._epsilons(layers, given_epsilon)
        made: Replacements = {}
        for norm, layer in layers.items():
            made |= self._fuse(norm, layer, epsilons[norm])
        return made

    def _layers_before(self) -> dict[BatchNorm, str]:
        """Return the layer of each norm that can be fused, and warn of the others."""
        # A torch archive keeps the modules' order, and safetensors sorts them.
        storages = (storage for item in self._items.values() for storage in item.stored.storages)
        is_in_order = all(storage.address.member for storage in storages)
        layers: dict[BatchNorm, str] = {}
        kept: dict[str, list[str]] = defaultdict(list)
        for norm, layer in foldable(self._tensors, is_in_order).items():
            if layer is None:
                kept["the layer before is not certain"].append(norm.module)
                continue
            weight = self._items[f"{layer}.weight"].stored
            if self._evidence.is_transposed(layer, weight):
                kept["the layer before is a transposed convolution"].append(norm.module)
            elif sign := self._evidence.sign_of_activation(norm, layer, weight, self._tensors):
                kept[sign].append(norm.module)
            else:
                layers[norm] = layer
        for reason, modules in kept.items():
            which = plural(len(modules), "batch norm was", "batch norms were")
            names = some_of(collapsed_names(modules))
            self._remarks.warnings.append(f"{which} kept, since {reason}: {names}")
        return layers

    def _epsilons(
        self, layers: Mapping[BatchNorm, str], given: float | None
    ) -> dict[BatchNorm, float]:
        """Return each norm's epsilon, and say where it comes from."""
        epsilons: dict[BatchNorm, float] = {}
        sources: Counter[str] = Counter()
        overridden: set[float] = set()
        for norm, layer in layers.items():
            recorded = self._evidence.epsilon(norm, self._tensors)
            if given is not None:
                epsilons[norm], source = given, "as given"
                if recorded is not None and recorded != given:
                    overridden.add(recorded)
            elif recorded is not None:
                epsilons[norm], source = recorded, "as recorded"
            else:
                self._refuse_if_epsilon_matters(norm, layer)
                epsilons[norm] = USUAL_EPSILON
                source = f"since none is recorded, and {OTHER_USUAL_EPSILON:g} gives much the same"
            sources[f"epsilon {epsilons[norm]:g}, {source}"] += 1
        for source, count in sources.items():
            which = plural(count, "batch norm was", "batch norms were")
            self._remarks.notes.append(f"{which} folded with {source}")
        if overridden:
            values = some_of([f"{epsilon:g}" for epsilon in sorted(overridden)])
            self._remarks.warnings.append(f"--epsilon overrides the model's own, which is {values}")
        return epsilons

    def _refuse_if_epsilon_matters(self, norm: BatchNorm, layer: str) -> None:
        # A row's length stands for the row, since fusing only multiplies it.
        rows = derive.norms(self._tensors[f"{layer}.weight"], 0)
        usual = norm.folded_weight(rows, self._tensors, USUAL_EPSILON)
        other = norm.folded_weight(rows, self._tensors, OTHER_USUAL_EPSILON)
        gap = self._length(derive.combined(usual, Operation.SUBTRACT, other))
        length = self._length(usual)
        if not gap > _HARMLESS_GAP * length:  # NaN too, which no epsilon changes
            return
        message = (
            f"no epsilon is recorded for {norm.module}, and the usual {USUAL_EPSILON:g} and "
            f"{OTHER_USUAL_EPSILON:g} give weights that are {gap / length:.1%} apart"
        )
        hint = (
            f"add --epsilon {USUAL_EPSILON:g} for torch's default, or --epsilon "
            f"{OTHER_USUAL_EPSILON:g} for TensorFlow's; the model's code says which it has"
        )
        raise UsageError(message, hint)

    def _length(self, vector: Tensor) -> float:
        values = open_values(vector, self._store)
        return hypot(*values.read(0, values.size).tolist())

    def _fuse(self, norm: BatchNorm, layer: str, epsilon: float) -> Replacements:
        items, tensors = self._items, self._tensors
        weight, bias = f"{layer}.weight", f"{layer}.bias"
        fused_weight = norm.folded_weight(tensors[weight], tensors, epsilon)
        fused_bias = norm.folded_bias(tensors.get(bias), tensors, epsilon)
        made: Replacements = {name: [] for name in (bias, *norm.names(tensors))}
        made[weight] = [
            folded(items[weight], weight, "batch norm", fused_weight),
            folded(items.get(bias, items[weight]), bias, "batch norm", fused_bias),
        ]
        return made
