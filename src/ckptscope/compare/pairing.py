"""Finds each tensor's partner. Shape alone never makes a pair."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from math import prod
from operator import ne

from ckptscope.compare.matchers import prefixes
from ckptscope.compare.matches import Match, Operand, operands_of
from ckptscope.compare.transforms import Naming, PrefixRemoved
from ckptscope.core.steps import StepKind, transpose_step
from ckptscope.core.tensors import Role
from ckptscope.formats.declaration import ConventionName
from ckptscope.loading.checkpoint import Checkpoint
from ckptscope.model import derive
from ckptscope.model.conventions.gguf_converter import conversions
from ckptscope.model.conventions.onnx import clean_name, name_in_graph, unique_names
from ckptscope.model.names import is_token_embedding, may_be_output_head
from ckptscope.userfiles.renames import Renames

_HEAD_BIAS = re.compile(r"(?:(?<=lm_head)|(?<=predictions))\.decoder\.bias$")


class Pairing:
    """Each step pairs some of what the earlier ones left."""

    def __init__(self, a: Checkpoint, b: Checkpoint, as_stored: Container[str] = ()) -> None:
        self.a, self.b = a, b
        self.left_a, self.left_b = operands_of(a, as_stored), operands_of(b, as_stored)
        self.matches: list[Match] = []

    def by_name(self, renames: Renames) -> None:
        in_graphs = [
            [item for item in side.values() if item.tensor.graph]
            for side in (self.left_a, self.left_b)
        ]
        if renames:
            self._by_map(renames)
        self._by_key()
        if (self.a.format.convention is ConventionName.LLAMA_CPP) != (
            self.b.format.convention is ConventionName.LLAMA_CPP
        ):
            self._by_converter()
        self._by_cleaned_name(*in_graphs)
        self._by_prefix()
        self._without_wrappers()
        self.by_ties()

    def take(self, matches: Iterable[Match]) -> None:
        self.take_as_they_are(map(_aligned, matches))

    def take_as_they_are(self, matches: Iterable[Match]) -> None:
        """For matches whose layout is settled."""
        for match in list(matches):
            self.left_a.pop(match.a.key, None)
            self.left_b.pop(match.b.key, None)
            self.matches.append(match)

    def _by_key(self) -> None:
        a, b = self.left_a, self.left_b
        self.take(Match(a[key], b[key]) for key in a if key in b)

    def _by_map(self, renames: Renames) -> None:
        """A map may be written from A to B or from B to A; the way that pairs more is taken."""

        def reach(mine: dict[str, Operand], theirs: dict[str, Operand]) -> int:
            found = (renames.find(item.key) or renames.find(item.name) for item in mine.values())
            return sum(
                name in theirs for item in found if item for name in item.filled(item.rule.new)
            )

        forwards = reach(self.left_a, self.left_b) >= reach(self.left_b, self.left_a)
        mine, theirs = (self.left_a, self.left_b) if forwards else (self.left_b, self.left_a)
        renamed = [
            (item, renames.apply(item.key) or renames.apply(item.name)) for item in mine.values()
        ]
        made = list(renames.stepped({key: item.values for key, item in mine.items()}))
        stepped = [
            mine[item.link.old[0]]
            .becoming(item.tensor, *item.link.steps)
            ._replace(key=item.name, link=item.link)
            for item in made
        ]
        for source in {source for item in made for source in item.link.old}:
            del mine[source]
        found = [
            Match(item, theirs[new], (Naming.NAME_MAP,)) for item, new in renamed if new in theirs
        ]
        self.take(match if forwards else match.flipped() for match in found)
        for item in stepped:
            if item.key in theirs:
                match = Match(item, theirs.pop(item.key), (Naming.NAME_MAP,))
                self.matches.append(match if forwards else match.flipped())
            else:
                mine[item.key if item.key not in mine else f"{item.key} (mapped)"] = item

    def _by_converter(self) -> None:
        b_is_gguf = self.b.format.convention is ConventionName.LLAMA_CPP
        originals, converted = (
            (self.left_a, self.left_b) if b_is_gguf else (self.left_b, self.left_a)
        )
        shapes = (
            {key: item.shape for key, item in side.items()} for side in (originals, converted)
        )
        metadata = (self.b if b_is_gguf else self.a).manifest.metadata
        found = [
            Match(
                originals[old].then(*old_steps),
                converted[new].then(*new_steps),
                (Naming.GGUF_NAME,),
            )
            for old, new, old_steps, new_steps in conversions(next(shapes), next(shapes), metadata)
        ]
        covered = Counter[str]()
        for match in found:
            covered[match.b.key] += prod(match.b.shape)
        # A stack of which only some experts have a partner also stays among the unpaired.
        partly = {
            key: converted[key]
            for key, count in covered.items()
            if count < prod(converted[key].shape)
        }
        self.take(match if b_is_gguf else match.flipped() for match in found)
        converted |= partly

    def _by_cleaned_name(self, graph_a: list[Operand], graph_b: list[Operand]) -> None:
        """By the names that `convert` gives a graph's tensors, with or without plumbing."""
        for graph, mine, theirs in (
            (graph_a, self.left_a, self.left_b),
            (graph_b, self.left_b, self.left_a),
        ):
            for written in (
                [item for item in graph if item.tensor.role is not Role.PLUMBING],
                graph,
            ):
                stored = [name_in_graph(item.tensor) for item in written]
                cleaned = [
                    clean_name(name if item.key == item.name else item.key)
                    for item, name in zip(written, stored, strict=True)
                ]
                names = unique_names(cleaned, list(map(ne, cleaned, stored)))
                found = [
                    Match(item, theirs[name], (Naming.CLEANED_NAME,))
                    for item, name in zip(written, names, strict=True)
                    if item.key in mine and name in theirs and not theirs[name].tensor.graph
                ]
                self.take(match if mine is self.left_a else match.flipped() for match in found)

    def _by_prefix(self) -> None:
        while self.left_a and self.left_b:
            named_a, named_b = (
                [key for key, operand in side.items() if not operand.is_anonymous]
                for side in (self.left_a, self.left_b)
            )
            found = prefixes.best_prefixes(named_a, named_b, len(self.matches))
            if found is None:
                return
            from_a, from_b = found
            how = tuple(
                PrefixRemoved(prefix, side)
                for prefix, side in zip(found, "AB", strict=True)
                if prefix
            )
            partners = (
                (key, from_b + key[len(from_a) :]) for key in named_a if key.startswith(from_a)
            )
            self.take(
                Match(self.left_a[a], self.left_b[b], how) for a, b in partners if b in self.left_b
            )

    def _without_wrappers(self) -> None:
        bare = {prefixes.without_wrappers(key): operand for key, operand in self.left_b.items()}
        for key, operand in list(self.left_a.items()):
            if partner := bare.pop(prefixes.without_wrappers(key), None):
                sides = (("A", key), ("B", partner.key))
                how = {
                    PrefixRemoved(word, side): None
                    for side, name in sides
                    for word in prefixes.wrappers_in(name)
                }
                self.take([Match(operand, partner, tuple(how))])

    def by_ties(self) -> None:
        """One side names a tied tensor twice, and the other stores it once."""
        self._by_head_bias()
        for left, own, other, matches in (
            (self.left_a, self.a, self.b, self.matches),
            (self.left_b, self.b, self.a, [match.flipped() for match in self.matches]),
        ):
            both_tie = other.model.is_head_tied and own.model.is_head_tied is not False
            partners = {match.a.tensor.alias_of or match.a.name: match.b for match in matches}
            embeddings = [match.b for match in matches if is_token_embedding(match.b.key)]
            for operand in list(left.values()):
                partner = partners.get(operand.tensor.alias_of or operand.name)
                if partner is None and may_be_output_head(operand.key) and both_tie:
                    partner = next(
                        (item for item in embeddings if item.shape == operand.shape), None
                    )
                if partner and partner.shape == operand.shape:
                    match = Match(operand, partner, (Naming.TIED,))
                    self.take([match if left is self.left_a else match.flipped()])

    def _by_head_bias(self) -> None:
        """A masked-language head has one bias under two names, and each side may keep either."""
        twins = {_HEAD_BIAS.sub(".bias", key): operand for key, operand in self.left_b.items()}
        self.take(
            Match(operand, twin, (Naming.TIED,))
            for key, operand in self.left_a.items()
            if (twin := twins.get(_HEAD_BIAS.sub(".bias", key)))
        )


def _aligned(match: Match) -> Match:
    """Settles what a graph or a complex dtype on either side means for the pair's layout."""
    a, b, how = match
    a, b = _as_real_pairs(a, b), _as_real_pairs(b, a)
    if not (a.tensor.graph or b.tensor.graph):
        return Match(a, b, how)
    if a.name != b.name and (a.key != a.name or b.key != b.name):
        how = (Naming.RECOVERED_NAME, *how)
    if a.steps and a.steps == b.steps and a.steps[0].kind is StepKind.TRANSPOSE:
        return Match(a._replace(steps=()), b._replace(steps=()), how)  # two graphs of one layout
    is_turned = len(a.shape) == 2 and a.shape != b.shape and a.shape[::-1] == b.shape
    if is_turned and not (a.steps or b.steps):
        b = b.then(transpose_step(b.shape))
    return Match(a, b, how)


def _as_real_pairs(operand: Operand, other: Operand) -> Operand:
    """safetensors has no complex128, so `convert` writes it with a last axis of two."""
    if (operand.dtype, other.dtype, other.shape) != ("complex128", "float64", (*operand.shape, 2)):
        return operand
    return operand.becoming(derive.real_pairs(operand.values), StepKind.REAL_PAIRS)
