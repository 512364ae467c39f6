"""Recognises norms that one side has folded into its weights, and has the values verified."""

from collections import Counter
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import chain, islice

from ckptscope.commands.diff.measuring import Measurer
from ckptscope.commands.diff.operands import Match, Operand, Origin
from ckptscope.commands.diff.pairing import Pairing
from ckptscope.commands.diff.pairs import Status, judged
from ckptscope.commands.diff.transforms import BatchNormFolded, Naming
from ckptscope.model.words import plural
from ckptscope.semantics.norms import (
    USUAL_EPSILON,
    BatchNorm,
    WeightNorm,
    batch_norms,
    namesakes,
    weight_norms,
)

# torch's default, then TensorFlow's and others in use.
_EPSILONS = (USUAL_EPSILON, 1e-3, 1e-4, 1e-6, 2e-5, 1.001e-5, 1e-2, 1e-8)
_ROUNDINGS = 4  # a square root, a division and products


@contextmanager
def weight_norms_folded(pairing: Pairing) -> Iterator[None]:
    """While names are paired, a weight norm that the other side lacks stands as its weight."""
    sides = (pairing.left_a, pairing.left_b)
    tensors = [
        {
            key: operand.values
            for key, operand in side.items()
            if key.endswith(("_g", "_v", "original0", "original1"))
        }
        for side in sides
    ]
    unfolded = []
    for side, own, other in zip(sides, tensors, reversed(tensors), strict=True):
        theirs = {tuple(key.split(".")[-levels:]) for key in other for levels in range(1, 5)}
        for norm in weight_norms(own):
            if (
                tuple(norm.direction.split(".")[-4:]) not in theirs
                and norm.name not in side
                and not _ends_alike(norm, other)
            ):
                length, direction = side.pop(norm.length), side.pop(norm.direction)
                origin = Origin(direction.values, _ROUNDINGS)
                side[norm.name] = direction.computed(
                    norm.folded(own), origin, Naming.WEIGHT_NORM
                )._replace(key=norm.name)
                unfolded.append((side, norm.name, length, direction))
    yield
    for side, name, *parts in unfolded:
        if side.pop(name, None):
            side.update({part.key: part for part in parts})


def _ends_alike(norm: WeightNorm, other: Container[str]) -> bool:
    """Whether the other side has it under a shorter prefix."""
    levels = norm.direction.split(".")
    return any(".".join(levels[start:]) in other for start in range(len(levels)))


def fold_batch_norms(pairing: Pairing, measurer: Measurer) -> list[str]:
    """Re-pairs each layer that has a batch norm folded in on one side. Says what was assumed."""
    causes = []
    for letter, other, mine, theirs in (
        ("A", "B", pairing.left_a, pairing.left_b),
        ("B", "A", pairing.left_b, pairing.left_a),
    ):
        if any(key.endswith(".running_var") for key in mine):
            oriented = [match if letter == "A" else match.flipped() for match in pairing.matches]
            folder = _Folder(oriented, mine, theirs, measurer)
            epsilons = Counter(filter(None, map(folder.fold, list(batch_norms(folder.tensors)))))
            pairing.matches = [
                match if letter == "A" else match.flipped() for match in folder.matches.values()
            ]
            causes += [
                f"{other} has {plural(count, 'batch norm')} of {letter} folded into the layer "
                f"before, assuming epsilon {epsilon:g}"
                for epsilon, count in epsilons.items()
            ]
    return causes


class _Folder:
    """`a` of each match is on the side that still has its norms."""

    def __init__(
        self,
        matches: list[Match],
        mine: dict[str, Operand],
        theirs: dict[str, Operand],
        measurer: Measurer,
    ) -> None:
        self.matches: dict[object, Match] = {}
        for at, match in enumerate(matches):  # a tied tensor may be in several
            self.matches[at if match.a.key in self.matches else match.a.key] = match
        self._mine, self._theirs, self._measurer = mine, theirs, measurer
        self.tensors = {key: operand.values for key, operand in mine.items()}
        self._weights = {
            match.a.key: match.a.values
            for match in matches
            if len(match.a.shape) > 1 and match.a.key.endswith(".weight")
        }

    def fold(self, norm: BatchNorm) -> float | None:
        """Gives the epsilon that fits best, if the norm was folded."""
        parent = norm.module.rpartition(".")[0]
        siblings = (
            key.removesuffix(".weight")
            for key in self._weights
            if key.rpartition(".")[0].rpartition(".")[0] == parent
        )
        for layer in dict.fromkeys(chain(namesakes(norm, self._weights), islice(siblings, 8))):
            match, bias = self.matches[f"{layer}.weight"], self._bias_of(layer)
            if (
                bias is None
                or any(isinstance(how, BatchNormFolded) for how in match.a.how)
                or match.a.shape != match.b.shape
                or bias[1].shape != (norm.channels,)
            ):
                continue
            if best := self._best_fit(norm, match, bias):
                epsilon, (self.matches[match.a.key], self.matches[f"{layer}.bias"]) = best
                self._theirs.pop(bias[1].key, None)
                for name in norm.names(self._mine):
                    del self._mine[name]
                return epsilon
        return None

    def _best_fit(
        self, norm: BatchNorm, match: Match, bias: tuple[Operand | None, Operand]
    ) -> tuple[float, list[Match]] | None:
        """A fold that explains most of the difference is kept, even if the values then differ."""
        (plain,) = judged([match], self._measurer)
        best, least = None, plain.badness / 2
        for axis in (
            axis for axis in (0, 1) if match.a.shape[axis] == norm.channels
        ):  # 1, if transposed
            for epsilon in _EPSILONS:
                tried = self._folded(norm, match, bias, epsilon, axis)
                pairs = judged(tried, self._measurer)
                if all(pair.status is Status.SAME for pair in pairs):
                    return epsilon, tried
                if pairs[0].badness < least:
                    best, least = (epsilon, tried), pairs[0].badness
        return best

    def _folded(
        self,
        norm: BatchNorm,
        match: Match,
        bias: tuple[Operand | None, Operand],
        epsilon: float,
        axis: int,
    ) -> list[Match]:
        own, theirs = bias
        weight = norm.folded_weight(match.a.values, self.tensors, epsilon, axis)
        shifted = norm.folded_bias(own and own.values, self.tensors, epsilon)
        shift = self._mine.get(f"{norm.module}.bias") or self._mine[f"{norm.module}.running_mean"]
        holder = own or shift._replace(key=match.a.key.removesuffix("weight") + "bias")
        return [
            match._replace(
                a=match.a.computed(
                    weight, Origin(match.a.values, _ROUNDINGS), BatchNormFolded(epsilon)
                )
            ),
            Match(
                holder.computed(
                    shifted, Origin(shift.values, _ROUNDINGS), BatchNormFolded(epsilon)
                ),
                theirs,
                match.how,
            ),
        ]

    def _bias_of(self, layer: str) -> tuple[Operand | None, Operand] | None:
        """On each side. A folded layer always has one."""
        if paired := self.matches.get(f"{layer}.bias"):
            return paired.a, paired.b
        weight = self.matches[f"{layer}.weight"].b
        named = self._theirs.get(weight.key.removesuffix("weight") + "bias")
        nodes = _nodes_of(weight)
        found = named or next(
            (item for item in self._theirs.values() if nodes & _nodes_of(item)), None
        )
        return found and (None, found)


def _nodes_of(operand: Operand) -> set[str]:
    return (
        {use.node for use in operand.tensor.graph.uses if use.node}
        if operand.tensor.graph
        else set()
    )
