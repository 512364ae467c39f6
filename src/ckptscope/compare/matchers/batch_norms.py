"""Recognises batch norms that one side has fused into its layers, and verifies the values."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from ckptscope.compare.causes.cause import Cause, CauseCode
from ckptscope.compare.matches import Match, PairedBy
from ckptscope.compare.measuring import Measurer
from ckptscope.compare.pairing import Direction, Pairing
from ckptscope.compare.pairs import compare_pair, compare_pairs
from ckptscope.core.formatting import plural
from ckptscope.model import derive
from ckptscope.model.name_lists import names_text
from ckptscope.model.weights import Weight
from ckptscope.transforms.batch_norms.epsilons import OTHER_USUAL_EPSILON, USUAL_EPSILON
from ckptscope.transforms.batch_norms.evidence import NormEvidence, Objection
from ckptscope.transforms.batch_norms.norms import BatchNorm, find_batch_norms, namesakes, siblings

_EPSILONS_IN_USE = (USUAL_EPSILON, OTHER_USUAL_EPSILON, 1e-4, 1e-6, 2e-5, 1.001e-5, 1e-2, 1e-8)
_MOST_SIBLINGS = 8


def pair_fused_norms(pairing: Pairing, measurer: Measurer) -> list[Cause]:
    """Pair anew each layer that has a batch norm fused in on one side. Return what was found."""
    causes: list[Cause] = []
    for direction in pairing.directions():
        if any(name.endswith(".running_var") for name in direction.own.unpaired):
            finder = _FusionFinder(direction, measurer)
            finder.run()
            causes += finder.causes()
    return causes


@dataclass(frozen=True)
class _Layer:
    """A layer on the side that has its norms, and the other side's tensors for it."""

    name: str
    weight: Match
    own_bias: Weight | None
    their_bias: Weight | None  # None where an exporter dropped it, as it does a bias of zeros

    @property
    def is_fused_by_exporter(self) -> bool:
        """Whether a graph's exporter, and no person, gave the layer its fused bias."""
        if self.their_bias is None:
            return False
        bias = self.their_bias.stored
        if bias.graph is None:
            return False
        return bias.is_anonymous or bool(bias.graph.folded_from) or bias.name.endswith("_bias")


@dataclass(frozen=True)
class _Fusion:
    """One way in which a norm may have been fused into a layer."""

    norm: BatchNorm
    layer: _Layer
    epsilon: float
    axis: int  # of the weight's outputs, which is 1 in a transposed convolution

    @property
    def weight_match(self) -> Match:
        match = self.layer.weight
        fused = self.norm.fused_weight(match.a, self.epsilon, self.axis)
        return match.with_weights(fused, match.b)

    @property
    def bias_match(self) -> Match:
        layer = self.layer
        own = layer.own_bias or self.norm.shift_or_mean.renamed(f"{layer.name}.bias")
        fused = self.norm.fused_bias(layer.own_bias, self.epsilon, holder=own)
        theirs = layer.their_bias or Weight.of(derive.constant(*[0.0] * self.norm.channels))
        return Match(fused, theirs, layer.weight.reasons)


class _FusionFinder:
    """Tries each of one side's unpaired norms against the layers near it."""

    def __init__(self, direction: Direction, measurer: Measurer) -> None:
        self._direction = direction
        self._measurer = measurer
        self._own = direction.own.unpaired
        self._other = direction.other.unpaired

        self._matches: dict[str | int, Match] = {}
        for position, match in enumerate(direction.matches):
            is_repeated = match.a.name in self._matches  # as a tied weight may be
            self._matches[position if is_repeated else match.a.name] = match

        paired = (match.a for match in self._matches.values())
        weights = {weight.name: weight for weight in chain(paired, self._own.values())}
        self._evidence = NormEvidence(direction.own.checkpoint, weights, measurer.store)
        self._unfused_weights = {
            name: weight
            for name, weight in weights.items()
            if len(weight.shape) > 1 and name.endswith(".weight")
        }
        # An exporter stores equal biases once, so one may serve several nodes.
        vectors = (weight for weight in self._other.values() if len(weight.shape) == 1)
        self._vectors_by_node = {
            node: vector for vector in vectors for node in _named_nodes(vector)
        }

        self._accepted: Counter[str] = Counter()  # by their epsilon, in words
        self._rejected: dict[Objection, list[str]] = defaultdict(list)  # their modules

    def run(self) -> None:
        """Replace the matches of each layer whose fusion is verified."""
        for norm in find_batch_norms(self._own):
            recorded = self._evidence.epsilon(norm)
            fusion = self._best_fusion(norm, recorded)
            if fusion is None:
                continue
            if objection := self._objection_to(fusion, recorded):
                self._rejected[objection].append(norm.module)
                continue
            self._take(fusion)
            source = "assuming" if recorded is None else "with its recorded"
            self._accepted[f"{source} epsilon {fusion.epsilon:g}"] += 1
        self._direction.pairing.matches = self._direction.oriented(self._matches.values())

    def causes(self) -> Iterator[Cause]:
        """Yield what `run` found, with the faults first."""
        own, other = self._direction.own.letter, self._direction.other.letter
        for objection, modules in self._rejected.items():
            norms = f"{plural(len(modules), 'batch norm')} ({names_text(modules, 2)})"
            if objection.is_proof:
                code, how = CauseCode.WRONG_FUSION, "folded wrongly"
            else:
                code, how = CauseCode.UNVERIFIED_FUSION, "folded, which can't be verified"
            yield Cause(code, f"{other} has {norms} of {own} {how}: {objection.reason}")
        for epsilon, count in self._accepted.items():
            norms = plural(count, "batch norm")
            message = f"{other} has {norms} of {own} folded into the layer before, {epsilon}"
            yield Cause(CauseCode.FUSED_NORMS, message)

    def _best_fusion(self, norm: BatchNorm, recorded: float | None) -> _Fusion | None:
        """Return a fusion that gives the other side's values, else one that explains the most."""
        epsilons = list(_EPSILONS_IN_USE)
        if recorded is not None:
            epsilons.insert(0, recorded)
        for layer in self._layers_near(norm):
            axes = [axis for axis in (0, 1) if layer.weight.a.shape[axis] == norm.channels]
            fusions = [_Fusion(norm, layer, epsilon, axis) for axis in axes for epsilon in epsilons]
            for fusion in fusions:
                if self._fits(fusion):
                    return fusion
            is_paired_by_name = PairedBy.CONTENT not in layer.weight.reasons
            if is_paired_by_name and layer.their_bias:
                plausible = [fusion for fusion in fusions if recorded in (None, fusion.epsilon)]
                if nearest := self._nearest(layer, plausible):
                    return nearest
        return None

    def _fits(self, fusion: _Fusion) -> bool:
        # The bias is small, and mostly settles it.
        if not compare_pair(fusion.bias_match, self._measurer).is_same:
            return False
        return compare_pair(fusion.weight_match, self._measurer).is_same

    def _nearest(self, layer: _Layer, fusions: list[_Fusion]) -> _Fusion | None:
        """Return a fusion that explains most of the difference, though the values then differ."""
        unfused = compare_pair(layer.weight, self._measurer)
        pairs = compare_pairs([fusion.weight_match for fusion in fusions], self._measurer)
        errors = [pair.sort_error for pair in pairs]
        if errors and min(errors) < unfused.sort_error / 2:
            return fusions[errors.index(min(errors))]
        return None

    def _objection_to(self, fusion: _Fusion, recorded: float | None) -> Objection | None:
        """Return why a fusion that explains the values may change what the model computes."""
        norm, layer = fusion.norm, fusion.layer
        if recorded is not None and fusion.epsilon != recorded:
            reason = f"with epsilon {fusion.epsilon:g}, where the model has {recorded:g}"
            return Objection(reason, is_proof=True)
        output_axis = self._evidence.output_axis(norm, layer.name, copy=layer.weight.b)
        # Fusing along axis 1 is deliberate, but axis 0 is the default, and may be a mistake.
        if output_axis is None and fusion.axis == 0:
            return Objection("the layer may be a transposed convolution")
        if output_axis not in (None, fusion.axis):
            return Objection("along the layer's inputs, and not its outputs", is_proof=True)
        if layer.is_fused_by_exporter:  # the exporter could see the whole graph
            return None
        return self._evidence.objection(norm, layer.name, fusion.axis)

    def _take(self, fusion: _Fusion) -> None:
        layer = fusion.layer
        weight, bias = f"{layer.name}.weight", f"{layer.name}.bias"
        self._matches[weight] = fusion.weight_match
        if layer.their_bias:
            self._matches[bias] = fusion.bias_match
            self._other.pop(layer.their_bias.name, None)
        self._other.pop(layer.weight.b.name, None)
        del self._unfused_weights[weight]
        for name in (weight, bias, *fusion.norm.names):
            self._own.pop(name, None)

    def _layers_near(self, norm: BatchNorm) -> Iterator[_Layer]:
        """Yield the layers that the norm's name suggests, and then others of the same module."""
        others = islice(siblings(norm, self._unfused_weights), _MOST_SIBLINGS)
        for name in dict.fromkeys(chain(namesakes(norm, self._unfused_weights), others)):
            for weight in self._matches_of(f"{name}.weight"):
                own_bias, their_bias = self._biases_of(name, weight.b)
                bias_shapes = {bias.shape for bias in (own_bias, their_bias) if bias}
                if weight.a.shape == weight.b.shape and bias_shapes <= {(norm.channels,)}:
                    yield _Layer(name, weight, own_bias, their_bias)

    def _matches_of(self, name: str) -> list[Match]:
        """Return a weight's match; or if it has none, one with each anonymous weight."""
        if name in self._matches:
            return [self._matches[name]]
        anonymous = [weight for weight in self._other.values() if weight.is_anonymous]
        return [Match(self._own[name], weight, (PairedBy.CONTENT,)) for weight in anonymous]

    def _biases_of(self, layer: str, their_weight: Weight) -> tuple[Weight | None, Weight | None]:
        """Return a layer's bias on this side and on the other."""
        name = f"{layer}.bias"
        if match := self._matches.get(name):
            return match.a, match.b
        return self._own.get(name), self._their_bias(their_weight)

    def _their_bias(self, weight: Weight) -> Weight | None:
        if named := self._other.get(weight.name.removesuffix("weight") + "bias"):
            return named
        for node in _named_nodes(weight):
            if node in self._vectors_by_node:
                return self._vectors_by_node[node]
        return None


def _named_nodes(weight: Weight) -> list[str]:
    return [use.node for use in weight.stored.uses if use.node]
