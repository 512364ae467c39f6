"""Recognises batch norms that one side has fused into its layers, and verifies the values."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from ckptscope.compare.matchers.weight_norms import NORM_ROUNDINGS
from ckptscope.compare.matches import Match, Operand, Origin
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.norm_evidence import NormEvidence
from ckptscope.compare.norms import (
    OTHER_USUAL_EPSILON,
    USUAL_EPSILON,
    BatchNorm,
    batch_norms,
    is_named_transposed,
    namesakes,
)
from ckptscope.compare.pairing import Pairing
from ckptscope.compare.pairs import Status, judged
from ckptscope.compare.transforms import BatchNormFolded, Naming
from ckptscope.core.formatting import plural, some_of
from ckptscope.model import derive
from ckptscope.model.collapsing import collapsed_names

_EPSILONS_IN_USE = (USUAL_EPSILON, OTHER_USUAL_EPSILON, 1e-4, 1e-6, 2e-5, 1.001e-5, 1e-2, 1e-8)
_MOST_SIBLINGS = 8


def pair_fused_norms(pairing: Pairing, measurer: Measurer) -> list[str]:
    """Re-pair each layer that has a batch norm fused in on one side. Return what was found."""
    causes = []
    for letter, other, checkpoint, mine, theirs in (
        ("A", "B", pairing.a, pairing.left_a, pairing.left_b),
        ("B", "A", pairing.b, pairing.left_b, pairing.left_a),
    ):
        if not any(key.endswith(".running_var") for key in mine):
            continue
        is_a = letter == "A"
        oriented = [match if is_a else match.flipped() for match in pairing.matches]
        finder = _FusionFinder(
            oriented, mine, theirs, NormEvidence(checkpoint.model, checkpoint.prefix), measurer
        )
        finder.run()
        pairing.matches = [match if is_a else match.flipped() for match in finder.matches.values()]
        for how, count in finder.accepted.items():
            norms = plural(count, "batch norm")
            causes.append(f"{other} has {norms} of {letter} folded into the layer before, {how}")
        for fault, modules in finder.rejected.items():
            norms = f"{plural(len(modules), 'batch norm')} ({some_of(collapsed_names(modules), 2)})"
            causes.append(f"{other} has {norms} of {letter} folded wrongly: {fault}")
    return causes


class _Layer(NamedTuple):
    """A layer on the side that has its norms, and the other side's tensors for it."""

    name: str
    weight: Match
    own_bias: Operand | None
    their_bias: Operand | None  # None where an exporter dropped it, as it does a bias of zeros


class _Fusion(NamedTuple):
    """One way in which a norm may have been fused into a layer."""

    layer: _Layer
    epsilon: float
    axis: int  # of the weight's outputs, which is 1 in a transposed convolution


class _FusionFinder:
    """Tries each norm against the layers near it. `a` of each match is on the norms' side.

    Attributes:
        accepted: The number of fusions found with each epsilon, which is in words.
        rejected: The norms that were fused in a wrong way, by what is wrong.
    """

    def __init__(
        self,
        matches: list[Match],
        mine: dict[str, Operand],
        theirs: dict[str, Operand],
        evidence: NormEvidence,
        measurer: Measurer,
    ) -> None:
        self.matches: dict[object, Match] = {}
        for at, match in enumerate(matches):  # a tied tensor may be in several
            self.matches[at if match.a.key in self.matches else match.a.key] = match
        self.accepted: Counter[str] = Counter()
        self.rejected: dict[str, list[str]] = defaultdict(list)
        self._mine, self._theirs = mine, theirs
        self._evidence, self._measurer = evidence, measurer
        self._tensors = {key: operand.values for key, operand in mine.items()}
        self._unfused_weights = {
            operand.key: operand.values
            for operand in chain((match.a for match in matches), mine.values())
            if len(operand.shape) > 1 and operand.key.endswith(".weight")
        }
        # An exporter stores equal biases once, so one may serve several nodes.
        self._vectors_by_node = {
            node: operand
            for operand in theirs.values()
            if len(operand.shape) == 1
            for node in _nodes_of(operand)
        }

    def run(self) -> None:
        for norm in list(batch_norms(self._tensors)):
            recorded = self._evidence.epsilon(norm, self._tensors)
            fusion = self._best_fusion(norm, recorded)
            if fusion is None:
                continue
            if fault := self._fault_of(norm, fusion, recorded):
                self.rejected[fault].append(norm.module)
                continue
            self._take(norm, fusion)
            how = "assuming" if recorded is None else "with its recorded"
            self.accepted[f"{how} epsilon {fusion.epsilon:g}"] += 1

    def _best_fusion(self, norm: BatchNorm, recorded: float | None) -> _Fusion | None:
        """Return a fusion that gives the other side's values, else one that explains the most."""
        epsilons = _EPSILONS_IN_USE if recorded is None else (recorded, *_EPSILONS_IN_USE)
        for layer in self._layers_near(norm):
            axes = [axis for axis in (0, 1) if layer.weight.a.shape[axis] == norm.channels]
            fusions = [_Fusion(layer, epsilon, axis) for axis in axes for epsilon in epsilons]
            for fusion in fusions:
                if self._fits(norm, fusion):
                    return fusion
            is_paired_by_name = Naming.CONTENT not in layer.weight.how
            if is_paired_by_name and layer.their_bias:
                plausible = [item for item in fusions if recorded in (None, item.epsilon)]
                if nearest := self._nearest(norm, layer, plausible):
                    return nearest
        return None

    def _fits(self, norm: BatchNorm, fusion: _Fusion) -> bool:
        # The bias is small, and mostly settles it.
        matches = (self._bias_match(norm, fusion), self._weight_match(norm, fusion))
        return all(judged([match], self._measurer)[0].status is Status.SAME for match in matches)

    def _nearest(self, norm: BatchNorm, layer: _Layer, fusions: list[_Fusion]) -> _Fusion | None:
        """A fusion that explains most of the difference is kept, though the values then differ."""
        (unfused,) = judged([layer.weight], self._measurer)
        pairs = judged([self._weight_match(norm, fusion) for fusion in fusions], self._measurer)
        errors = [pair.badness for pair in pairs]
        if errors and min(errors) < unfused.badness / 2:
            return fusions[errors.index(min(errors))]
        return None

    def _fault_of(self, norm: BatchNorm, fusion: _Fusion, recorded: float | None) -> str | None:
        """Return why a fusion that explains the values changes what the model computes."""
        layer, epsilon, axis = fusion
        if recorded is not None and epsilon != recorded:
            return f"with epsilon {epsilon:g}, where the model has {recorded:g}"
        own, theirs = layer.weight.a, layer.weight.b
        is_transposed = self._evidence.is_transposed(layer.name, own.tensor)
        if is_transposed is None and theirs.tensor.graph:
            is_transposed = self._evidence.is_transposed("", theirs.tensor)
        if is_transposed is not None and axis != int(is_transposed):
            return "along the layer's inputs, and not its outputs"
        is_square = own.shape[0] == own.shape[1]
        if is_transposed is None and is_square and axis != int(is_named_transposed(layer.name)):
            return f"along axis {axis}, and nothing shows that the layer's outputs lie along that"
        if _is_made_by_exporter(layer):  # it had the whole graph to go by
            return None
        if self._evidence.is_saved_before(norm, layer.name):
            return "the file has the norm before the layer, as a pre-activation network does"
        return self._evidence.sign_of_activation(norm, layer.name, own.tensor, self._tensors)

    def _take(self, norm: BatchNorm, fusion: _Fusion) -> None:
        layer = fusion.layer
        weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
        self.matches[weight] = self._weight_match(norm, fusion)
        if layer.their_bias:
            self.matches[bias] = self._bias_match(norm, fusion)
            self._theirs.pop(layer.their_bias.key, None)
        self._theirs.pop(layer.weight.b.key, None)
        del self._unfused_weights[weight]
        for name in (weight, bias, *norm.names(self._mine)):
            self._mine.pop(name, None)

    def _layers_near(self, norm: BatchNorm) -> Iterator[_Layer]:
        """Yield the layers that the norm's name suggests, and then others of the same module."""
        parent = norm.module.rpartition(".")[0]
        layers = (key.removesuffix(".weight") for key in self._unfused_weights)
        siblings = (layer for layer in layers if layer.rpartition(".")[0] == parent)
        names = chain(namesakes(norm, self._unfused_weights), islice(siblings, _MOST_SIBLINGS))
        for name in dict.fromkeys(names):
            for weight in self._partners_of(f"{name}.weight"):
                own_bias, their_bias = self._biases_of(name, weight.b)
                shapes = {bias.shape for bias in (own_bias, their_bias) if bias}
                if weight.a.shape == weight.b.shape and shapes <= {(norm.channels,)}:
                    yield _Layer(name, weight, own_bias, their_bias)

    def _partners_of(self, key: str) -> list[Match]:
        """Return a weight's match; or if it has none, one with each anonymous weight."""
        if key in self.matches:
            return [self.matches[key]]
        return [
            Match(self._mine[key], operand, (Naming.CONTENT,))
            for operand in self._theirs.values()
            if operand.is_anonymous
        ]

    def _biases_of(self, layer: str, theirs: Operand) -> tuple[Operand | None, Operand | None]:
        if paired := self.matches.get(f"{layer}.bias"):
            return paired.a, paired.b
        named = self._theirs.get(theirs.key.removesuffix("weight") + "bias")
        of_same_node = (self._vectors_by_node.get(node) for node in _nodes_of(theirs))
        return self._mine.get(f"{layer}.bias"), named or next(filter(None, of_same_node), None)

    def _weight_match(self, norm: BatchNorm, fusion: _Fusion) -> Match:
        match = fusion.layer.weight
        unfused = match.a.values
        fused = norm.folded_weight(unfused, self._tensors, fusion.epsilon, fusion.axis)
        origin = Origin(unfused, NORM_ROUNDINGS)
        return match._replace(a=match.a.computed(fused, origin, BatchNormFolded(fusion.epsilon)))

    def _bias_match(self, norm: BatchNorm, fusion: _Fusion) -> Match:
        layer = fusion.layer
        own = layer.own_bias
        fused = norm.folded_bias(own and own.values, self._tensors, fusion.epsilon)
        shift = self._mine.get(f"{norm.module}.bias") or self._mine[f"{norm.module}.running_mean"]
        holder = own or shift._replace(key=f"{layer.name}.bias")
        origin = Origin(shift.values, NORM_ROUNDINGS)
        computed = holder.computed(fused, origin, BatchNormFolded(fusion.epsilon))
        theirs = layer.their_bias or Operand("", derive.constant(*[0.0] * norm.channels))
        return Match(computed, theirs, layer.weight.how)


def _is_made_by_exporter(layer: _Layer) -> bool:
    """Return whether a graph's exporter, and no person, gave the layer its fused bias."""
    graph = layer.their_bias and layer.their_bias.tensor.graph
    if layer.their_bias is None or not graph:
        return False
    return graph.anonymous or bool(graph.folded_from) or layer.their_bias.name.endswith("_bias")


def _nodes_of(operand: Operand) -> list[str]:
    graph = operand.tensor.graph
    return [use.node for use in graph.uses if use.node] if graph else []
